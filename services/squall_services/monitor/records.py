"""The records that the monitor emits for the run directory, and pure functions that compute their contents."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from squall_core.arrays import Array, NamedArrays, select_prefix
from squall_core.node.names import parse_agent_index, serialize_node_name
from squall_core.node.traffic_counters import TrafficCounters
from squall_protos import wire_pb2 as wire

LOG_NAMES = ("rounds", "air", "similarity", "events")


@dataclass(frozen=True)
class MetricsRecord:
    """One row of metrics.jsonl."""

    row: dict[str, Any]
    build_summary: Callable[[], dict[str, Any]] | None = None
    """Builds the summary for the live report page. It reads the monitor's state, so call it before the next event."""


@dataclass(frozen=True)
class LogLines:
    """Lines to append to the JSONL file `log`, which is one of LOG_NAMES."""

    log: str
    lines: list[dict[str, Any]]


@dataclass(frozen=True)
class CheckpointRecord:
    """The serialized checkpoint of `node`."""

    node: str
    data: bytes | memoryview


@dataclass(frozen=True)
class FinalResultRecord:
    """The contents of summary.json and model.safetensors."""

    summary: dict[str, Any]
    model: NamedArrays


MonitorRecord = MetricsRecord | LogLines | CheckpointRecord | FinalResultRecord


def compute_disagreement(estimates: Sequence[Array]) -> float | None:
    """Return the consensus error max_i RMS(x_i - m) / std(m) of the agents' `estimates` x_i [D] with mean m [D].

    If m is constant, the divisor is max |m|. Return None if the shapes are invalid or the result is not finite.
    """
    if len({estimate.shape for estimate in estimates}) > 1 or estimates[0].ndim != 1 or not estimates[0].size:
        return None
    with np.errstate(all="ignore"):
        stacked = np.stack(estimates)
        mean = stacked.mean(0)
        scale = mean.std() or np.abs(mean).max()
        ratio = float(np.sqrt(((stacked - mean) ** 2).mean(1)).max() / scale)
    return ratio if np.isfinite(ratio) else None


def stack_agent_models(agent_arrays: Sequence[NamedArrays]) -> NamedArrays:
    """Stack each "model." array of the agents on a new first axis. Smaller and missing arrays are zero-padded."""
    models = [select_prefix("model", arrays) for arrays in agent_arrays]
    stacked = {}
    for name, template in ChainMap(*models).items():
        arrays = [model.get(name, np.zeros_like(template)) for model in models]
        ndim = max(array.ndim for array in arrays)
        arrays = [array.reshape(array.shape + (1,) * (ndim - array.ndim)) for array in arrays]
        shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
        stacked[name] = np.zeros((len(arrays), *shape), arrays[0].dtype)
        for agent, array in enumerate(arrays):
            stacked[name][agent, ...][tuple(map(slice, array.shape))] = array
    return stacked


def sum_message_counts(links: Sequence[wire.LinkTraffic]) -> dict[str, int]:
    return {name: sum(getattr(link, name) for link in links) for name in ("sent", "delivered", "dropped", "bytes")}


def build_link_rows(links: Iterable[wire.LinkTraffic]) -> list[dict[str, Any]]:
    """Return the `links` of summary.json: one row for each directed link, summed over the nodes that report it."""
    traffic = TrafficCounters()
    for link in links:
        traffic.add(link)
    rows = []
    for endpoints, counts in sorted(traffic.items(), key=lambda item: list(map(parse_agent_index, item[0]))):
        sender, receiver = map(serialize_node_name, endpoints)
        row = {"from": sender, "to": receiver, **{name: getattr(counts, name) for name in counts.__slots__}}
        delay_seconds = row.pop("delay_seconds")
        rows.append(row | {"mean_delay_seconds": delay_seconds / counts.delivered if counts.delivered else None})
    return rows
