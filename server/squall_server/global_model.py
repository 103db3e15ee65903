"""The global model and its server-side optimizer: plain SGD (FedAvg), momentum (FedAvgM) or Adam (FedAdam)."""

import math

import numpy as np

from squall_core.algorithms.optimizers import Adam, Sgd, clip_norm
from squall_core.arrays import Floats, NamedArrays, add_prefix, is_finite, pack_vector, select_prefix
from squall_core.interfaces.parameter_layout import Layout
from squall_core.parameter_server.settings import ParameterServerSettings

_MOMENTUM = 0.7
_OPTIMIZER_PREFIX = "optimiser"  # The checkpoint format fixes this spelling.


class GlobalModel:
    """Flat `parameters` [D], which the optimizer updates, and `buffers` such as normalization statistics.

    With t steps taken so far, a step with the aggregated deltas computes

        learning_rate = initial_learning_rate / sqrt(1 + t / learning_rate_decay_updates)
        parameters <- parameters + learning_rate * optimizer(clip(delta))
        buffers <- buffers + buffer_delta

    Both arrays are replaced and never modified in place, because queued messages may still reference them.
    """

    def __init__(
        self, layout: Layout, initial_vector: Floats, settings: ParameterServerSettings, initial_learning_rate: float
    ) -> None:
        self.layout, self._settings, self._initial_learning_rate = layout, settings, initial_learning_rate
        self._step_count = 0
        self.set_vector(initial_vector)
        kind, size = settings.server_optimizer, layout.parameter_count
        self._optimizer = (
            Adam(size, settings.epsilon) if kind == "adam" else Sgd(size, _MOMENTUM if kind == "momentum" else 0.0)
        )
        self._payload_cache: tuple[Floats | None, memoryview] = None, memoryview(b"")

    def get_vector(self) -> Floats:
        """Return the parameters and buffers as one vector."""
        return self.layout.join(self.parameters, self.buffers)

    def set_vector(self, vector: Floats) -> None:
        self.parameters, self.buffers = np.split(vector, [self.layout.parameter_count])

    def get_payload(self) -> memoryview:
        """Return the parameters serialized in the wire precision. The result is cached until they change."""
        if self._payload_cache[0] is not self.parameters:
            self._payload_cache = self.parameters, pack_vector(self.parameters, self._settings.precision)
        return self._payload_cache[1]

    def step(self, delta: Floats, buffer_delta: Floats) -> bool:
        """Apply the deltas and return True, or return False if one is not finite: aggregation can overflow."""
        if not (is_finite(delta) and is_finite(buffer_delta)):
            return False
        self.parameters = self._optimizer.apply_update(
            self.parameters, clip_norm(delta, self._settings.clip), self._learning_rate
        )
        self.buffers, self._step_count = self.buffers + buffer_delta, self._step_count + 1
        return True

    def step_slice(self, span: slice, delta: Floats) -> None:
        """Apply `delta` to `parameters[span]`. The other parameters do not move, even if they have momentum."""
        self.set_slice(
            span,
            self._optimizer.apply_update(
                self.parameters[span], clip_norm(delta, self._settings.clip), self._learning_rate, span
            ),
        )

    def set_slice(self, span: slice, values: Floats) -> None:
        self.parameters = self.parameters.copy()
        self.parameters[span] = values

    def state(self) -> NamedArrays:
        return {
            "shared": self.get_vector(),
            "model_steps": np.array(self._step_count),
            **add_prefix(_OPTIMIZER_PREFIX, self._optimizer.state()),
        }

    def restore(self, state: NamedArrays) -> None:
        self.set_vector(state["shared"])
        self._step_count = int(state["model_steps"])
        self._optimizer.restore(select_prefix(_OPTIMIZER_PREFIX, state))

    @property
    def _learning_rate(self) -> float:
        decay_updates = self._settings.learning_rate_decay_updates or math.inf
        return self._initial_learning_rate / math.sqrt(1 + self._step_count / decay_updates)
