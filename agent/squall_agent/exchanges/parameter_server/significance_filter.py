"""The worker for Gaia's significance filter (Hsieh et al., 2017): sparse updates with error feedback.

An entry of the change is uploaded only if it is large relative to its parameter. The other entries accumulate locally.
"""

import numpy as np

from squall_agent.exchanges.parameter_server.worker import Worker
from squall_core.algorithms.significance_filter import pack_sparse, unpack_sparse
from squall_core.arrays import Floats, NamedArrays
from squall_core.interfaces.exchange import Seat
from squall_core.node.base import Effect
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_protos.wire_pb2 import ClientUpdate, TrainRequest


class FilteredWorker(Worker):
    """Invariant: the sum of all local changes = the uploads that the server accepted + the one in flight + `unsent`."""

    def __init__(self, seat: Seat, settings: ParameterServerSettings) -> None:
        super().__init__(seat, settings)
        assert settings.significance is not None
        self._filter, self._upload_count = settings.significance, 0
        self.unsent: Floats = np.zeros(seat.layout.parameter_count, np.float32)
        self._in_flight: tuple[int, Floats] | None = None
        """The last upload, until the next request: its `total_step_count`, which identifies it, and its change."""

    def state(self) -> NamedArrays:
        """Omit the upload in flight. The server may still accept it, so a restarted worker must not send it again."""
        return {"unsent": self.unsent, "uploads": np.array(self._upload_count)}

    def restore(self, state: NamedArrays) -> None:
        self.unsent, self._upload_count = state["unsent"].copy(), int(state["uploads"])

    def _unpack_parameters(self, request: TrainRequest, payload: bytes | memoryview) -> Floats | None:
        """Apply the entries of a sparse request to a copy of the previous global model."""
        if not request.is_sparse:
            return super()._unpack_parameters(request, payload)
        if (entries := unpack_sparse(payload, len(self.unsent))) is None:
            return None
        (indices, values), parameters = entries, self._global_values[: len(self.unsent)].astype(np.float32)
        parameters[indices] = values
        return parameters

    def _on_train_request(self, now: float, request: TrainRequest, values: Floats) -> list[Effect]:
        if request.is_sparse and not self._request_count:  # After a restart, there is no model to apply it to.
            return self._channel.send(
                now,
                client_update=ClientUpdate(
                    request_id=request.request_id, total_step_count=self._seat.get_step_count(), needs_full_model=True
                ),
            )
        if self._in_flight is not None and self._in_flight[0] != request.accepted_step_count:
            self.unsent = self.unsent + self._in_flight[1]  # The server did not accept the upload.
        self._in_flight = None
        return super()._on_train_request(now, request, values)

    def _send_update(self, now: float, header: ClientUpdate, change: Floats) -> list[Effect]:
        total, self._upload_count = self.unsent + change, self._upload_count + 1
        mask = self._filter.select_significant(total, self._global_values[: len(total)] + total, self._upload_count)
        self.unsent, self._in_flight = total * ~mask, (header.total_step_count, total * mask)
        return self._channel.send(now, pack_sparse(total, mask), client_update=header)
