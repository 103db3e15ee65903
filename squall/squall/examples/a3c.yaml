# A3C trains one network on four Pong variants from pixels, with the Practice auxiliary task.
# Takes about 1 h.
seed: 1
task: {kind: pong, variants: easy}
learner:
  kind: a3c
  practice: {sampling: global, initial: 10_000, steps: 2_000}
exchange: {kind: asynchronous}
network: {delay: 0ms..5ms}
stop: {score: 15, steps: 20_000_000}
