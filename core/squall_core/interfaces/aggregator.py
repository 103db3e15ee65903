"""The rule by which a parameter server combines the agents' updates, and its default: FedAvg's weighted mean."""

from abc import ABC, abstractmethod

from squall_core.arrays import Floats


class Aggregator(ABC):
    """Combines update vectors [D]. The server calls `add` for each accepted update, and `take` at each of its steps."""

    @abstractmethod
    def add(self, change: Floats, weight: float) -> None:
        """Add one agent's update. `change` is finite and read-only, and `weight` is its positive sample weight."""

    @abstractmethod
    def take(self) -> Floats | None:
        """Return the combined update [D] and clear the aggregator. Return None if it holds no update."""

    def metrics(self) -> dict[str, float]:
        """Return the metrics to record under "server" in metrics.jsonl."""
        return {}


class WeightedMean(Aggregator):
    """sum(w_i x_i) / sum(w_i) for updates x_i with weights w_i. A running sum keeps memory at one vector."""

    def __init__(self) -> None:
        self._weighted_sum: Floats | None = None
        self._first_weight = self._weight_sum = 0.0

    def add(self, change: Floats, weight: float) -> None:
        # Both sums are divided by the first weight, which saves the multiplication if all weights are equal.
        if self._weighted_sum is None:
            self._weighted_sum, self._first_weight, self._weight_sum = change.copy(), weight, 0.0
        else:
            self._weighted_sum += change if weight == self._first_weight else change * (weight / self._first_weight)
        self._weight_sum += weight / self._first_weight

    def take(self) -> Floats | None:
        mean, self._weighted_sum = self._weighted_sum, None
        if mean is not None:
            mean /= self._weight_sum
        return mean
