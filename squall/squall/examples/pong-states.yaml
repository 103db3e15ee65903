# A3C trains one network on four Pong variants from state vectors.
# Takes about 20 s.
seed: 1
task: {kind: pong, variants: easy, observation: state}
learner: {kind: a3c}
exchange: {kind: asynchronous}
stop: {score: 15, steps: 5_000_000}
