# Four workers train PPO on LunarLander, and a parameter server averages their updates (FedAvg).
# Takes about 40 s.
seed: 1
agents: 4
task: {kind: gymnasium, env: LunarLander-v3}
learner: {kind: ppo}
exchange: {kind: rounds}
stop: {score: 200, steps: 3_000_000}
