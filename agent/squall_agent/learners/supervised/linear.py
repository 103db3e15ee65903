"""Minibatch gradient descent on a linear model, for the learners `svm`, `logistic` and `least-squares`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from squall_agent.learners.supervised import losses
from squall_agent.learners.supervised.base import SupervisedLearner
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.capabilities import LossEvaluation
from squall_core.interfaces.learner import Shared, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_envs.dataset.interface import DatasetTask
from squall_envs.dataset.second_moments import get_variance_floor
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import LinearSettings

# By name: the loss function, and its default learning rate on whitened features.
_LOSSES = {
    "hinge": (losses.compute_hinge_loss, 1.0),
    "logistic": (losses.compute_logistic_loss, 8.0),
    "squares": (losses.compute_squared_loss, 1.0),
}
_DECAY_UPDATES = 60


class LinearLearner(SupervisedLearner):
    """Minimizes mean(loss(x W + b, y)) + penalty |W|^2, for d features and k outputs.

    The shared vector is a matrix V [d + 1, k], and W with b as its last row is P V. If `learning_rate` is set, P = 1.
    Otherwise P whitens the pooled features of all agents, so that one default learning rate suits any dataset.
    """

    _settings: "LinearSettings"
    _last_input: Shared
    """The input of the last `improve`, which always precedes `evaluate_loss`."""

    def __init__(self, settings: "LinearSettings", task: DatasetTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        self._loss_function, self._default_learning_rate = _LOSSES[settings.loss]
        schema, is_pairwise = task.schema, settings.is_pairwise(task.schema.output_count)
        self._class_codes = losses.build_class_codes(schema.output_count, is_pairwise) if schema.classes else None
        self._shape = schema.size + 1, 1 if self._class_codes is None else self._class_codes.shape[1]
        self._penalty = settings.resolve_penalty(sum(schema.sample_counts))
        self.layout = Layout({"weights": Segment(self._shape)})
        self._whitening: Floats | float = 1.0
        if settings.learning_rate is None:
            floor = get_variance_floor(bool(schema.classes)) + 2 * self._penalty * self._default_learning_rate
            self._whitening = task.get_whitening_matrix(floor)

    def initial(self) -> Floats:
        return np.zeros(self.layout.size, np.float32)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        learning_rate, self._last_input = self._compute_learning_rate(shared), shared
        self._update_count += 1
        features, targets = self._sample_batch()
        gradient = self._compute_loss_and_gradient(shared.values, features, targets)[1]
        if (
            self._settings.learning_rate is None
            and self._settings.loss == "squares"
            and len(features) < self._sample_count
        ):
            learning_rate = min(learning_rate, self._compute_max_learning_rate(gradient, features))
        return Update(-learning_rate * self._compute_update_weight(shared) * gradient, weight=self._sample_count)

    def evaluate_loss(self, points: Sequence[Floats]) -> LossEvaluation:
        batch = self._sample_batch()
        point_losses, gradients = zip(
            *(self._compute_loss_and_gradient(point, *batch) for point in points), strict=True
        )
        return LossEvaluation(
            list(point_losses),
            list(gradients),
            learning_rate=self._compute_learning_rate(replace(self._last_input, is_synchronous=False)),
            single_step_learning_rate=self._compute_learning_rate(replace(self._last_input, is_synchronous=True)),
        )

    def extract_model(self, values: Floats) -> NamedArrays:
        weights = np.dot(self._whitening, values.reshape(self._shape)).astype(np.float32)
        return {"weights": weights[:-1], "biases": weights[-1]}

    def compute_predictions(self, model: NamedArrays, features: Floats) -> Array:
        outputs = self._compute_outputs(model, features)
        return outputs[:, 0] if self._class_codes is None else losses.decode_classes(outputs, self._class_codes)

    def _compute_outputs(self, model: NamedArrays, features: Floats) -> Floats:
        """Return x W + b, [n, k]."""
        return features.reshape(len(features), self._schema.size) @ model["weights"] + model["biases"]

    def _compute_learning_rate(self, shared: Shared) -> float:
        if self._settings.learning_rate is not None:
            return self._settings.learning_rate
        decay = self._compute_decay(shared, _DECAY_UPDATES)
        if self._settings.loss == "hinge":  # Its subgradient does not vanish near the optimum, so it always decays.
            decay = min(decay, 1 / (1 + self._update_count / _DECAY_UPDATES))
        # One agent's loss can have `heterogeneity` times the curvature of the pooled loss.
        return self._default_learning_rate * min(decay, 1 if shared.is_synchronous else 1 / self._schema.heterogeneity)

    def _compute_max_learning_rate(self, gradient: Floats, features: Floats) -> float:
        """Return 2 |g|^2 / (g^T H g), the largest learning rate that does not increase the batch's squared loss.

        H is the batch's Hessian. With an outlier in the batch, it is much larger than that of the whole dataset.
        """
        output_change = self._compute_outputs(self.extract_model(gradient), features)
        curvature = float(np.vdot(output_change, output_change)) / len(features)
        return 2 * float(np.vdot(gradient, gradient)) / (curvature or 1)

    def _compute_loss_and_gradient(self, values: Floats, features: Floats, targets: Array) -> tuple[float, Floats]:
        """Return the penalized loss of the batch, and its flat gradient with respect to `values`."""
        model, x = self.extract_model(values), features.reshape(len(features), -1)
        weights, y = model["weights"], targets[:, None] if self._class_codes is None else self._class_codes[targets]
        sample_losses, output_gradients = self._loss_function(self._compute_outputs(model, x), y)
        gradient = np.vstack((x.T @ output_gradients / len(x) + 2 * self._penalty * weights, output_gradients.mean(0)))
        loss = float(sample_losses.mean()) + self._penalty * float(np.vdot(weights, weights))
        return loss, np.dot(self._whitening, gradient).astype(np.float32).ravel()
