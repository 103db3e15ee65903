# Six generators learn to run an islanded microgrid by actor-critic, gossiping over fading radio links.
# Takes about 4 s.
seed: 1
agents: 6
task: {kind: microgrid}
learner: {kind: networked-actor-critic}
exchange: {kind: push-sum, graph: exponential}
network:
  delay: 0ms..20ms
  radio: {power: 20mW, noise: 1e-13W, distance: 200m..600m, coherence: 20ms}
stop: {steps: 192_000}
