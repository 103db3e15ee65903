"""Pong as a Gymnasium `VectorEnv` and as a single `Env`. The registered entry points refer to these classes by name."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from squall_core.arrays import Array, Ints
from squall_envs.pong.physics import PongPhysics
from squall_envs.pong.rendering import SIGNED_ENTRY_COUNT, STATE_SIZE, Renderer, build_state_vectors
from squall_envs.pong.variants import MAX_GAME_STEPS, VARIANTS

_STACKED_FRAME_COUNT, _OBSERVATION_RESOLUTION, _VIDEO_RESOLUTION = 4, 84, 320
_FRAME_STACK_SHAPE = _STACKED_FRAME_COUNT, _OBSERVATION_RESOLUTION, _OBSERVATION_RESOLUTION
# Rallies last tens of steps and are independent of each other, so a higher discount factor only adds variance.
_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 15, "discount": 0.95}


class VectorPong(VectorEnv[Array, Array, Array]):
    """`num_envs` games of Pong with next-step autoreset. Each game samples one of `variants` when it starts.

    `observation` is "pixels", for the last four frames as uint8 [4, 84, 84], or "state", for a float32 vector [17].
    """

    metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    games: PongPhysics

    def __init__(
        self,
        num_envs: int = 1,
        variants: Sequence[str] = ("original",),
        observation: str = "pixels",
        max_episode_steps: int = MAX_GAME_STEPS,
        render_mode: str | None = None,
    ) -> None:
        if observation not in ("pixels", "state"):
            raise ValueError(f"observation must be 'pixels' or 'state', not {observation!r}")
        self.num_envs, self.render_mode, self._max_episode_steps = num_envs, render_mode, max_episode_steps
        self._variants = [VARIANTS[name] for name in variants]
        self._renderer = Renderer(self._variants, _OBSERVATION_RESOLUTION) if observation == "pixels" else None
        self.single_observation_space = (
            spaces.Box(0, 255, _FRAME_STACK_SHAPE, np.uint8)
            if self._renderer
            else spaces.Box(np.where(np.arange(STATE_SIZE) < SIGNED_ENTRY_COUNT, -1, 0).astype(np.float32), 1)
        )
        self.single_action_space = spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.games = PongPhysics(self._variants, self.num_envs, self.np_random)
        self._step_counts, self._done_indices = np.zeros(self.num_envs, int), np.zeros(0, int)
        self._frames = np.zeros((self.num_envs, *_FRAME_STACK_SHAPE), np.uint8)
        return self._build_observations(np.arange(self.num_envs)), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        rewards, terminated = self.games.step(actions)
        self._step_counts += 1
        if len(reset_indices := self._done_indices):
            self.games.reset(reset_indices)
            rewards[reset_indices] = terminated[reset_indices] = self._step_counts[reset_indices] = 0
        truncated = self._step_counts >= self._max_episode_steps
        self._done_indices = (terminated | truncated).nonzero()[0]
        return self._build_observations(reset_indices), rewards, terminated, truncated, {}

    def render(self) -> Any:
        return tuple(np.repeat(self._video_renderer.render_frames(self.games)[..., None], 3, -1))

    def _build_observations(self, reset_indices: Ints) -> Array:
        """Return the observations of all games. The games at `reset_indices` fill their stack with the new frame."""
        if self._renderer is None:
            return build_state_vectors(self.games)
        new_frames = self._renderer.render_frames(self.games)[:, None]
        self._frames = np.concatenate((self._frames[:, 1:], new_frames), 1)
        if len(reset_indices):
            self._frames[reset_indices] = new_frames[reset_indices]
        return self._frames.copy()

    @cached_property
    def _video_renderer(self) -> Renderer:
        return Renderer(self._variants, _VIDEO_RESOLUTION)


class Pong(gymnasium.Env[Array, int]):
    """A single game of Pong. `kwargs` are passed to VectorPong."""

    metadata = _METADATA

    def __init__(self, render_mode: str | None = None, **kwargs: Any) -> None:
        self._vector_env, self.render_mode = VectorPong(1, **kwargs), render_mode
        self.observation_space = self._vector_env.single_observation_space
        self.action_space = self._vector_env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector_env.np_random = self.np_random
        return self._vector_env.reset()[0][0], {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, _ = self._vector_env.step(np.reshape(action, 1))
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self._vector_env.render()[0] if self.render_mode else None
