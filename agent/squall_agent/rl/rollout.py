"""The rollout that on-policy learners train on, and the episode statistics that rollout collectors keep."""

from collections import deque
from dataclasses import dataclass, fields

import numpy as np

from squall_core.arrays import Array, Bools, Floats
from squall_core.interfaces.task import SCORE_WINDOW_EPISODES


@dataclass
class Rollout:
    """T ticks (time steps) of B environments. Arrays are [T, B] unless stated.

    With next-step autoreset, the tick after an episode's last step holds its final observation, and is not `valid`.
    """

    observations: Array
    """[T + 1, B, observation size]"""
    actions: Array
    """[T, B, action components]"""
    rewards: Floats
    terminated: Bools
    done: Bools
    """Terminated or truncated."""
    valid: Bools
    """True for the transitions to train on."""
    discounted_returns: Floats
    """R[t] = gamma R[t - 1] + r[t] within an episode. Reward scaling divides by its standard deviation."""

    def trim_before(self, tick: int) -> "Rollout":
        """Return the part of the rollout that starts at `tick`."""
        return Rollout(*(getattr(self, field.name)[tick:] for field in fields(self)))

    @staticmethod
    def concatenate(rollouts: list["Rollout"]) -> "Rollout":
        """Join consecutive `rollouts`, each of which starts with the last observation of the previous one."""
        return Rollout(
            np.concatenate([*(rollout.observations[:-1] for rollout in rollouts), rollouts[-1].observations[-1:]]),
            *(np.concatenate([getattr(rollout, field.name) for rollout in rollouts]) for field in fields(Rollout)[1:]),
        )


class EpisodeStatistics:
    """The base class of rollout collectors. It counts an agent's steps and episodes, and tracks episode returns."""

    def __init__(self, env_count: int, discount: float) -> None:
        self._env_count, self._discount = env_count, discount
        self._returns, self._discounted_returns = np.zeros(env_count), np.zeros(env_count)
        self.episodes: deque[tuple[float, float]] = deque(maxlen=SCORE_WINDOW_EPISODES)
        """The end time in seconds and the undiscounted, unscaled return of each recent episode."""
        self.episode_count = self.step_count = 0

    def get_episode_table(self) -> Floats:
        """Return `episodes` as an array [n, 2]."""
        return np.array(self.episodes).reshape(-1, 2)

    def close(self) -> None:
        """Close the collector's environments, if it has any."""

    def _accumulate_returns(self, rewards: Floats, done: Bools, now: float) -> Floats:
        """Record the episodes that end in `rewards` and `done` [T, B], and return `Rollout.discounted_returns`."""
        discounted_returns = np.empty_like(rewards)
        for tick, done_count in enumerate(done.sum(1)):
            self._returns += rewards[tick]
            self._discounted_returns = self._discount * self._discounted_returns + rewards[tick]
            discounted_returns[tick] = self._discounted_returns
            if done_count:
                # Several agents can collect at the same `now`. The offset sorts their episodes by tick.
                ended_at = now + 1e-9 * tick
                self.episodes.extend((ended_at, total) for total in self._returns[done[tick]].tolist())
                self._returns[done[tick]] = self._discounted_returns[done[tick]] = 0
        self.episode_count += int(done.sum())
        return discounted_returns
