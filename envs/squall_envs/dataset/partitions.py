"""Partitioning of one dataset among the agents: IID, by label, with Dirichlet label skew, or by a column's values."""

import numpy as np

from squall_core.arrays import Ints
from squall_core.errors import BadSetting
from squall_envs.dataset.raw_table import CategoricalColumn, RawTable

_MIN_SAMPLES_PER_AGENT = 2


def partition_samples(
    table: RawTable, agent_count: int, partition: str, concentration: float, generator: np.random.Generator
) -> list[Ints]:
    """Return the row indices of each agent. Every row belongs to exactly one agent. May raise BadSetting.

    If `table` has `groups`, they are assigned round-robin. Otherwise, `partition` selects the method:
    "iid" splits the shuffled rows evenly, "by-label" splits the rows evenly after sorting them by label, and
    "dirichlet" splits each class in proportions sampled from a symmetric Dirichlet(`concentration`).
    """
    if len(table) < _MIN_SAMPLES_PER_AGENT * agent_count:
        raise BadSetting(
            "file",
            f"{table.source} has {len(table)} rows; expected at least {_MIN_SAMPLES_PER_AGENT} for each of "
            f"{agent_count} agents. Reduce `agents`.",
        )
    if table.groups is not None:
        if len(group_names := sorted(table.groups.categories)) < agent_count:
            raise BadSetting(
                "partition",
                f"{table.source}: the column '{partition}' has {len(group_names)} distinct values; expected at least "
                f"one for each of {agent_count} agents. Set `agents: {len(group_names)}`.",
            )
        agent_by_row = table.groups.recode(group_names) % agent_count
        return [np.flatnonzero(agent_by_row == agent) for agent in range(agent_count)]
    shuffled_indices = generator.permutation(len(table))
    if partition == "iid":
        return np.array_split(shuffled_indices, agent_count)
    if (labels := table.labels) is None:
        raise BadSetting("partition", f"'{partition}' requires labels. Set `label`.")
    if isinstance(labels, CategoricalColumn):
        labels = labels.recode(sorted(labels.categories))
    shuffled_labels = labels[shuffled_indices]
    sorted_indices = shuffled_indices[np.argsort(shuffled_labels, kind="stable")]
    if partition == "by-label":
        return np.array_split(sorted_indices, agent_count)
    # A few rows are reserved for each agent, so that no shard is empty.
    reserved = shuffled_indices[: _MIN_SAMPLES_PER_AGENT * agent_count]
    shards = [[indices] for indices in np.split(reserved, agent_count)]
    remaining = sorted_indices[~np.isin(sorted_indices, reserved)]
    class_sizes = np.unique(shuffled_labels[len(reserved) :], return_counts=True)[1]
    # A label with very many distinct values is continuous, so its deciles serve as the classes.
    classes = (
        np.split(remaining, class_sizes.cumsum()[:-1]) if len(class_sizes) <= 1000 else np.array_split(remaining, 10)
    )
    for class_indices in classes:
        boundaries = generator.dirichlet([concentration] * agent_count).cumsum()[:-1] * len(class_indices)
        for shard, indices in zip(shards, np.split(class_indices, boundaries.astype(int)), strict=True):
            shard.append(indices)
    return list(map(np.concatenate, shards))
