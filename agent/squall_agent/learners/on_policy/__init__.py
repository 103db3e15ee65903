"""The on-policy deep RL learners: `actor-critic` (REINFORCE with a baseline), `ppo` and `a3c`."""
