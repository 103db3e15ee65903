# Three agents with continuous actions average one PPO network by gossip, with 20% message loss.
# Takes about 1 min.
seed: 1
task: {kind: pettingzoo, env: mpe2.simple_spread_v4, kwargs: {continuous_actions: true}, tick: 50ms}
learner: {kind: ppo}
exchange: {kind: push-sum}
network: {delay: 0ms..20ms, loss: 20%}
stop: {steps: 150_000}
