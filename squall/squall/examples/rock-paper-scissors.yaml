# Two WPL players converge to the uniform equilibrium from their rewards alone. With learner.kind=iga they cycle.
# Takes about 3 s.
task: {kind: game, name: rock-paper-scissors}
learner: {kind: wpl}
stop: {steps: 1_000_000}
