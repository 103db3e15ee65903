"""Extraction of scalar metrics, keyed by dotted names, from a row of metrics.jsonl or from summary.json."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from squall.config.dotted_keys import flatten_mapping
from squall_core.errors import BadInput, format_suggestion

DIVERGENCE_THRESHOLD = 1e100
"""A value of greater magnitude means that the run has diverged, and is not plotted."""
_NON_METRIC_KEYS = {"format", "done", "links", "nodes", "air.agents"}


def extract_scalars(row: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers in `row` by dotted name, and the loss rate as "messages.lost".

    A per-agent list under "agents." becomes the mean of its non-null entries.
    """
    scalars = {}
    for name, value in flatten_mapping(row):
        if name in _NON_METRIC_KEYS:
            continue
        if type(value) in (int, float):
            scalars[name] = value
        elif name.startswith("agents.") and (agent_values := [entry for entry in value if entry is not None]):
            scalars[name] = sum(agent_values) / len(agent_values)
    if scalars.get("messages.sent"):
        scalars["messages.lost"] = scalars["messages.dropped"] / scalars["messages.sent"]
    return scalars


def require_recorded(requested: Iterable[str], recorded: Collection[str]) -> None:
    """Raise BadInput if a `requested` metric name is not among the `recorded` names."""
    for metric in requested:
        if metric not in recorded:
            raise BadInput(f"--metric: no run recorded '{metric}'. {format_suggestion(metric, recorded)}")


def sample_indices_evenly(length: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `length` - 1 inclusive."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int).tolist()
