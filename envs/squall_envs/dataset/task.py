"""The `dataset` task: schema negotiation, each agent's encoded shard, and the test score.

Before training, each agent calls `compute_statistics` on its own data. The monitor, which is the node that coordinates
the run, calls `merge_statistics` on the results. Every node then passes the merged schema to `with_schema`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from squall_core.arrays import Floats, NamedArrays
from squall_core.errors import BadSetting, RunError
from squall_core.interfaces.task import Task
from squall_envs.dataset import second_moments
from squall_envs.dataset.interface import Shard, TargetType
from squall_envs.dataset.raw_table import RawTable
from squall_envs.dataset.schema import Schema
from squall_envs.dataset.schema_inference import infer_schema
from squall_envs.dataset.shard_reader import ShardReader
from squall_envs.dataset.statistics import compute_statistics

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings


class PartitionedDataset(Task):
    """Implements `DatasetTask`. Each agent reports the array "tested": its test sample count and their summed loss."""

    score_name = "accuracy"
    schema: Schema = None  # type: ignore[assignment]

    def __init__(self, settings: "DatasetSettings", agent_count: int, seed: int, base_directory: Path) -> None:
        self.settings, self.agents = settings, agent_count
        self.target_type: TargetType = "classes"
        self.is_training = True
        self._reader = ShardReader(settings, agent_count, seed, base_directory)
        self._shards: dict[int, Shard] = {}
        self._whitening_by_floor: dict[float, Floats] = {}

    def check(self) -> None:
        if self.is_training and self.target_type != "clusters" and self.settings.file and self.settings.label is None:
            raise BadSetting("label", "missing. Set it to the name of the column to predict.")

    def list_extras(self) -> tuple[str, ...]:
        paths = [self.settings.file] if isinstance(self.settings.file, str) else self.settings.file or []
        return () if all(path.lower().endswith(".npz") for path in paths) else ("pyarrow",)

    def compute_statistics(self, agent: int) -> Any:
        self.check()
        train_table, _ = self._reader.read_shard(agent)
        return compute_statistics(self._drop_unused_labels(train_table), self.target_type == "classes")

    def merge_statistics(self, agent_statistics: Sequence[Any]) -> Any:
        return infer_schema(agent_statistics, self.settings.scale, self.is_training).to_json()

    def with_schema(self, schema_json: Any) -> Self:
        self._reader.release_source()  # Each agent that reported statistics has its shard cached.
        schema, is_clustering = Schema.from_json(schema_json), self.target_type == "clusters"
        score_name = "inertia per row" if is_clustering else "accuracy" if schema.classes else "R squared"
        return self.copy_with(
            schema=schema, lower_is_better=is_clustering, score_name=score_name, _shards={}, _whitening_by_floor={}
        )

    def get_notes(self) -> list[str]:
        if not (count := self.schema.missing_value_count):
            return []
        return [f"{count:,} missing values were replaced by their column's mean, or by all zeros in a one-hot column."]

    def shard(self, agent: int) -> Shard:
        """Return the encoded training and test samples of `agent`, which are read on the first call."""
        if agent not in self._shards:
            train_table, test_table = map(self._drop_unused_labels, self._reader.read_shard(agent))
            self._reader.release_shard(agent)
            if len(train_table) != self.schema.sample_counts[agent]:
                raise RunError(
                    f"{train_table.source} has changed since the run began: agent {agent} has {len(train_table):,} "
                    f"training rows; expected {self.schema.sample_counts[agent]:,}. Restore it, or start a new run."
                )
            train_arrays, test_arrays = (
                (self.schema.encode_features(table), self.schema.encode_targets(table))
                for table in (train_table, test_table)
            )
            self._shards[agent] = Shard(*train_arrays, *(test_arrays if self.settings.test else train_arrays))
        return self._shards[agent]

    def get_whitening_matrix(self, variance_floor: float) -> Floats | float:
        if self.schema.second_moments is None:  # The trace is an upper bound on the largest eigenvalue.
            return (self.schema.mean_squared_norm + variance_floor) ** -0.5
        if variance_floor not in self._whitening_by_floor:
            moments = second_moments.decode_matrix(self.schema.second_moments)
            self._whitening_by_floor[variance_floor] = second_moments.compute_whitening_matrix(moments, variance_floor)
        return self._whitening_by_floor[variance_floor]

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        """Return the mean test loss for clustering, and otherwise 1 minus it, which is the accuracy or R squared."""
        count, total_loss = sum((arrays["tested"] for arrays in agent_arrays if "tested" in arrays), np.zeros(2))
        return float(total_loss / count if self.lower_is_better else 1 - total_loss / count) if count > 0 else None

    def has_reliable_score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> bool:
        return all("tested" in arrays or "lost" in arrays for arrays in agent_arrays)

    def is_valid_snapshot(self, agent: int, arrays: NamedArrays) -> bool:
        return "tested" not in arrays or arrays["tested"].shape == (2,)

    def _drop_unused_labels(self, table: RawTable) -> RawTable:
        return replace(table, labels=None) if self.target_type == "clusters" else table
