"""The interface that supervised learners require of a task."""

from typing import Literal, NamedTuple, Protocol, runtime_checkable

from squall_core.arrays import Array, Floats
from squall_core.interfaces.task_protocols import NegotiatesSchema, TaskLike
from squall_envs.dataset.schema import Schema

TargetType = Literal["classes", "numbers", "clusters"]
"""What a learner predicts. With "numbers", text labels are still treated as classes."""


class Shard(NamedTuple):
    """One agent's training and test samples, encoded for a learner."""

    features: Floats
    targets: Array
    test_features: Floats
    test_targets: Array
    """If the setting `test` is 0, the test arrays are the training arrays."""


@runtime_checkable
class DatasetTask(TaskLike, NegotiatesSchema, Protocol):
    target_type: TargetType
    is_training: bool
    """False if the run only computes outputs, in which case labels are optional."""

    schema: Schema
    """Set only on the task that `with_schema` returns."""

    def shard(self, agent: int) -> Shard:
        """Load the samples of `agent`. Only that agent's node may call this."""

    def get_whitening_matrix(self, variance_floor: float) -> Floats | float:
        """Return (C + variance_floor I)^(-1/2), where C is the mean of x x^T over all samples, with 1 appended to x.

        If C was not computed, return the scalar (trace(C) + variance_floor)^(-1/2).
        """
