"""The wrapper that the `gymnasium` task applies to every single environment."""

from typing import Any

import gymnasium
import numpy as np


class DropInfoWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Drops `info`, and converts the reward and the flags to Python scalars.

    A vector environment merges the `info` dicts of its sub-environments, and fails if their value types differ.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, np.asarray(reward).item(), bool(terminated), bool(truncated), {}
