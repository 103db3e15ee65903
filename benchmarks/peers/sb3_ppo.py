"""Stable-Baselines3's PPO with RL Zoo's settings, until the mean return of the last 100 episodes reaches a target.

sb3_ppo.py ENV_ID TARGET_RETURN SEED    exits with status 1 if the target is not reached
"""

import statistics
import sys

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

# (environment count, maximum steps, hyperparameters). CartPole's schedules decay to 0 at RL Zoo's 100,000 steps.
# LunarLander has no schedules, and often needs more than RL Zoo's million steps.
ZOO_CONFIGS = {
    "CartPole-v1": (
        8,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": lambda progress_remaining: progress_remaining / 1000,
            "clip_range": lambda progress_remaining: progress_remaining / 5,
        },
    ),
    "LunarLander-v3": (
        16,
        3_000_000,
        {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
}


class StopOnTargetReturn(BaseCallback):
    def __init__(self, target_return: float) -> None:
        super().__init__()
        self.target_return, self.has_reached_target = target_return, False

    def _on_step(self) -> bool:
        episodes = self.model.ep_info_buffer
        if self.locals["dones"].any() and len(episodes) == 100:
            self.has_reached_target = statistics.fmean(episode["r"] for episode in episodes) >= self.target_return
        return not self.has_reached_target


if __name__ == "__main__":
    env_id, target_return, seed = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)  # One thread is faster than two for networks this small.
    torch.distributions.Distribution.set_default_validate_args(False)
    env_count, max_steps, hyperparameters = ZOO_CONFIGS[env_id]
    # Pass a factory, because an ID would enable a render mode, in which LunarLander is several times slower.
    envs = make_vec_env(lambda: gymnasium.make(env_id), env_count, seed)
    callback = StopOnTargetReturn(target_return)
    PPO("MlpPolicy", envs, seed=seed, device="cpu", **hyperparameters).learn(max_steps, callback)
    sys.exit(not callback.has_reached_target)
