"""The base class of the nodes in a split model's pipeline: messaging, the job queue, and checkpoints.

Each source (an agent that holds data and runs the first stage) has `window` streams, with the ids source * window to
(source + 1) * window - 1. A stream carries one micro-batch at a time, to the last stage and back. It has a separate
ReliableChannel on each link, because a channel retransmits only its latest packet.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import safetensors.numpy
from torch import nn

from squall_agent.learners.supervised.settings import TorchSettings
from squall_agent.split.model_partition import ModelPartition
from squall_agent.split.planner import SplitPlan
from squall_core.arrays import Array, Floats, NamedArrays, add_prefix, encode_arrays, select_prefix
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects, Message, RunJob, SetTimer
from squall_core.node.names import format_agent_name, parse_agent_index
from squall_core.node.reliable_channel import ChannelTimer, ReliableChannel
from squall_core.node.reporting import ReportingNode
from squall_core.randomness import stream
from squall_envs.dataset.interface import DatasetTask
from squall_protos import wire_pb2 as wire

if TYPE_CHECKING:
    from squall_agent.split.settings import SplitSettings

# In training, a stage's profiled time covers a forward and a backward pass.
FORWARD_TIME_FRACTION, BACKWARD_TIME_FRACTION = 1 / 3, 2 / 3


class ComputeJob(NamedTuple):
    function: Callable[[], Any]
    time_fraction: float
    """The job's simulated duration, as a fraction of the stage's profiled time."""
    callback: Callable[[float, Any], list[Effect]]
    """Called with the current time and the result of `function`."""


@dataclass(slots=True)
class _JobDone:
    """A timer token that fires when a job's result is due at this node's speed."""

    result: Any


class SplitNode(ReportingNode):
    """Holds one stage of the model, and runs its forward and backward passes one at a time, in arrival order."""

    reports_when_idle = True

    def __init__(self, settings: "SplitSettings", context: BuildContext, index: int, model: nn.Module) -> None:
        """`index` is the agent's index, and `model` is the full model, of which the node keeps its stage."""
        super().__init__(format_agent_name(index), context.reporting)
        self._settings, self._context, self._index = settings, context, index
        self._task, self._learner_settings = cast(DatasetTask, context.task), cast(TorchSettings, context.learner)
        self._is_training, self._stage_index = settings.mode == "train", max(0, index - settings.sources + 1)
        self._split_plan = SplitPlan.from_json(context.negotiated)
        boundaries = [0, *self._split_plan.cuts, len(self._split_plan.blocks)]
        span = slice(boundaries[self._stage_index], boundaries[self._stage_index + 1])
        self._profiled_seconds = sum(block.seconds for block in self._split_plan.blocks[span])
        self._partition = self._build_partition(model, span)
        self._channels: dict[tuple[int, int], ReliableChannel] = {}
        """By (peer, stream id)."""
        self._jobs: deque[ComputeJob] = deque()
        self._counters = {"rounds": 0, "rejected_updates": 0, "refused_batches": 0}
        self._job_started_at = 0.0

    def _handle_message(self, now: float, message: Message) -> Effects:
        packet, stream_count = message.body, self._settings.sources * self._settings.window
        if type(packet) is not wire.ReliablePacket or packet.stream_id >= stream_count:
            return ()
        peer = parse_agent_index(message.sender)
        is_new, effects = self._get_channel(peer, packet.stream_id).receive(now, packet)
        if is_new and packet.HasField("micro_batch"):
            try:
                arrays = safetensors.numpy.load(bytes(message.payload))
            except (safetensors.SafetensorError, KeyError, ValueError):
                arrays = {}
            if "x" in arrays:
                effects += self._on_micro_batch(now, peer, packet.stream_id, packet.micro_batch, arrays)
            else:
                self._counters["refused_batches"] += 1
        return self._start_next_job(now, effects)

    def _handle_timer(self, now: float, token: ChannelTimer | _JobDone) -> Effects:
        if isinstance(token, ChannelTimer):
            return token.channel.on_timer(now, token)
        self._is_job_running = False
        return self._start_next_job(now, self._jobs.popleft().callback(now, token.result))

    def _handle_job_result(self, now: float, result: Any) -> Effects:
        """Emulate a speed below 1 by delaying the result. The node stays busy until then."""
        self._is_job_running = True
        duration_seconds = (now - self._job_started_at) / min(self._context.speeds[self._index], 1)
        return [SetTimer(self._job_started_at + duration_seconds, _JobDone(result))]

    def build_report(self, is_final: bool) -> wire.StatusReport:
        model = add_prefix("model", self._partition.to_arrays()) if is_final else {}
        return wire.StatusReport(metrics=self._counters, arrays=encode_arrays(model), links=self._traffic.encode())

    def state(self) -> NamedArrays:
        """Omit the weights in inference, where they are constant and saving them would delay the pipeline."""
        counts = {"counts": np.array(list(self._counters.values())), **self._traffic.state()}
        return counts | self._get_training_state() if self._is_training else counts

    def restore(self, state: NamedArrays) -> None:
        self._counters = dict(zip(self._counters, state["counts"].tolist(), strict=True))
        self._traffic.restore(state)
        if self._is_training:
            self._restore_training_state(state)

    @abstractmethod
    def _on_micro_batch(
        self, now: float, peer: int, stream_id: int, header: wire.MicroBatch, arrays: NamedArrays
    ) -> list[Effect]:
        """Handle a new message from `peer`. `arrays` has "x", and in a training forward pass also the targets "y"."""

    def _get_training_state(self) -> NamedArrays:
        return add_prefix("part", self._partition.state())

    def _restore_training_state(self, state: NamedArrays) -> None:
        self._partition.restore(select_prefix("part", state))

    def _build_partition(self, model: nn.Module, span: slice) -> ModelPartition:
        return ModelPartition(
            model, span, self._learner_settings.learning_rate, stream(self._context.seed, "layers", self._index)
        )

    def _get_channel(self, peer: int, stream_id: int) -> ReliableChannel:
        if (peer, stream_id) not in self._channels:
            rate = self._context.get_link_costs((self._index, peer))[1] / self._settings.window
            self._channels[peer, stream_id] = ReliableChannel(self.name, format_agent_name(peer), stream_id, rate)
        return self._channels[peer, stream_id]

    def _send(
        self, now: float, peer: int, stream_id: int, header: wire.MicroBatch, arrays: NamedArrays
    ) -> list[Effect]:
        payload = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        return self._get_channel(peer, stream_id).send(now, payload, micro_batch=header)

    def _send_downstream(
        self, stream_id: int, header: wire.MicroBatch, arrays: NamedArrays, now: float, outputs: Array
    ) -> list[Effect]:
        """Send `arrays` to the next stage, with `outputs` in place of "x"."""
        return self._send(now, self._settings.sources + self._stage_index, stream_id, header, arrays | {"x": outputs})

    def _apply_gradient(self, gradient: Floats) -> None:
        self._counters["rounds"] += 1
        self._counters["rejected_updates"] += not self._partition.apply_gradient(gradient)

    def _start_next_job(self, now: float, effects: list[Effect]) -> list[Effect]:
        """Append the next queued job to `effects`, unless one is running or the node is stopping."""
        if self._jobs and not (self._is_job_running or self._pending_stop):
            self._is_job_running, self._job_started_at, job = True, now, self._jobs[0]
            speedup = max(self._context.speeds[self._index], 1)  # `_handle_job_result` applies a speed below 1.
            effects.append(RunJob(job.function, job.time_fraction * self._profiled_seconds / speedup))
        return effects
