"""The settings of `exchange: split`, which also choose the cuts and build the pipeline's nodes."""

import math
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from squall_agent.learners.supervised.settings import TorchSettings
from squall_agent.split import planner
from squall_core.config.migrations import REMOVED_SPLIT_KEYS
from squall_core.config.settings import normalize_key
from squall_core.config.units import Count, Power, Size
from squall_core.errors import BadSetting, prefix_error_key
from squall_core.graphs import Graph
from squall_core.interfaces.exchange_settings import BaseExchangeSettings
from squall_core.interfaces.node_spec import AGENT_ROLE, BuildContext, NodeSpec, PlanningContext
from squall_core.interfaces.task import Task
from squall_core.node.base import Node
from squall_core.node.names import format_agent_name
from squall_envs.dataset.interface import DatasetTask

# The latency and throughput of one gRPC hop with TLS, including serialization. The simulator has no such costs.
_HOP_SECONDS, _HOP_BYTES_PER_SECOND = 4e-4, 4e8


def _parse_cuts(raw_value: Any) -> Any:
    """Read `auto` as None, and a single cut as a list of one."""
    if raw_value is None or str(raw_value).lower() == "auto":
        return None
    return raw_value if isinstance(raw_value, list) else [raw_value]


class SplitSettings(BaseExchangeSettings):
    """Split learning or inference: a `torch` model is cut into the stages of a pipeline.

    The first `sources` agents each hold data and a replica of the first stage. Each later agent runs the next stage.
    """

    extras = ("torch",)

    mode: Literal["train", "score"] = "train"
    """`train` trains the model. `score` runs inference on the test set once, and saves the outputs."""
    sources: Count = 1
    """The number of agents that hold data and a replica of the first stage."""
    stages: Annotated[Count, Field(ge=2, le=64)] | None = None
    """The number of stages. By default, it follows from `agents`, `cuts` or `memory`, and is otherwise 2."""
    cuts: Annotated[list[int | str] | None, BeforeValidator(_parse_cuts)] = None
    """The boundaries between stages, each as the number of blocks before it or the name of the block that it follows.
    By default, or with `auto`, the planner chooses them.
    """
    objective: Literal["latency", "throughput", "energy"] = "latency"
    """What the planner optimizes. `energy` is the energy that a source uses per micro-batch."""
    memory: list[Size] | None = None
    """The memory limit of each stage's node. By default, there is no limit."""
    compute_power: Power = "5W"  # type: ignore[assignment]
    """A source's power draw while it computes, for the predicted energy."""
    radio_power: Power = "1W"  # type: ignore[assignment]
    """A source's power draw while it sends or receives, for the predicted energy."""
    window: Count = Field(4, le=64)
    """The number of micro-batches that a source has in flight. Training splits each batch into this many."""
    average_every: Count = 5
    """The number of training steps between two averagings of the sources' first stages."""
    test_every: Count = 50
    """The number of training steps between two evaluations on the test set."""

    @model_validator(mode="before")
    @classmethod
    def _drop_removed_keys(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, Mapping):
            return raw_value
        return {key: value for key, value in raw_value.items() if normalize_key(key) not in REMOVED_SPLIT_KEYS}

    def count_task_agents(self, agent_count: int | None) -> int:
        return self.sources

    def adapt_task(self, task: Task) -> Task:
        return task.copy_with(is_training=False) if self.mode == "score" and isinstance(task, DatasetTask) else task

    def resolve_defaults(self, context: PlanningContext) -> Self:
        if not isinstance(context.learner, TorchSettings):
            raise BadSetting(
                "kind", f"'split' needs a torch model; got learner '{context.learner.kind}'. Write `learner: torch`."
            )
        agent_count = context.requested_agent_count
        implied_counts = {
            "stages": self.stages,
            "cuts": len(self.cuts) + 1 if self.cuts else 0,
            "memory": len(self.memory or ()),
        }
        stage_count = agent_count - self.sources + 1 if agent_count else next(filter(None, implied_counts.values()), 2)
        if stage_count < 2:
            raise BadSetting(
                "sources",
                f"got {self.sources} with agents={agent_count}, which leaves no agent for stage 2. Raise `agents`.",
            )
        for key, count in implied_counts.items():
            if count and count != stage_count:
                raise BadSetting(
                    key,
                    f"the value implies {count} stages; expected {stage_count}. "
                    "Make `agents`, `stages`, `cuts` and `memory` agree.",
                )
        return self.model_copy(update={"stages": stage_count})

    def connect(self, agent_count: int, generator: np.random.Generator) -> Graph:
        later_stages = range(self.sources, self.sources + (self.stages or 2) - 1)
        edges = [*((source, later_stages[0]) for source in range(self.sources)), *pairwise(later_stages)]
        return Graph.from_edges(later_stages.stop, edges).to_undirected()

    def compute_micro_batch_size(self, learner: TorchSettings, task: DatasetTask) -> int:
        """Return the number of samples per message, for profiling and inference."""
        batch_size = max(task.schema.sample_counts) if isinstance(learner.batch, str) else learner.batch
        return batch_size if self.mode == "score" else math.ceil(batch_size / self.window)

    def negotiate(self, context: BuildContext, timer: Callable[[], float] | None) -> Any:
        """Profile the model's blocks, choose or validate the cuts, and return the SplitPlan as JSON."""
        import torch

        from squall_agent.learners.supervised.torch_module import build_module
        from squall_agent.split.tracing import get_validated_blocks, profile_blocks

        learner, task = cast(TorchSettings, context.learner), cast(DatasetTask, context.task)
        pipeline = self._build_pipeline_profile(context, is_real_time=timer is not None)
        inputs = torch.zeros(self.compute_micro_batch_size(learner, task), *task.schema.shape)
        with prefix_error_key("learner"):
            modules = get_validated_blocks(build_module(learner, task, context.seed), pipeline.is_training)
            blocks = profile_blocks(modules, inputs, pipeline.is_training, timer)
        with prefix_error_key("exchange"):
            cuts = self._resolve_cuts(blocks) if self.cuts else self._plan_cuts(blocks, pipeline)
            if not (costs := planner.predict_costs(blocks, cuts, pipeline)).fits:
                raise BadSetting(
                    "cuts", f"with {cuts}, a stage does not fit in its `memory`. Move the cuts, or remove `cuts`."
                )
        return planner.SplitPlan(cuts, costs, blocks).to_json()

    def list_nodes(self, context: PlanningContext) -> list[NodeSpec]:
        return [
            NodeSpec(
                format_agent_name(index),
                AGENT_ROLE if index < self.sources else "stage",
                partial(self._build_node, index),
                is_required=index >= self.sources,
                holds_model_partition=True,
            )
            for index in range(self.sources + (self.stages or 2) - 1)
        ]

    def _build_node(self, index: int, context: BuildContext) -> Node:
        from squall_agent.learners.supervised.torch_module import build_module
        from squall_agent.split.first_stage import FirstStage
        from squall_agent.split.stage import Stage

        model = build_module(cast(TorchSettings, context.learner), cast(DatasetTask, context.task), context.seed)
        return (FirstStage if index < self.sources else Stage)(self, context, index, model)

    def format_notes(self, negotiated: Any) -> list[str]:
        plan = planner.SplitPlan.from_json(negotiated)
        cut_list = ", ".join(f"{cut} (after {plan.blocks[cut - 1].name})" for cut in plan.cuts)
        return [f"Cut at {cut_list}, for a predicted latency of {1000 * plan.costs.latency:.3g} ms."]

    def _build_pipeline_profile(self, context: BuildContext, is_real_time: bool) -> planner.PipelineProfile:
        """Return the profile of the path that starts at the slowest source."""
        path = [int(np.argmin(context.speeds[: self.sources])), *range(self.sources, len(context.speeds))]
        hop_count = (2 if context.reporting.has_proxy else 1) if is_real_time else 0

        def profile_link(sender: int, receiver: int) -> planner.LinkProfile:
            delay_seconds, bytes_per_second = context.get_link_costs((sender, receiver))
            seconds_per_byte = 1 / bytes_per_second + hop_count / _HOP_BYTES_PER_SECOND
            return planner.LinkProfile(
                delay_seconds + hop_count * _HOP_SECONDS, 1 / seconds_per_byte if seconds_per_byte else math.inf
            )

        return planner.PipelineProfile(
            speeds=[context.speeds[agent] for agent in path],
            memory_bytes=self.memory or [math.inf] * len(path),
            forward_links=[profile_link(upstream, downstream) for upstream, downstream in pairwise(path)],
            backward_links=[profile_link(downstream, upstream) for upstream, downstream in pairwise(path)],
            source_count=self.sources,
            is_training=self.mode == "train",
            compute_watts=self.compute_power,
            radio_watts=self.radio_power,
        )

    def _resolve_cuts(self, blocks: list[planner.BlockProfile]) -> list[int]:
        """Convert the entries of `cuts`, which are block counts or block names, to block counts."""
        names = {index: block.name for index, block in enumerate(blocks[:-1], 1)}
        indices: dict[int | str, int] = {key: index for index, name in names.items() for key in (index, name)}
        for cut in self.cuts or ():
            if cut not in indices:
                choices = ", ".join(f"{index} (after {name})" for index, name in names.items() if index <= 100)
                raise BadSetting("cuts", f"the model has no cut {reprlib.repr(cut)}. Choose from: {choices or 'none'}.")
        if (cuts := [indices[cut] for cut in self.cuts or ()]) != sorted(set(cuts)):
            raise BadSetting(
                "cuts", f"got the positions {cuts}; expected them in increasing order, without duplicates."
            )
        return cuts

    def _plan_cuts(self, blocks: list[planner.BlockProfile], pipeline: planner.PipelineProfile) -> list[int]:
        stage_count = len(pipeline.speeds)
        if not 0 < (candidate_count := math.comb(len(blocks) - 1, stage_count - 1)) <= planner.MAX_CANDIDATES:
            raise BadSetting(
                "cuts",
                f"{len(blocks)} blocks can be cut into {stage_count} stages in {candidate_count:,} ways; "
                f"the planner supports 1 to {planner.MAX_CANDIDATES:,}. Use fewer agents.",
            )
        if (cuts := planner.find_best_cuts(blocks, pipeline, self.objective)) is None:
            raise BadSetting(
                "memory",
                f"no cuts make every stage fit in {reprlib.repr(self.memory)} bytes. Raise it, or add an agent.",
            )
        return cuts
