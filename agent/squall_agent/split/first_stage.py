"""A source node of a split model: it holds the data and the first stage, and drives the pipeline.

`_run_schedule` is the training and evaluation loop, written as a generator. The other methods send the micro-batches
that it yields through the source's streams (see node.py), `window` at a time, and resume it with the responses.
"""

import math
from collections import deque
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from squall_agent.learners.supervised import torch_module
from squall_agent.split.node import BACKWARD_TIME_FRACTION, FORWARD_TIME_FRACTION, ComputeJob, SplitNode
from squall_core.arrays import Array, Floats, NamedArrays, add_prefix, encode_arrays
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_protos import wire_pb2 as wire
from squall_protos.wire_pb2 import MicroBatch

if TYPE_CHECKING:
    from squall_agent.split.settings import SplitSettings

# The metric `latency` is the median over this many micro-batches.
_LATENCY_WINDOW = 101

Request = tuple[MicroBatch, NamedArrays]
Schedule = Generator[list[Request], list[Array], None]
"""Yields lists of requests, and receives their results in the same order: the first stage's parameter gradient for
TRAIN, the model's outputs for INFERENCE, and the averaged first stage for AVERAGE.
"""


class FirstStage(SplitNode):
    def __init__(self, settings: "SplitSettings", context: BuildContext, index: int, model: nn.Module) -> None:
        super().__init__(settings, context, index, model)
        self._generator = stream(context.seed, "batches", index)
        self._last_average = self._partition.all_tensors.read()
        """This stage's parameters and buffers after the last averaging with the other sources."""
        self._queued: deque[tuple[int, Request]] = deque()
        """The requests that wait for a free stream, each with its index in the list that the schedule yielded."""
        self._in_flight: dict[int, tuple[int, MicroBatch, float]] = {}
        """By stream id: the request's index, its header and its start time."""
        self._activations: dict[int, tuple[Tensor, Tensor]] = {}
        """By stream id: the inputs and outputs of the forward pass, for the backward pass."""
        self._results: dict[int, Array] = {}
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._test_metrics: NamedArrays = {}
        self._inference_outputs: NamedArrays = {}
        self._now, self._batch_id = 0.0, 0

    def _handle_start(self, now: float) -> Effects:
        # Batch ids start at the time in microseconds, so that no response from before a restart matches a new request.
        self._now, self._batch_id, self._schedule = now, int(1e6 * now), self._run_schedule()
        self._queued.extend(enumerate(next(self._schedule)))
        return self._start_next_job(now, self._dispatch_requests(now))

    def build_report(self, is_final: bool) -> wire.StatusReport:
        report = super().build_report(is_final)
        report.step_count = self._counters["rounds"]
        if self._latencies:
            report.metrics["latency"] = float(np.median(self._latencies))
        model = {"schema": self._task.schema.to_array(), **self._inference_outputs} if is_final else {}
        report.MergeFrom(wire.StatusReport(arrays=encode_arrays(self._test_metrics | add_prefix("model", model))))
        return report

    def _get_training_state(self) -> NamedArrays:
        return super()._get_training_state() | {
            "generator": serialize_generator(self._generator),
            "synced": self._last_average,
        }

    def _restore_training_state(self, state: NamedArrays) -> None:
        super()._restore_training_state(state)
        restore_generator(self._generator, state["generator"])
        self._last_average = state["synced"]

    def _run_schedule(self) -> Schedule:
        settings = self._settings
        while self._is_training and not self._has_reached_limit():
            gradients = yield self._sample_micro_batches()
            self._apply_gradient(sum(gradients[1:], gradients[0]))
            step_count = self._counters["rounds"]
            if settings.sources > 1 and (step_count % settings.average_every == 0 or self._has_reached_limit()):
                yield from self._synchronize_sources()
            if step_count % settings.test_every == 0 and not self._has_reached_limit():
                yield from self._evaluate_test_set()
        yield from self._evaluate_test_set()

    def _has_reached_limit(self) -> bool:
        round_count = self._counters["rounds"]
        step_count = round_count * self._settings.sources  # `stop.steps` counts the steps of all sources.
        return (
            self._context.stop_criteria.compute_progress(steps=step_count, rounds=round_count, seconds=self._now) >= 1
        )

    def _synchronize_sources(self) -> Schedule:
        """Send this stage's change since the last averaging to the second stage, and load the average it returns."""
        change = self._partition.all_tensors.read() - self._last_average
        (self._last_average,) = yield [(self._create_header(MicroBatch.AVERAGE), {"x": change})]
        self._partition.all_tensors.write(self._last_average)

    def _evaluate_test_set(self) -> Schedule:
        """Run inference on the test set, and record the loss if there are labels. `mode: score` saves the outputs."""
        schema, (_, _, features, targets) = self._task.schema, self._task.shard(self._index)
        batch_size = self._settings.compute_micro_batch_size(self._learner_settings, self._task)
        batches = np.array_split(features, max(1, math.ceil(len(features) / batch_size)))
        outputs = np.concatenate((yield [(self._create_header(MicroBatch.INFERENCE), {"x": x}) for x in batches]))
        if not self._is_training:
            self._inference_outputs = {f"outputs.{self._index}": outputs}
            if not (schema.classes or schema.target_statistics):
                return
            # A pretrained model may have more classes than the data. Integer labels are then its output indices.
            if schema.classes and schema.class_values.dtype.kind == "i" and outputs.shape[-1] > schema.output_count:
                targets = schema.class_values[targets]
        losses = schema.compute_losses(torch_module.decode_outputs(outputs, schema), targets)
        self._test_metrics = {"tested": np.array([len(losses), losses.sum()], float)}

    def _sample_micro_batches(self) -> list[Request]:
        """Sample a training batch, and split it into at most `window` micro-batches."""
        features, targets = self._task.shard(self._index)[:2]
        batch_size = math.ceil(
            self._learner_settings.compute_batch_fraction(self._task.schema.sample_counts) * len(features)
        )
        batch_indices = self._generator.choice(len(features), batch_size, replace=False)
        count = max(1, min(self._settings.window, batch_size // 2))  # Batch norm needs 2 samples in each.
        self._batch_id += 1
        create_header = partial(MicroBatch, phase=MicroBatch.TRAIN, batch_id=self._batch_id, micro_batch_count=count)
        return [
            (create_header(sample_fraction=len(indices) / batch_size), {"x": features[indices], "y": targets[indices]})
            for indices in np.array_split(batch_indices, count)
        ]

    def _create_header(self, phase: "MicroBatch.Phase") -> MicroBatch:
        self._batch_id += 1
        return MicroBatch(phase=phase, batch_id=self._batch_id)

    def _dispatch_requests(self, now: float) -> list[Effect]:
        """Start a queued request on each free stream."""
        effects, window = [], self._settings.window
        for stream_id in range(self._index * window, (self._index + 1) * window):
            if self._queued and stream_id not in self._in_flight:
                index, (header, arrays) = self._queued.popleft()
                self._in_flight[stream_id] = index, header, now
                send = partial(self._send_downstream, stream_id, header, arrays)
                if header.phase == MicroBatch.AVERAGE:
                    effects += send(now, arrays["x"])
                else:
                    forward = partial(self._forward, stream_id, header, arrays["x"])
                    self._jobs.append(ComputeJob(forward, FORWARD_TIME_FRACTION if self._is_training else 1, send))
        return effects

    def _forward(self, stream_id: int, header: MicroBatch, features: Array) -> Array:
        self._activations[stream_id] = self._partition.forward(features, header.phase == MicroBatch.TRAIN)
        return self._activations[stream_id][1].numpy(force=True)

    def _on_micro_batch(
        self, now: float, peer: int, stream_id: int, header: MicroBatch, arrays: NamedArrays
    ) -> list[Effect]:
        if stream_id not in self._in_flight or self._in_flight[stream_id][1] != header:
            return []
        if header.phase != MicroBatch.TRAIN:
            return self._complete_request(stream_id, now, arrays["x"])
        if (activations := self._activations.pop(stream_id, None)) is not None:
            backward = partial(self._backward, activations, arrays["x"])
            self._jobs.append(ComputeJob(backward, BACKWARD_TIME_FRACTION, partial(self._complete_request, stream_id)))
        return []

    def _backward(self, activations: tuple[Tensor, Tensor], output_gradient: Array) -> Floats:
        return self._partition.backward(*activations, output_gradient)[1]

    def _complete_request(self, stream_id: int, now: float, result: Array) -> list[Effect]:
        """Store `result` and free the stream. Once all requests are complete, resume the schedule."""
        index, header, started_at = self._in_flight.pop(stream_id)
        self._results[index], self._now = result, now
        if header.phase == (MicroBatch.TRAIN if self._is_training else MicroBatch.INFERENCE):
            self._latencies.append(now - started_at)
        if not (self._in_flight or self._queued):
            results, self._results = [result for _, result in sorted(self._results.items())], {}
            try:
                self._queued.extend(enumerate(self._schedule.send(results)))
            except StopIteration:
                self._request_stop(wire.FINISHED)
        return self._dispatch_requests(now)
