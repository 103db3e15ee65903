# Eight agents compute the exact average of their vectors by push-sum gossip, with 30% message loss.
# Takes about 2 s.
seed: 1
agents: 8
task: {kind: average, size: 10}
exchange: {kind: push-sum, graph: exponential}
network: {delay: 0ms..20ms, loss: 30%}
stop: {rounds: 200}
