# Over-the-air aggregation: four workers train PPO on CartPole, and a fading, noisy channel sums their updates.
# Takes about 8 s.
seed: 1
agents: 4
task: {kind: gymnasium, env: CartPole-v1}
learner: {kind: ppo}
exchange: {kind: rounds, uplink: over-the-air, air: {form: superposition}}
network:
  radio: {power: 1mW, noise: 1e-13W, distance: 30m..50m}
stop: {score: 475, steps: 1_000_000}
