agents: 5
task: {kind: gymnasium, env: "rover:Rover-v0", copies: 1}
task_per_agent:
  1: {kwargs: {terrain: 1}}
  2: {kwargs: {terrain: 2}}
  3: {kwargs: {terrain: 3}}
  4: {kwargs: {terrain: 4}}
learner: {kind: ppo, hidden: [32], discount: 0, epochs: 4, learning_rate: 0.005, entropy: 0.05}
exchange: push-sum
stop: {steps: 40_000}
data: gears.ini
requirements: [iniconfig>=2]
hosts:
  monitor: {listen: 0.0.0.0:7400, address: laptop:7400}
  server: {listen: 0.0.0.0:7403}
  agents: {listen: 0.0.0.0:7410}
