"""A server extension that logs the per-layer similarity of the agents' latest gradients."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from squall_core.arrays import Floats
from squall_core.interfaces.parameter_layout import LayerSlice
from squall_core.node.base import Effect
from squall_server.extension import Log, ServerExtension
from squall_server.gradient_similarity.cka import MEASURES, CachedKernels, UndefinedSimilarityError

# The cost is quadratic in the number of agents compared, and in the number of rows used from a layer.
_MAX_AGENTS, _MAX_ROWS = 16, 1024


class GradientSimilarityTracker(ServerExtension):
    """Keeps the latest gradient of each source: an agent's index, or the name of an auxiliary node.

    A layer's gradient is compared as a matrix with one row for each filter or unit.
    """

    def __init__(self, layers: Mapping[str, LayerSlice], interval: int, log: Log) -> None:
        """Append a line to `log` every `interval` server steps, or never if it is 0."""
        super().__init__()
        self._layers, self._interval, self._log = layers, interval, log
        self._agent_gradients: dict[int, Floats] = {}
        self._partial_gradients: dict[str, Floats] = {}

    def on_update(self, agent: int, delta: Floats) -> None:
        if self._layers and agent < _MAX_AGENTS:
            self._agent_gradients[agent] = delta

    def on_step(self, now: float, round_count: int, step_count: int) -> list[Effect]:
        if self._interval and round_count % self._interval == 0 and (pairs := self._compare_pairs()):
            self._log.append(
                {"log": "similarity", "round": round_count, "clock_seconds": now, "steps": step_count, "pairs": pairs}
            )
        return []

    def record_partial_gradient(self, source: str, parameter_slice: slice, gradient: Floats) -> None:
        """Add a `gradient` that covers only `parameter_slice` to the comparisons, under the name `source`."""
        self._partial_gradients[source] = np.concatenate((np.zeros(parameter_slice.start, np.float32), gradient))

    def compute_mean_similarity(self, source: str, measure: str) -> float:
        """Return the mean of `measure` between `source` and each agent, over the layers that `source` covers.

        Raise UndefinedSimilarityError if one of the values is undefined, or if there are none.
        """
        similarities = [
            kernels[source].compute_similarity(kernels[agent], measure)
            for kernels in map(self._build_kernels, self._layers.values())
            if source in kernels
            for agent in sorted(self._agent_gradients)
        ]
        if not similarities:
            raise UndefinedSimilarityError("no agent has sent a gradient")
        return float(np.mean(similarities))

    def _compare_pairs(self) -> list[dict[str, Any]]:
        """Return every measure for each layer and pair of sources. An undefined one is None, with the reason."""
        pairs = []
        for layer_name, layer in self._layers.items():
            for (source_a, kernels_a), (source_b, kernels_b) in combinations(self._build_kernels(layer).items(), 2):
                pair: dict[str, Any] = {"layer": layer_name, "a": source_a, "b": source_b}
                for measure in MEASURES:
                    try:
                        pair[measure] = round(kernels_a.compute_similarity(kernels_b, measure), 4)
                    except UndefinedSimilarityError as error:
                        pair |= {measure: None, "undefined": str(error)}
                pairs.append(pair)
        return pairs

    def _build_kernels(self, layer: LayerSlice) -> dict[int | str, CachedKernels]:
        """Return the kernels of `layer` for each source whose gradient covers it."""
        gradients: list[tuple[int | str, Floats]] = [
            *sorted(self._agent_gradients.items()),
            *self._partial_gradients.items(),
        ]
        return {
            source: CachedKernels(layer.get_matrix(gradient)[:_MAX_ROWS])
            for source, gradient in gradients
            if layer.span.stop <= len(gradient)
        }
