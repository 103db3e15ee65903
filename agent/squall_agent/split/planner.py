"""The cost model of a split model's pipeline, and an exhaustive search for the best cuts between its blocks.

The sources are the agents that hold data. Each has a replica of the first stage, and they share the later stages.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from squall_core.config.migrations import RENAMED_SPLIT_COST_KEYS, rename_keys

MAX_CANDIDATES = 500_000


class BlockProfile(NamedTuple):
    """The costs of one block for one micro-batch, on a node of speed 1. The field names are keys of agreed.json."""

    name: str
    seconds: float
    weight_bytes: int
    output_bytes: int


class LinkProfile(NamedTuple):
    """One direction of a link."""

    delay_seconds: float
    bytes_per_second: float

    def compute_transfer_seconds(self, byte_count: int) -> float:
        return byte_count / self.bytes_per_second


class PipelineProfile(NamedTuple):
    """The hardware: a speed and a memory limit per stage, and a link per cut in each direction."""

    speeds: Sequence[float]
    memory_bytes: Sequence[float]
    forward_links: Sequence[LinkProfile]
    backward_links: Sequence[LinkProfile]
    source_count: int
    is_training: bool
    compute_watts: float
    radio_watts: float


class PartitionCosts(NamedTuple):
    """The predicted costs of one choice of cuts. The field names are keys of agreed.json."""

    latency: float
    """The round-trip time of one micro-batch in an otherwise empty pipeline, in seconds."""
    seconds_per_batch: float
    """The inverse of a source's throughput: the time per micro-batch at the bottleneck node or link."""
    energy: float
    """A source's energy per micro-batch, in joules."""
    fits: bool
    """True if every stage fits in its node's memory."""

    def get_objective(self, objective: str) -> float:
        """Return the cost to minimize for `objective`, a value of `exchange.objective`."""
        return {"latency": self.latency, "throughput": self.seconds_per_batch, "energy": self.energy}[objective]


class SplitPlan(NamedTuple):
    """The `exchange` entry of agreed.json. The JSON keys are part of the stored format."""

    cuts: list[int]
    costs: PartitionCosts
    blocks: list[BlockProfile]

    def to_json(self) -> dict[str, Any]:
        return {
            "cuts": self.cuts,
            "predicted": self.costs._asdict(),
            "blocks": [block._asdict() for block in self.blocks],
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        predicted = rename_keys(document["predicted"], RENAMED_SPLIT_COST_KEYS)
        blocks = [BlockProfile(**block) for block in document["blocks"]]
        return cls(document["cuts"], PartitionCosts(**predicted), blocks)


def predict_costs(blocks: Sequence[BlockProfile], cuts: Sequence[int], pipeline: PipelineProfile) -> PartitionCosts:
    """Return the costs of splitting `blocks` at `cuts`, each of which is the number of blocks before that cut."""
    stages = [blocks[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(blocks)])]
    compute_seconds = [
        sum(block.seconds for block in stage) / speed for stage, speed in zip(stages, pipeline.speeds, strict=True)
    ]
    forward_bytes = [blocks[cut - 1].output_bytes for cut in cuts]
    # A response is the gradient of the activations in training, and the model's outputs in inference.
    backward_bytes = forward_bytes if pipeline.is_training else [blocks[-1].output_bytes] * len(cuts)
    forward_seconds = list(map(LinkProfile.compute_transfer_seconds, pipeline.forward_links, forward_bytes))
    backward_seconds = list(map(LinkProfile.compute_transfer_seconds, pipeline.backward_links, backward_bytes))
    delay_seconds = sum(link.delay_seconds for link in (*pipeline.forward_links, *pipeline.backward_links))
    # Each source has its first stage and its links to itself. All later nodes and links serve every source.
    shared_seconds = [
        pipeline.source_count * seconds
        for seconds in (*compute_seconds[1:], *forward_seconds[1:], *backward_seconds[1:])
    ]
    return PartitionCosts(
        latency=sum(compute_seconds) + sum(forward_seconds) + sum(backward_seconds) + delay_seconds,
        seconds_per_batch=max(compute_seconds[0], forward_seconds[0], backward_seconds[0], *shared_seconds),
        energy=pipeline.compute_watts * compute_seconds[0]
        + pipeline.radio_watts * (forward_seconds[0] + backward_seconds[0]),
        fits=all(
            _estimate_memory_bytes(stage, pipeline.is_training) <= limit
            for stage, limit in zip(stages, pipeline.memory_bytes, strict=True)
        ),
    )


def _estimate_memory_bytes(stage: Sequence[BlockProfile], is_training: bool) -> int:
    """Count all activations, the weights, their gradient and Adam's two moments. Inference keeps two activations."""
    weight_bytes, output_bytes = sum(block.weight_bytes for block in stage), [block.output_bytes for block in stage]
    return 4 * weight_bytes + sum(output_bytes) if is_training else weight_bytes + 2 * max(output_bytes)


def find_best_cuts(blocks: Sequence[BlockProfile], pipeline: PipelineProfile, objective: str) -> list[int] | None:
    """Return the cuts that minimize `objective`, and then latency, or None if no cuts fit in memory."""
    candidates = (
        (costs.get_objective(objective), costs.latency, cuts)
        for cuts in itertools.combinations(range(1, len(blocks)), len(pipeline.speeds) - 1)
        if (costs := predict_costs(blocks, cuts, pipeline)).fits
    )
    return None if (best := min(candidates, default=None)) is None else list(best[2])
