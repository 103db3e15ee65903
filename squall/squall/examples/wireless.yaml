# The setup of Xing et al.: 100 workers, 30 to 50 m away, send LunarLander updates on orthogonal analog channels.
# Takes about 20 min.
seed: 1
agents: 100
task: {kind: gymnasium, env: LunarLander-v3, copies: 1}
learner:
  kind: actor-critic
  activation: relu
  learning_rate: 0.03
  minibatch: null
  standardize: each-episode
  scale_observations: false
  entropy: 0
exchange: {kind: rounds, uplink: over-the-air, air: {form: orthogonal, threshold: 1e-6}}
network:
  radio: {power: 5.5W, noise: 1e-13W, distance: 30m..50m, path_loss_exponent: 2.2}
# The paper runs 5,000 rounds.
stop: {rounds: 100}
