"""Federated k-means. With synchronous full-batch rounds, each update is one Lloyd iteration on the pooled data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from squall_agent.learners.supervised.base import SupervisedLearner
from squall_agent.learners.supervised.losses import compute_squared_distances
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.learner import Shared, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_core.randomness import stream
from squall_envs.dataset.interface import DatasetTask
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import KMeansSettings

# Each cluster gets a pseudo-sample of this weight at its current center, so that an empty cluster does not move.
_PRIOR_WEIGHT = 1e-6
_UPDATES_PER_SPLIT, _DECAY_UPDATES = 6, 30
# The distance of a new center from its parent's, relative to the parent cluster's root mean square radius.
_SPLIT_DISTANCE = 0.02


class KMeans(SupervisedLearner):
    """Runs R independent initializations (`tries`) of K clusters in d dimensions, and keeps the lowest loss.

    The agents average these statistics, of which the first three are divided by the number of samples:

        sums [R, K, d]   the sum of each cluster's samples; its center is sums / shares
        shares [R, K]    the number of its samples
        losses [R, K]    the sum of their squared distances to the center
        age []           the number of iterations

    Samples never leave their agent, so they cannot seed the centers. Each initialization instead starts with one
    cluster, and splits the cluster with the largest loss every _UPDATES_PER_SPLIT iterations.
    """

    _settings: "KMeansSettings"

    def __init__(self, settings: "KMeansSettings", task: DatasetTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        shape = settings.tries, settings.clusters
        self._split_directions = stream(seed, "splits").standard_normal((*shape, task.schema.size))
        self.layout = Layout(
            {
                "sums": Segment(self._split_directions.shape),
                "shares": Segment(shape, is_buffer=True),
                "losses": Segment(shape, is_buffer=True),
                "age": Segment((), is_buffer=True),
            }
        )

    def initial(self) -> Floats:
        return np.zeros(self.layout.size)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        """Assign a batch to the nearest centers, and move the shared statistics toward the batch's."""
        statistics, features = self.layout.get_views(shared.values), self._sample_batch()[0]
        features, target = features.reshape(len(features), -1), np.zeros(self.layout.size)
        batch_statistics = self.layout.get_views(target)
        active_count = min(1 + max(int(statistics["age"]), 0) // _UPDATES_PER_SPLIT, self._settings.clusters)
        for index, centers in enumerate(self._compute_centers(statistics)[:, :active_count]):
            distances = compute_squared_distances(features, centers.astype(np.float32))
            assignments = np.eye(active_count, dtype=np.float32)[distances.argmin(1)] / len(features)
            batch_statistics["sums"][index, :active_count] = assignments.T @ features + _PRIOR_WEIGHT * centers
            batch_statistics["shares"][index, :active_count] = assignments.sum(0) + _PRIOR_WEIGHT
            batch_statistics["losses"][index, :active_count] = assignments.T @ distances.min(1)
        batch_statistics["age"][...] = statistics["age"] + 1
        self._update_count += active_count == self._settings.clusters  # The decay starts after the last split.
        learning_rate = (
            self._compute_update_weight(shared)
            * self._compute_decay(shared, _DECAY_UPDATES)
            * (1 if shared.is_synchronous else 0.5)
        )
        # Push-sum divides the change by `shared.weight`, so a larger rate would overshoot the target.
        return Update(min(learning_rate, shared.weight) * (target - shared.values), weight=self._sample_count)

    def extract_model(self, values: Floats) -> NamedArrays:
        statistics = self.layout.get_views(values)
        return {"centres": self._compute_centers(statistics)[statistics["losses"].sum(1).argmin()].astype(np.float32)}

    def compute_predictions(self, model: NamedArrays, features: Floats) -> Array:
        return self._compute_distances(model, features).argmin(1)

    def _compute_test_losses(self, model: NamedArrays, features: Floats, targets: Array) -> Array:
        return self._compute_distances(model, features).min(1)

    def _compute_distances(self, model: NamedArrays, features: Floats) -> Floats:
        return compute_squared_distances(features.reshape(len(features), self._schema.size), model["centres"])

    def _compute_centers(self, statistics: NamedArrays) -> Floats:
        """Return the centers, [R, K, d]. That of an inactive cluster is close to that of the largest-loss cluster."""
        fractions, indices = statistics["shares"], np.arange(self._settings.tries)
        centers = statistics["sums"] / np.maximum(fractions, _PRIOR_WEIGHT / 1000)[..., None]
        parents = statistics["losses"].argmax(1)
        variances = statistics["losses"][indices, parents] / np.maximum(fractions[indices, parents], _PRIOR_WEIGHT)
        distances = _SPLIT_DISTANCE * np.sqrt(np.abs(variances))[:, None, None]
        split_centers = centers[indices, parents, None] + distances * self._split_directions / self._schema.size**0.5
        return np.where((fractions < _PRIOR_WEIGHT / 1000)[..., None], split_centers, centers)
