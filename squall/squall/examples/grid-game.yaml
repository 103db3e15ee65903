# Two Nash-Q players learn to cross a grid without colliding. The equilibrium value is 97.03 for each.
# Takes about 4 s.
task: {kind: game, name: grid-game-1}
learner: {kind: nash-q}
stop: {steps: 300_000}
