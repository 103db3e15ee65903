# Three agents with neural critics learn to cover three landmarks, with 20% message loss.
# Takes about 2 min.
seed: 1
task: {kind: pettingzoo, env: mpe2.simple_spread_v4, tick: 50ms}
learner: {kind: networked-actor-critic}
exchange: {kind: push-sum, graph: exponential}
network: {delay: 0ms..20ms, loss: 20%}
stop: {steps: 128_000}
