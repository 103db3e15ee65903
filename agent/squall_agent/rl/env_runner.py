"""Collects rollouts from an agent's private Gymnasium vector environment."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from squall_agent.networks.actor_critic import ActorCriticNetwork
from squall_agent.rl.rollout import EpisodeStatistics, Rollout
from squall_core.arrays import Array
from squall_core.interfaces.task_protocols import EnvTask
from squall_envs.spaces import build_space_codecs


class EnvRunner(EpisodeStatistics):
    """Steps `env_count` environments with next-step autoreset. They are created by the first rollout."""

    _last_observations: Array
    """[B, observation size]. It is first set when `_vector_env` is created."""

    def __init__(
        self, task: EnvTask, agent: int, env_count: int, discount: float, generator: np.random.Generator
    ) -> None:
        super().__init__(env_count, discount)
        self._task, self._agent, self._generator = task, agent, generator
        self._encoder, self._decoder = build_space_codecs(task, agent)
        self._last_done = np.zeros(env_count, bool)

    def collect_rollout(
        self,
        network: ActorCriticNetwork,
        tick_count: int,
        now: float,
        select_actions: Callable[[Array, Array], Array] | None = None,
    ) -> Rollout:
        """Step every environment `tick_count` times, with actions sampled from `network`.

        `select_actions(observations, noise)`, if given, replaces `network.select_actions`.
        """
        step_envs = self._vector_env.step
        observations = np.empty((tick_count + 1, *self._last_observations.shape), self._last_observations.dtype)
        observations[0], actions = self._last_observations, []
        rewards = np.empty((tick_count, self._env_count))
        terminated, truncated = np.empty((2, *rewards.shape), bool)
        for tick, noise in enumerate(network.sample_noise(rewards.shape, self._generator)):
            actions.append((select_actions or network.select_actions)(observations[tick], noise))
            raw_observations, rewards[tick], terminated[tick], truncated[tick], _ = step_envs(
                self._decoder.decode_batch(actions[-1])
            )
            observations[tick + 1] = self._encoder.encode(raw_observations)
        if not (np.isfinite(rewards).all() and (self._encoder.is_image or np.isfinite(observations).all())):
            raise ValueError(
                f"{self._task.name_for(self._agent)} returned a reward or an observation that is not finite "
                "(NaN or infinity)"
            )
        done = terminated | truncated
        valid = ~np.concatenate((self._last_done[None], done[:-1]))  # The step after `done` only resets.
        self._last_observations, self._last_done = observations[-1], done[-1]
        self.step_count += int(valid.sum())
        rewards *= valid
        discounted_returns = self._accumulate_returns(rewards, done, now)
        return Rollout(observations, np.array(actions), rewards, terminated, done, valid, discounted_returns)

    def close(self) -> None:
        if self.step_count:  # Otherwise the access would create the environments.
            self._vector_env.close()

    @cached_property
    def _vector_env(self) -> Any:
        vector_env = self._task.vector(self._task.name_for(self._agent), self._env_count)
        observations, _ = vector_env.reset(seed=int(self._generator.integers(2**31)))
        self._last_observations = self._encoder.encode(observations)
        return vector_env
