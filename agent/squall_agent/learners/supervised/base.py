"""The base class of the `dataset` learners: minibatch sampling, update weighting, learning rate decay and testing.

A learner sees the model as the shared vector, the flat array that the agents combine through a server or by gossip.
"""

import math
from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.learner import Learner, Shared, Snapshot
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_envs.dataset.interface import DatasetTask, Shard

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import SupervisedSettings

_MAX_TEST_SAMPLES, _MAX_REPORTED_PARAMETERS = 50_000, 256


class SupervisedLearner(Learner):
    """Trains on one agent's shard of the dataset, which is loaded on first use."""

    def __init__(self, settings: "SupervisedSettings", task: DatasetTask, agent: int, seed: int) -> None:
        self._settings, self._task, self._schema, self._agent = settings, task, task.schema, agent
        self._generator, self._update_count = stream(seed, "batches", agent), 0
        self._sample_count = self._schema.sample_counts[agent]

    @abstractmethod
    def extract_model(self, values: Floats) -> NamedArrays:
        """Convert the shared vector `values` to the arrays that are saved and that `compute_predictions` takes."""

    @abstractmethod
    def compute_predictions(self, model: NamedArrays, features: Floats) -> Array:
        """Return each sample's class index, cluster index or standardized target."""

    def predict(self, model: NamedArrays, features: Floats) -> Array:
        """Return the predictions for `features` in the dataset's original labels or units."""
        return self._schema.decode_predictions(self.compute_predictions(model, features))

    def export_module(self, arrays: NamedArrays) -> Any:
        """Return a torch module with the saved `arrays`, or None if the model is not one."""
        return None

    def snapshot(self, values: Floats) -> Snapshot:
        """Report the test set's size and summed loss, and a subsample of the parameters to measure disagreement."""
        test_count, parameter_count = len(self._shard.test_targets), self.layout.parameter_count
        stride = math.ceil(test_count / _MAX_TEST_SAMPLES) or 1
        features, targets = self._shard.test_features[::stride], self._shard.test_targets[::stride]
        mean_loss = (
            self._compute_test_losses(self.extract_model(values), features, targets).mean(dtype=float)
            if test_count
            else 0
        )
        estimates = values[: parameter_count : math.ceil(parameter_count / _MAX_REPORTED_PARAMETERS)]
        return Snapshot({}, {"tested": test_count * np.array([1, mean_loss]), "estimates": estimates})

    def model(self, values: Floats) -> NamedArrays:
        return self.extract_model(values) | {"schema": self._schema.to_array()}

    def state(self) -> NamedArrays:
        return {"generator": serialize_generator(self._generator), "updates": np.array(self._update_count)}

    def restore(self, state: NamedArrays) -> None:
        restore_generator(self._generator, state["generator"])
        self._update_count = int(state["updates"])

    @cached_property
    def _shard(self) -> Shard:
        return self._task.shard(self._agent)

    def _compute_test_losses(self, model: NamedArrays, features: Floats, targets: Array) -> Array:
        """Return each sample's contribution to the task's score: its 0-1 loss or its squared error."""
        return self._schema.compute_losses(self.compute_predictions(model, features), targets)

    def _sample_batch(self) -> tuple[Floats, Array]:
        """Return (features, targets), sampled without replacement.

        All agents sample the same fraction of their shards, so their weighted mean gradient is that of a minibatch
        of the pooled data (Corollary 1 of Tuor et al.).
        """
        batch_size = math.ceil(self._settings.compute_batch_fraction(self._schema.sample_counts) * self._sample_count)
        if batch_size >= self._sample_count:
            return self._shard.features, self._shard.targets
        indices = self._generator.choice(self._sample_count, batch_size, replace=False, shuffle=False)
        return self._shard.features[indices], self._shard.targets[indices]

    def _compute_update_weight(self, shared: Shared) -> float:
        """Return the factor on a change that weights this agent by its sample count, whatever its update rate.

        A server applies that weighting itself, so the factor is then 1.
        """
        if shared.is_from_server:
            return 1.0
        return shared.trust * self._sample_count / (float(np.mean(self._schema.sample_counts)) * shared.relative_rate)

    def _compute_decay(self, shared: Shared, decay_updates: float) -> float:
        """Return the learning rate factor (1 - progress) / (1 + t / `decay_updates`) after t updates.

        Minibatch noise and drift between the agents vanish only as the learning rate decays. Synchronous full-batch
        descent has neither, so its factor is 1.
        """
        is_exact = shared.is_synchronous and self._settings.compute_batch_fraction(self._schema.sample_counts) >= 1
        return 1.0 if is_exact else max(0.0, 1 - shared.progress) / (1 + self._update_count / decay_updates)
