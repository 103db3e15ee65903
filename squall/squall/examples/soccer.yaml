# Two minimax-Q players learn Littman's grid soccer. The game value is 0.2185 for the player with the ball.
# Takes about 9 s.
task: {kind: game, name: soccer}
learner: {kind: minimax-q}
stop: {steps: 4_000_000}
