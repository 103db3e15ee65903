"""Small Gymnasium environments with known optimal returns."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces

# By name: an observation space, and a function that encodes a context of 0 or 1 as an observation.
OBSERVATIONS = {
    "box": (spaces.Box(-np.inf, np.inf, (2, 2)), lambda context: np.float32([[5000 + context, 1e-6], [0, -3]])),
    "discrete": (spaces.Discrete(3, start=-1), lambda context: context - 1),
    "multi": (spaces.MultiDiscrete([2, 3]), lambda context: np.array([1, 2 * context])),
    "nested": (
        spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, ())])),
        lambda context: {"b": np.int8([1, 0]), "a": (1, np.float32(9 * context))},
    ),
    "image": (spaces.Box(0, 255, (36, 40, 3), np.uint8), lambda context: np.full((36, 40, 3), 200 * context, np.uint8)),
    "text": (spaces.Text(5), str),
}
# By name: an action space, and a reward function of (action, context) with a maximum of 1.
ACTIONS = {
    "discrete": (spaces.Discrete(3, start=5), lambda action, context: action == 6 + context),
    "multi": (spaces.MultiDiscrete([2, 3], start=[1, 0]), lambda action, context: np.mean(action == [1 + context, 2])),
    "binary": (spaces.MultiBinary(2), lambda action, context: np.mean(action == [context, 1 - context])),
    "box": (spaces.Box(100, 300, (1,)), lambda action, context: 1 - ((action[0] - 150 - 100 * context) / 100) ** 2),
    "tuple": (spaces.Tuple([spaces.Discrete(2)]), None),
}


class ContextualBanditEnv(gymnasium.Env):
    """Rewards the action that matches a random binary context.

    Args:
        observation_kind: The key of the observation space in OBSERVATIONS.
        action_kind: The key of the action space in ACTIONS.
        reward_scale: The reward scale.
        fail_at: The number of the step that raises RuntimeError.
        stall_at: The number of the step that blocks for 35 s.
    """

    def __init__(
        self, observation_kind="discrete", action_kind="discrete", reward_scale=1.0, fail_at=None, stall_at=None
    ):
        self.observation_space, self._encode_context = OBSERVATIONS[observation_kind]
        self.action_space, self._compute_reward = ACTIONS[action_kind]
        self._reward_scale, self._fail_at, self._stall_at = reward_scale, fail_at, stall_at
        self._step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_context(), {}

    def step(self, action):
        self._step_count += 1
        if self._step_count == self._fail_at:
            raise RuntimeError("injected step failure")
        if self._step_count == self._stall_at:
            time.sleep(35)
        assert self.action_space.contains(action)
        reward = self._reward_scale * float(self._compute_reward(action, self._context))
        return self._sample_context(), reward, False, False, {}

    def _sample_context(self):
        self._context = int(self.np_random.integers(2))
        return self._encode_context(self._context)


class CountingEnv(gymnasium.Env):
    """Step n has observation n and reward n, or `reward_by_step.get(n, 0)`. Step 3 terminates the episode.

    Like many users' environments, it returns the reward as an array, mixes types in `info`, and declares a render mode
    that it does not implement.
    """

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    open_count = 0
    """The number of instances that have not been closed."""

    def __init__(self, reward_by_step=None):
        self._reward_by_step = reward_by_step or {1: 1, 2: 2, 3: 3}
        CountingEnv.open_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._timestep = 0
        return np.float32([0]), {}

    def step(self, action):
        self._timestep += 1
        info = {"winner": [1, None, "draw"][self.np_random.integers(3)]}
        reward = np.array([self._reward_by_step.get(self._timestep, 0)])
        return np.float32([self._timestep]), reward, self._timestep == 3, False, info

    def close(self):
        CountingEnv.open_count -= 1


gymnasium.register("ContextualBandit-v0", ContextualBanditEnv, max_episode_steps=4)
gymnasium.register("ShortCartPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=2)
gymnasium.register("Counting-v0", CountingEnv)
gymnasium.register("UnitRewardCounting-v0", CountingEnv, kwargs={"reward_by_step": {1: 1, 2: 1, 3: 1}})
