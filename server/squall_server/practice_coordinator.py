"""The server's side of Practice, an auxiliary node that trains the image encoder to predict frame differences."""

from contextlib import suppress

from squall_core.arrays import is_finite, unpack_vector
from squall_core.config.practice import PRACTICE_ROLE, PRETRAINING_REQUEST_ID, PracticeSettings
from squall_core.node.base import Effect
from squall_core.node.names import SERVER
from squall_core.node.reliable_channel import ReliableChannel
from squall_protos import wire_pb2 as wire
from squall_server.extension import ServerExtension
from squall_server.global_model import GlobalModel
from squall_server.gradient_similarity.cka import UndefinedSimilarityError
from squall_server.gradient_similarity.tracker import GradientSimilarityTracker

# A pretraining node sends an acknowledgment every few batches. After this long without one, the workers start anyway.
_HEARTBEAT_TIMEOUT_SECONDS = 30.0
_COUNTER_SUFFIXES = ("calls", "transfers", "applied", "gated", "rejected")


class PracticeCoordinator(ServerExtension):
    """Delays the workers until the pretrained encoder weights arrive, then requests an encoder gradient periodically.

    With `settings.gate`, a gradient is applied only if it is similar enough to the workers' gradients.
    """

    def __init__(
        self,
        settings: PracticeSettings,
        node_name: str,
        model: GlobalModel,
        encoder_slice: slice,
        tracker: GradientSimilarityTracker,
    ) -> None:
        """Practice runs on the node `node_name`, and trains `encoder_slice` of `model`."""
        super().__init__()
        self._settings, self._model, self._encoder_slice, self._tracker = settings, model, encoder_slice, tracker
        self._channel = self.channels[node_name] = ReliableChannel(SERVER, node_name)
        self.counters = {f"practice_{suffix}": 0 for suffix in _COUNTER_SUFFIXES}
        self._last_received_at = 0.0
        self._awaits_weights = False

    def on_start(self, now: float) -> list[Effect]:
        self._last_received_at = now
        self._awaits_weights = bool(self._settings.initial and not self.counters["practice_transfers"])
        request = wire.TrainRequest(request_id=PRETRAINING_REQUEST_ID)
        return self._channel.send(now, train_request=request) if self._awaits_weights else []

    def get_start_deadline(self, now: float) -> float | None:
        deadline = self._last_received_at + _HEARTBEAT_TIMEOUT_SECONDS
        self._awaits_weights &= now < deadline - 1e-6  # A timer set for the deadline may fire slightly early.
        return deadline if self._awaits_weights else None

    def on_step(self, now: float, round_count: int, step_count: int) -> list[Effect]:
        if round_count % self._settings.every:
            return []
        self.counters["practice_calls"] += 1
        payload = self._model.get_payload() if self._settings.sampling == "global" else b""
        return self._channel.send(now, payload, train_request=wire.TrainRequest(request_id=round_count))

    def on_peer_message(self, now: float, update: wire.ClientUpdate | None, payload: bytes | memoryview) -> None:
        self._last_received_at = now
        if update is None:
            return
        span, is_pretrained = self._encoder_slice, update.request_id == PRETRAINING_REQUEST_ID
        vector = unpack_vector(payload, "float32", span.stop - span.start)
        # Pretrained weights that arrive after the workers started would overwrite their progress.
        if vector is None or not is_finite(vector) or (is_pretrained and not self._awaits_weights):
            self.counters["practice_rejected"] += 1
        elif is_pretrained:
            self._model.set_slice(span, vector)
            self.counters["practice_transfers"] += 1
        else:
            self._tracker.record_partial_gradient(PRACTICE_ROLE, span, vector)
            if is_accepted := self._is_similar_to_workers():
                self._model.step_slice(span, vector)
            self.counters["practice_applied" if is_accepted else "practice_gated"] += 1
        self._awaits_weights = False

    def _is_similar_to_workers(self) -> bool:
        """Return whether the latest Practice gradient passes the gate. An undefined similarity does not."""
        with suppress(UndefinedSimilarityError):
            gate = self._settings.gate
            return gate is None or self._tracker.compute_mean_similarity(PRACTICE_ROLE, gate.measure) >= gate.least
        return False
