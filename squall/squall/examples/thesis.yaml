# The A3C settings of Pattnaik's thesis: the Hard variant set, Global Practice, and 64 steps per gradient.
# Takes about 20 h.
seed: 1
task: {kind: pong, variants: hard, copies: 16}
# The thesis omits the n-step return length, the entropy coefficient and Adam's epsilon. These are from PTAN.
learner:
  kind: a3c
  horizon: 4
  learning_rate: 0.001
  discount: 0.99
  gae_lambda: 1
  entropy: 0.01
  standardize: false
  gain: 0.58
  practice: {sampling: global, initial: 100_000, every: 500, steps: 10_000, batch: 64, learning_rate: 1e-5}
exchange: {kind: asynchronous, batch: 2, clip: 0.1, epsilon: 0.001, learning_rate_decay_updates: 0, precision: float32}
stop: {score: 15, steps: 40_000_000}
