"""A node that runs a later stage of a split model, for all sources (the agents that hold data and a first stage).

The last stage computes the loss. If there are several sources, the second stage also averages their first stages.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from squall_agent.learners.supervised import torch_module
from squall_agent.split.node import BACKWARD_TIME_FRACTION, FORWARD_TIME_FRACTION, ComputeJob, SplitNode
from squall_core.arrays import Array, Floats, NamedArrays, is_finite
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects
from squall_protos.wire_pb2 import MicroBatch

if TYPE_CHECKING:
    from squall_agent.split.settings import SplitSettings


class Stage(SplitNode):
    """Accumulates gradients per source, and takes an optimizer step after the last micro-batch of a source's batch."""

    def __init__(self, settings: "SplitSettings", context: BuildContext, index: int, model: nn.Module) -> None:
        super().__init__(settings, context, index, model)
        self._is_last = index == len(context.speeds) - 1
        self._loss_function = torch_module.build_loss(self._learner_settings, self._task.schema)
        self._first_stage_average: Floats = np.zeros(0, np.float32)
        if self._stage_index == 1 and settings.sources > 1:
            self._first_stage_average = self._build_partition(model, slice(self._split_plan.cuts[0])).all_tensors.read()
        self._activations: dict[int, tuple[int, Tensor, Tensor]] = {}
        """By stream id: the batch id, inputs and outputs of the forward pass that awaits its backward pass."""
        self._gradients: dict[int, tuple[int, int, Floats]] = {}
        """By source: its batch id, the number of finished micro-batches, and the sum of their gradients."""

    def _handle_start(self, now: float) -> Effects:
        """After a restart, ask the upstream nodes to resend the last micro-batch of every stream."""
        effects: list[Effect] = []
        if self.is_restarted:
            for stream_id in range(self._settings.sources * self._settings.window):
                effects += self._get_channel(self._get_upstream(stream_id), stream_id).send(now, resend_request=True)
        return self._start_next_job(now, effects)

    def _get_training_state(self) -> NamedArrays:
        return super()._get_training_state() | {"front": self._first_stage_average}

    def _restore_training_state(self, state: NamedArrays) -> None:
        super()._restore_training_state(state)
        self._first_stage_average = state["front"]

    def _get_upstream(self, stream_id: int) -> int:
        """Return the index of the agent that runs the previous stage for `stream_id`."""
        return stream_id // self._settings.window if self._stage_index == 1 else self._index - 1

    def _on_micro_batch(
        self, now: float, peer: int, stream_id: int, header: MicroBatch, arrays: NamedArrays
    ) -> list[Effect]:
        respond, x = partial(self._send_upstream, stream_id, header), arrays["x"]
        if peer > self._index:  # A response from downstream: x is the model's outputs, or this stage's output gradient.
            if header.phase == MicroBatch.INFERENCE:
                return respond(now, x)
            self._jobs.append(
                ComputeJob(partial(self._backward, stream_id, header, x), BACKWARD_TIME_FRACTION, respond)
            )
            return []
        is_from_upstream = peer == self._get_upstream(stream_id)
        if not (is_from_upstream and is_finite(x)) or (header.phase == MicroBatch.TRAIN and "y" not in arrays):
            self._counters["refused_batches"] += 1
            return respond(now, np.zeros_like(x)) if is_from_upstream else []  # Any response frees the stream.
        if header.phase == MicroBatch.AVERAGE:
            if x.shape == self._first_stage_average.shape:
                self._first_stage_average = self._first_stage_average + x / self._settings.sources
            return respond(now, self._first_stage_average)
        time_fraction = FORWARD_TIME_FRACTION if self._is_training and not self._is_last else 1
        callback = respond if self._is_last else partial(self._send_downstream, stream_id, header, arrays)
        self._jobs.append(ComputeJob(partial(self._forward, stream_id, header, arrays), time_fraction, callback))
        return []

    def _send_upstream(self, stream_id: int, header: MicroBatch, now: float, result: Array | None) -> list[Effect]:
        return (
            [] if result is None else self._send(now, self._get_upstream(stream_id), stream_id, header, {"x": result})
        )

    def _forward(self, stream_id: int, header: MicroBatch, arrays: NamedArrays) -> Array | None:
        """Return this stage's outputs. In training, the last stage runs backward at once and returns that result."""
        is_training = header.phase == MicroBatch.TRAIN
        inputs, outputs = self._partition.forward(arrays["x"], is_training)
        if not is_training:
            return outputs.numpy(force=True)
        if self._is_last:
            outputs = header.sample_fraction * self._loss_function(outputs, torch_module.to_target_tensor(arrays["y"]))
        self._activations[stream_id] = header.batch_id, inputs, outputs
        return self._backward(stream_id, header, None) if self._is_last else outputs.numpy(force=True)

    def _backward(self, stream_id: int, header: MicroBatch, output_gradient: Array | None) -> Array | None:
        """Return the input gradient, or None if the forward pass of this micro-batch ran before a restart."""
        if stream_id not in self._activations or self._activations[stream_id][0] != header.batch_id:
            return None
        input_gradient, gradient = self._partition.backward(*self._activations.pop(stream_id)[1:], output_gradient)
        source = stream_id // self._settings.window
        batch_id, count, gradient_sum = self._gradients.pop(source, (0, 0, gradient))
        count, gradient_sum = (count + 1, gradient_sum + gradient) if batch_id == header.batch_id else (1, gradient)
        if count < header.micro_batch_count:
            self._gradients[source] = header.batch_id, count, gradient_sum
        else:
            self._apply_gradient(gradient_sum)
        return input_gradient
