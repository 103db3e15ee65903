# Six sites regress response time on load, and gossip the fitted models instead of the measurements.
# Takes about 2 s.
seed: 1
agents: 6
task: {kind: dataset, source: "squall_envs.dataset.samples:site_measurements"}
learner: {kind: own-fits}
exchange: {kind: push-sum}
network: {delay: 0ms..20ms, loss: 20%}
stop: {rounds: 400}
