"""The `own-fits` learner: each agent fits a quadratic regression to its local data, and receives all agents' fits."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from squall_agent.learners.supervised import losses
from squall_agent.learners.supervised.base import SupervisedLearner
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.learner import Shared, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_envs.dataset.interface import DatasetTask
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.supervised.settings import SupervisedSettings


class LocalRegressionLearner(SupervisedLearner):
    """The shared vector is a matrix [agents, terms] of coefficients, in which each agent updates only its row."""

    def __init__(self, settings: "SupervisedSettings", task: DatasetTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        term_count = _build_design_matrix(np.zeros((1, task.schema.size))).shape[1]
        self.layout = Layout({"fits": Segment((task.agents, term_count))})

    def initial(self) -> Floats:
        return np.zeros(self.layout.size, np.float32)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        change = np.zeros_like(fits := self.layout.get_views(shared.values)["fits"])
        # Cancel the exchange's division: by the agent count in a synchronous round, and by the weight in push-sum.
        gain = len(fits) if shared.is_synchronous else 1.0 if shared.is_from_server else shared.weight
        change[self._agent] = gain * (self._local_coefficients - fits[self._agent])
        return Update(change.ravel(), weight=1.0)

    def extract_model(self, values: Floats) -> NamedArrays:
        return self.layout.get_views(values)

    def compute_predictions(self, model: NamedArrays, features: Floats) -> Array:
        """Return the prediction of every agent's fit, [n, agents]."""
        return _build_design_matrix(features) @ model["fits"].T

    def _compute_test_losses(self, model: NamedArrays, features: Floats, targets: Array) -> Array:
        return np.square(self.compute_predictions(model, features)[:, self._agent] - targets)

    @cached_property
    def _local_coefficients(self) -> Floats:
        """The least-squares solution on this agent's shard, [terms]."""
        return np.linalg.lstsq(_build_design_matrix(self._shard.features).astype(float), self._shard.targets)[0]


def _build_design_matrix(features: Floats) -> Floats:
    """Return the constant, linear and quadratic terms of `features` [n, d], as [n, terms]."""
    return np.column_stack((np.ones(len(features)), losses.expand_quadratic_features(features)))
