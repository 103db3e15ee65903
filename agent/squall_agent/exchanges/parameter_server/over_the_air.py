"""The worker for `uplink: over-the-air`, which transmits its change as an analog signal over a fading channel.

The proxy node simulates the channel. An upload takes one slot (a transmission attempt with its own fading), in
three phases:

1. The worker requests a pilot, its channel estimate, from the proxy.
2. It precodes the change for that channel, and reports the signal's power to the server.
3. The server grants a scale for each parameter segment, and the worker transmits the scaled signal to the proxy.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from squall_agent.exchanges.parameter_server.worker import Worker
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.exchange import Seat
from squall_core.node.base import Effect, Message, SetTimer
from squall_core.node.names import PROXY
from squall_core.parameter_server.rounds import BaseRoundsSettings
from squall_core.wireless import over_the_air
from squall_core.wireless.power_control import Fading, precode_and_validate
from squall_protos.wire_pb2 import ClientUpdate, Pilot, PilotRequest, TrainRequest, TransmitGrant, TransmittedSignal


@dataclass
class _PendingUpload:
    """A change that awaits its pilot or its grant. `header.request_id` is its slot.

    It is also the token of the timer that repeats its pilot request.
    """

    header: ClientUpdate
    change: Floats
    signal: Array | None = None
    """The precoded change at a scale of 1, or None until the pilot arrives."""


class OverTheAirWorker(Worker):
    """Implements the three phases in `_request_pilot`, `_on_pilot` and `_on_grant`."""

    _settings: BaseRoundsSettings
    _pending: _PendingUpload | None = None

    def __init__(self, seat: Seat, settings: BaseRoundsSettings) -> None:
        super().__init__(seat, settings)
        self._power_control = settings.air.power_control.build()

    def metrics(self) -> dict[str, float]:
        return self._power_control.metrics() | super().metrics()

    def state(self) -> NamedArrays:
        return self._power_control.state()

    def restore(self, state: NamedArrays) -> None:
        self._power_control.restore(state)

    def on_message(self, now: float, message: Message) -> list[Effect]:
        if message.sender == PROXY and type(message.body) is Pilot:
            return self._on_pilot(now, message.body, message.payload)
        return super().on_message(now, message)

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        if type(token) is not _PendingUpload:
            return super().on_timer(now, token)
        awaits_pilot = token is self._pending and token.signal is None
        return self._request_pilot(now, token) if awaits_pilot else []

    def _on_train_request(self, now: float, request: TrainRequest, values: Floats) -> list[Effect]:
        self._pending = None
        return super()._on_train_request(now, request, values)

    def _send_update(self, now: float, header: ClientUpdate, change: Floats) -> list[Effect]:
        self._pending = _PendingUpload(header, change)
        return self._request_pilot(now, self._pending)

    def _request_pilot(self, now: float, upload: _PendingUpload) -> list[Effect]:
        """Request a pilot. The proxy may be down, so retry after 1 s plus 1 microsecond per symbol."""
        request = PilotRequest(slot=upload.header.request_id, symbol_count=len(upload.change))
        return [
            Message(self._name, PROXY, request),
            SetTimer(now + 1 + len(upload.change) / 1e6, upload),
        ]

    def _on_pilot(self, now: float, pilot: Pilot, payload: bytes | memoryview) -> list[Effect]:
        """Precode the change for the channel estimate in `payload`, and report each segment's power to the server."""
        upload = self._pending
        if upload is None or upload.signal is not None or pilot.slot != upload.header.request_id:
            return []
        if len(payload) != 8 * len(upload.change) or not 0 < pilot.mean_gain < math.inf:
            return []
        estimate = np.frombuffer(payload, np.complex64)
        threshold = self._settings.air.compute_threshold(pilot.mean_gain)
        upload.signal = precode_and_validate(
            self._power_control, upload.change, Fading(estimate, pilot.mean_gain, threshold)
        )
        upload.header.segment_powers[:] = over_the_air.compute_segment_powers(
            upload.signal, self._seat.layout.parameter_segment_sizes
        )
        upload.header.all_symbols_truncated = (
            over_the_air.compute_truncated_fraction(upload.change, upload.signal, estimate, threshold) == 1
        )
        return self._channel.send(now, client_update=upload.header)

    def _on_grant(self, grant: TransmitGrant) -> list[Effect]:
        """Transmit the signal at `grant.scales`. The proxy also gets the change, only to measure the decoding error."""
        upload, segment_sizes = self._pending, self._seat.layout.parameter_segment_sizes
        if (
            upload is None
            or upload.signal is None
            or grant.slot != upload.header.request_id
            or len(grant.scales) != len(segment_sizes)
        ):
            return []
        self._pending = None
        signal = (upload.signal * np.repeat(grant.scales, segment_sizes)).astype(np.complex64)
        payload = signal.tobytes() + upload.change.tobytes()
        return [Message(self._name, PROXY, TransmittedSignal(grant=grant, segment_sizes=segment_sizes), payload)]
