"""Components that the neural RL learners share: rollouts, a replay buffer, advantages, losses and normalization."""
