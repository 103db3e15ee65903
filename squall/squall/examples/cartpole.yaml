# Four workers train PPO on CartPole, and a parameter server averages their updates (FedAvg).
# Takes about 6 s.
seed: 1
agents: 4
task: {kind: gymnasium, env: CartPole-v1}
learner: {kind: ppo}
exchange: {kind: rounds}
stop: {score: 475, steps: 1_000_000}
