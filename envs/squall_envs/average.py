"""The `average` task: average consensus on random vectors, which tests an exchange or a network without learning.

An exchange is the protocol by which agents combine their vectors, such as push-sum or FedAvg.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import Field

from squall_core.arrays import Floats, NamedArrays
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.interfaces.task import Task, TaskSettings
from squall_core.randomness import stream

# Status reports carry only this many leading entries of a vector, so that they stay much smaller than the updates.
REPORTED_ENTRY_COUNT = 256


class AveragingTask(Task):
    """Each agent holds a vector of length `size`, and reports its estimate of the mean as the array "estimates"."""

    score_name = "largest error"
    lower_is_better = True

    def __init__(self, agent_count: int, size: int, seed: int) -> None:
        self.agents, self.size, self._seed = agent_count, size, seed

    def vector(self, agent: int, entry_count: int | None = None) -> Floats:
        """Return the standard normal float32 vector of `agent`, or only its first `entry_count` entries."""
        size = min(entry_count or self.size, self.size)
        return stream(self._seed, "vector", agent).standard_normal(size, np.float32)

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        """Return the largest absolute error of any live agent's estimate, over the reported entries.

        A lost agent's vector may or may not have been mixed in. The error is therefore measured against the mean of
        all agents and against the mean of the live agents, and the smaller one is returned.
        """
        live_agents = [agent for agent, arrays in enumerate(agent_arrays) if "lost" not in arrays]
        if not live_agents or not all("estimates" in agent_arrays[agent] for agent in live_agents):
            return None
        estimates = np.stack([agent_arrays[agent]["estimates"] for agent in live_agents])
        means = self._initial_entries.mean(0, np.float64), self._initial_entries[live_agents].mean(0, np.float64)
        return float(min(np.abs(estimates - mean).max() for mean in means))

    def is_valid_snapshot(self, agent: int, arrays: NamedArrays) -> bool:
        return "estimates" not in arrays or arrays["estimates"].shape == self._initial_entries.shape[1:]

    @cached_property
    def _initial_entries(self) -> Floats:
        """The reported entries of each agent's initial vector, shape [agents, entries]."""
        return np.stack([self.vector(agent, REPORTED_ENTRY_COUNT) for agent in range(self.agents)])


class AverageSettings(TaskSettings):
    """Each agent starts with a random vector and estimates the mean of all agents' vectors."""

    default_learner = "idle"
    default_stop = StopCriteria(rounds=200)

    size: Count = Field(10, le=150_000_000)
    """The length of each agent's vector."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> AveragingTask:
        return AveragingTask(agent_count or 6, self.size, seed)
