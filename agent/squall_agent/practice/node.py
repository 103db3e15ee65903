"""The node that runs Practice, the auxiliary task that trains the A3C workers' first two convolutions.

It answers the server's pretraining request with the weights of those layers, and each later request with their
negative gradient. Training is split into short jobs, between which the node can respond and stop.
"""

import math
from collections import deque
from functools import partial
from typing import Any, cast

import numpy as np

from squall_core.arrays import Floats, NamedArrays, Precision, add_prefix, pack_vector, select_prefix, unpack_vector
from squall_core.config.practice import PRETRAINING_REQUEST_ID, PracticeSettings
from squall_core.interfaces.auxiliary_learner import HasAuxiliaryLearner
from squall_core.interfaces.node_spec import BuildContext
from squall_core.node.base import Effect, Effects, Message, RunJob
from squall_core.node.names import SERVER
from squall_core.node.reliable_channel import ReliableChannel
from squall_core.node.reporting import ReportingNode
from squall_protos import wire_pb2 as wire

_STEPS_PER_JOB = 512
_MAX_QUEUED_BATCHES = 8


class PracticeNode(ReportingNode):
    def __init__(
        self, name: str, settings: PracticeSettings, precision: Precision | None, context: BuildContext
    ) -> None:
        """`precision` is the encoding of the policy parameters that the server sends."""
        super().__init__(name, context.reporting)
        self._settings, self._precision = settings, precision
        self._learner = cast(HasAuxiliaryLearner, context.learner).build_auxiliary_learner(context.task, context.seed)
        self._seconds_per_batch = context.period * settings.batch / context.traits.steps_per_update
        """The virtual time that the simulator charges for one batch."""
        self._channel = ReliableChannel(self.name, SERVER)
        # The workers' transitions under shared sampling. A full queue drops its oldest batch.
        self._queued_batches: deque[bytes | memoryview] = deque(maxlen=_MAX_QUEUED_BATCHES)
        self._policy_parameters: Floats | None = None
        self._pending_request_id: int | None = None
        self._remaining_batch_count = self._response_count = 0

    def _handle_start(self, now: float) -> Effects:
        return self._channel.send(now, resend_request=True) if self.is_restarted else ()

    def _handle_message(self, now: float, message: Message) -> Effects:
        body, effects = message.body, list[Effect]()
        if type(body) is wire.TransitionBatch:
            self._queued_batches.append(message.payload)
        elif type(body) is wire.ReliablePacket and message.sender == SERVER:
            is_new, effects = self._channel.receive(now, body)
            if body.train_request.is_final:
                self._request_stop(wire.FINISHED)
                return [self._channel.acknowledge(now)]
            if is_new and body.HasField("train_request"):
                self._on_train_request(body.train_request.request_id, message.payload)
        return effects if self._is_job_running else effects + self._run_next_step(now)

    def _handle_timer(self, now: float, token: Any) -> Effects:
        return self._channel.on_timer(now, token)

    def _handle_job_result(self, now: float, result: None) -> Effects:
        if self._pending_stop:
            return ()
        # The server holds the workers back during pretraining only while it receives messages from this node.
        heartbeat = [self._channel.acknowledge(now)] if self._pending_request_id == PRETRAINING_REQUEST_ID else []
        return [*heartbeat, *self._run_next_step(now)]

    def build_report(self, is_final: bool) -> wire.StatusReport:
        loss = self._learner.loss
        return wire.StatusReport(
            step_count=self._learner.step_count,
            metrics={"answers": self._response_count} | ({} if loss is None else {"loss": loss}),
            links=self._traffic.encode(),
        )

    def state(self) -> NamedArrays:
        return {
            "answers": np.array(self._response_count),
            **add_prefix("learner", self._learner.state()),
            **self._traffic.state(),
        }

    def restore(self, state: NamedArrays) -> None:
        self._response_count = int(state["answers"])
        self._learner.restore(select_prefix("learner", state))
        self._traffic.restore(state)

    def _on_train_request(self, request_id: int, payload: bytes | memoryview) -> None:
        """Schedule the batches for a request. If a gradient request is pending, only replace its weights and ID."""
        settings = self._settings
        self._policy_parameters = unpack_vector(payload, self._precision, self._learner.policy_parameter_count)
        if request_id == PRETRAINING_REQUEST_ID:
            self._remaining_batch_count = math.ceil(
                max(0, settings.initial - self._learner.step_count) / settings.batch
            )
        elif self._pending_request_id in (None, PRETRAINING_REQUEST_ID):
            self._remaining_batch_count = (
                math.ceil(settings.steps / settings.batch) if settings.sampling == "global" else 0
            )
        self._pending_request_id = request_id

    def _run_next_step(self, now: float) -> list[Effect]:
        """Start a job for the remaining batches. Once there are none, respond, and train on a queued batch."""
        learner, seconds_per_batch = self._learner, self._seconds_per_batch
        if self._remaining_batch_count:
            batch_count = min(self._remaining_batch_count, math.ceil(_STEPS_PER_JOB / self._settings.batch))
            self._remaining_batch_count -= batch_count
            self._is_job_running = True
            job = partial(learner.train_on_rollouts, batch_count, self._policy_parameters)
            return [RunJob(job, batch_count * seconds_per_batch)]
        effects: list[Effect] = []
        response = (
            learner.get_encoder_weights()
            if self._pending_request_id == PRETRAINING_REQUEST_ID
            else learner.get_negative_gradient()
        )
        if self._pending_request_id is not None and response is not None:
            update = wire.ClientUpdate(
                request_id=self._pending_request_id, total_step_count=learner.step_count, sample_weight=1
            )
            effects += self._channel.send(now, pack_vector(response, "float32"), client_update=update)
            self._pending_request_id, self._response_count = None, self._response_count + 1
        if self._queued_batches:
            self._is_job_running = True
            effects.append(
                RunJob(partial(learner.train_on_transitions, self._queued_batches.popleft()), seconds_per_batch)
            )
        return effects
