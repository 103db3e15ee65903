"""Reading each agent's raw samples, and splitting them into a training and a test set."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from squall_core.arrays import Ints
from squall_core.errors import BadSetting
from squall_core.randomness import stream
from squall_envs.dataset.partitions import partition_samples
from squall_envs.dataset.raw_table import RawTable
from squall_envs.dataset.readers import dispatch
from squall_envs.dataset.statistics import require_usable_columns

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings


class ShardReader:
    """Caches what it reads, so that computing statistics and building features need only one read."""

    def __init__(self, settings: "DatasetSettings", agent_count: int, seed: int, base_directory: Path) -> None:
        self._settings, self._agent_count, self._seed = settings, agent_count, seed
        self._base_directory = base_directory
        self._shards: dict[int, tuple[RawTable, RawTable]] = {}

    def release_shard(self, agent: int) -> None:
        """Drop the shard of `agent` from the cache."""
        del self._shards[agent]

    def release_source(self) -> None:
        """Drop the unpartitioned table from the cache."""
        with suppress(AttributeError):  # It is not cached.
            del self._partitioned_source

    def read_shard(self, agent: int) -> tuple[RawTable, RawTable]:
        """Return the training set of `agent`, which is never empty, and its test set. May raise BadSetting."""
        if agent not in self._shards:
            if self._has_shared_source:
                table, indices = self._partitioned_source[0], self._partitioned_source[1][agent]
            else:
                table = self._read_table(agent)
                indices = np.arange(len(table))
            require_usable_columns(table)
            if not len(indices):
                raise BadSetting("file", f"{table.source} has no rows for agent {agent}; expected at least one.")
            indices = stream(self._seed, "held out", agent).permutation(indices)
            test_count = min(round(self._settings.test * len(indices)), len(indices) - 1)
            self._shards[agent] = table.take(np.sort(indices[test_count:])), table.take(np.sort(indices[:test_count]))
        return self._shards[agent]

    @property
    def _has_shared_source(self) -> bool:
        """True if one table is partitioned among the agents, and false if each agent reads its own."""
        source = self._settings.source
        return not dispatch.is_per_agent(source) if source else isinstance(self._settings.file, str)

    @cached_property
    def _partitioned_source(self) -> tuple[RawTable, list[Ints]]:
        """The shared table, and the row indices of each agent."""
        table, settings, generator = self._read_table(0), self._settings, stream(self._seed, "partition")
        return table, partition_samples(table, self._agent_count, settings.partition, settings.concentration, generator)

    def _read_table(self, agent: int) -> RawTable:
        settings = self._settings
        if not settings.file:
            return dispatch.read_source(str(settings.source), agent, settings)
        path = settings.file if isinstance(settings.file, str) else settings.file[agent]
        return dispatch.read_file(self._base_directory / Path(path).expanduser(), settings)
