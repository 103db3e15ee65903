"""The `random-mdp` task: the random MDP of the push-sum actor-critic paper (Lin et al., section IV).

Its tables grow exponentially with the number of agents, so entries are computed on demand from a hash of their indices.
"""

from pathlib import Path

import numpy as np
from pydantic import Field

from squall_core.arrays import Floats, Ints
from squall_core.config.units import Count
from squall_core.interfaces.task import SharedTaskSettings
from squall_core.randomness import stream
from squall_envs.mdp.base import FiniteTask

_MIN_TRANSITION_WEIGHT = 1e-5  # Every transition has a positive probability, so the chain is ergodic.
_MAX_MEAN_REWARD = 4.0


class RandomMdpSettings(SharedTaskSettings):
    """A multi-agent MDP with random transitions, rewards and features."""

    states: Count = Field(20, le=10_000)
    """The number of states."""
    actions: Count = Field(2, le=1_000)
    """The number of actions of each agent."""
    critic_features: Count = Field(5, le=1_000)
    """The length of the critic's random feature vector."""
    actor_features: Count = Field(5, le=1_000)
    """The length of each actor's random feature vector."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> "RandomMdp":
        return RandomMdp(self, agent_count or 20, seed)


class RandomMdp(FiniteTask):
    reward_noise = 0.5

    def __init__(self, settings: RandomMdpSettings, agent_count: int, seed: int) -> None:
        self.agents, self.state_count, self.feature_count = agent_count, settings.states, settings.critic_features
        self.action_counts = (settings.actions,) * agent_count
        self._seed, self._actor_feature_count = seed, settings.actor_features
        generator = stream(seed, "random-mdp")
        self._state_keys, self._agent_keys, self._reward_keys, self._transition_keys, self._feature_keys = (
            generator.integers(2**64, size=size, dtype=np.uint64)
            for size in (self.state_count, agent_count, agent_count, self.state_count, self.feature_count)
        )

    def compute_mean_rewards(self, states: Ints, actions: Ints) -> Floats:
        return _MAX_MEAN_REWARD * self._hash_to_uniform(states, actions, self._reward_keys).T

    def compute_transitions(self, states: Ints, actions: Ints) -> Floats:
        weights = self._hash_to_uniform(states, actions, self._transition_keys) + _MIN_TRANSITION_WEIGHT
        return weights / weights.sum(1, keepdims=True)

    def compute_features(self, states: Ints, actions: Ints) -> Floats:
        return self._hash_to_uniform(states, actions, self._feature_keys)

    def get_actor_features(self, agent: int) -> Floats:
        shape = (self.state_count, self.action_counts[agent], self._actor_feature_count)
        return stream(self._seed, "actor-features", agent).random(shape)

    def _hash_to_uniform(self, states: Ints, actions: Ints, column_keys: Ints) -> Floats:
        """Return a deterministic value in [0, 1) for each of n state-action pairs and each key, shape [n, keys]."""
        row_keys = self._state_keys[states] + actions.astype(np.uint64) @ self._agent_keys
        return (_hash_keys(row_keys[:, None] + column_keys) >> 11) * 2.0**-53  # A float64 holds the top 53 bits.


def _hash_keys(keys: Ints) -> Ints:
    """Apply the SplitMix64 finalizer to uint64 `keys`. NumPy has no vectorized hash function."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)
