"""The parameter server's client: it receives the global model, runs local updates, and uploads their summed change."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from squall_core.arrays import Floats, pack_vector, unpack_vector
from squall_core.interfaces.capabilities import SupportsGradients
from squall_core.interfaces.exchange import Exchange, Seat
from squall_core.interfaces.learner import Shared, Update
from squall_core.node.base import Effect, Finish, Message, RunJob, SetTimer
from squall_core.node.names import SERVER, format_agent_name
from squall_core.node.reliable_channel import ChannelTimer, ReliableChannel
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_protos.wire_pb2 import FINISHED, ClientUpdate, ReliablePacket, Step, TrainRequest, TransmitGrant


class Worker(Exchange):
    """Answers each TrainRequest with a ClientUpdate, under both `exchange: rounds` and `exchange: asynchronous`.

    A request that arrives during training means that the previous round's deadline has passed. The worker then
    discards that round's change as soon as the running local step ends.
    """

    def __init__(self, seat: Seat, settings: ParameterServerSettings) -> None:
        self._seat, self._settings, self._name = seat, settings, format_agent_name(seat.agent)
        self._channel = ReliableChannel(self._name, SERVER)
        self._global_values = seat.initial
        self._round = self._request_id = self._local_step_count = 0
        self._request_count = self._started_request_count = 0
        """The requests received without retries, and that count when training last started from the global model."""
        self._change: Floats | None = None
        """The sum of the local changes for the current request."""
        self._sample_weight = self._step_ends_at = 0.0
        self._requested_local_steps = settings.local_steps if isinstance(settings.local_steps, int) else 1
        self._is_training = False
        self._operation = _compute_gradient_update if settings.updates == "gradients" else None

    def on_start(self, now: float) -> list[Effect]:
        return self._channel.send(now, resend_request=True) if self._seat.is_restarted else []

    def on_message(self, now: float, message: Message) -> list[Effect]:
        if message.sender != SERVER or type(message.body) is not ReliablePacket:
            return []
        layout, request, values = self._seat.layout, message.body.train_request, None
        # A malformed request is dropped before the channel sees it, so that it is not acknowledged.
        if message.body.HasField("train_request"):
            parameters = self._unpack_parameters(request, message.payload)
            if parameters is None or len(request.buffers) != 8 * layout.buffer_size:  # Buffers are float64.
                return []
            values = layout.join(parameters, np.frombuffer(request.buffers))
        is_new, effects = self._channel.receive(now, message.body)
        if not is_new:
            return effects
        return effects + (
            self._on_grant(message.body.grant) if values is None else self._on_train_request(now, request, values)
        )

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        return self._channel.on_timer(now, token) if type(token) is ChannelTimer else self._run_next_step(now)

    def on_update(self, now: float, update: Update) -> list[Effect]:
        self._local_step_count += 1
        if update.change is not None:
            self._change = update.change if self._change is None else self._change + update.change
            self._sample_weight += update.weight
        return [SetTimer(self._step_ends_at)] if now < self._step_ends_at else self._run_next_step(now)

    def values(self) -> Floats:
        return self._global_values

    def metrics(self) -> dict[str, float]:
        return {"retries": self._channel.retry_count}

    def _unpack_parameters(self, request: TrainRequest, payload: bytes | memoryview) -> Floats | None:
        """Return the global model's parameters without its buffers, or None if `payload` is malformed."""
        return unpack_vector(payload, self._settings.precision, self._seat.layout.parameter_count)

    def _on_train_request(self, now: float, request: TrainRequest, values: Floats) -> list[Effect]:
        self._request_id = request.request_id
        self._channel.cancel_pending()
        if request.is_retry and request.round == self._round:
            return [] if self._is_training else self._send_response(now)
        self._round, self._request_count, self._global_values = request.round, self._request_count + 1, values
        if request.is_final:
            self.pending_finish = Finish(FINISHED)
            return [self._channel.acknowledge(now)]
        return [] if self._is_training else self._run_next_step(now)

    def _on_grant(self, grant: TransmitGrant) -> list[Effect]:
        """Handle the permission to transmit, which only an over-the-air uplink uses."""
        return []

    def _run_next_step(self, now: float) -> list[Effect]:
        """Start the next local step for the latest request, or respond to the request if all its steps are done."""
        if self._started_request_count != self._request_count:
            self._started_request_count = self._request_count
            self._local_step_count, self._change, self._sample_weight = 0, None, 0.0
        self._is_training = self._local_step_count < self._requested_local_steps
        if not self._is_training:
            return self._send_response(now)
        self._step_ends_at = now + self._seat.next_gap()
        values = self._global_values if self._change is None else self._global_values + self._change
        return [self._build_job(values, now)]

    def _build_job(self, values: Floats, now: float) -> RunJob:
        shared = Shared(values, now, is_from_server=True, is_synchronous=self._settings.is_synchronous)
        return self._seat.learn(shared, self._operation)

    def _send_response(self, now: float) -> list[Effect]:
        """Send the accumulated change, or an empty update if there is no change or its weight is 0."""
        header = ClientUpdate(request_id=self._request_id, total_step_count=self._seat.get_step_count())
        if self._change is None or not self._sample_weight > 0:
            return self._channel.send(now, client_update=header)
        parameter_change, buffer_change = self._seat.layout.split(self._change)
        header.sample_weight, header.buffer_delta = self._sample_weight, buffer_change.tobytes()
        return self._send_update(now, header, parameter_change)

    def _send_update(self, now: float, header: ClientUpdate, change: Floats) -> list[Effect]:
        """Upload the `change` of the parameters, [layout.parameter_count]. Subclasses use other encodings."""
        return self._channel.send(now, pack_vector(change, self._settings.precision), client_update=header)


def _compute_gradient_update(learner: SupportsGradients, shared: Shared, steps: Sequence[Step]) -> Update:
    return learner.compute_gradient_update(shared, steps)
