"""Optional capabilities of learners and settings, as protocols: a class provides one by defining its members.

The shared vector is the flat array of parameters and buffers that the agents synchronize.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from squall_core.arrays import Floats
from squall_core.interfaces.learner import Shared, Update
from squall_core.interfaces.task import Task
from squall_protos.wire_pb2 import Step


class LossEvaluation(NamedTuple):
    """A learner's loss and gradient at several points, with one list entry per point."""

    losses: list[float]
    gradients: list[Floats]
    """The gradients with respect to the parameters, each [layout.parameter_count]."""
    learning_rate: float
    """The learning rate of a local update."""
    single_step_learning_rate: float
    """The learning rate if `Shared.is_synchronous` is true, which may be larger."""


class SupportsGradients(Protocol):
    """A learner whose optimizer can run on the server."""

    def compute_gradient_update(self, shared: Shared, steps: Sequence[Step]) -> Update:
        """Return an update like `Learner.improve`, with the negative gradient in the parameter part of `change`."""


class SupportsLossEvaluation(Protocol):
    """A learner that minimizes a loss, and can evaluate it at arbitrary parameters."""

    def evaluate_loss(self, points: Sequence[Floats]) -> LossEvaluation:
        """Return the loss and its gradient at each shared vector in `points`, all on one minibatch."""


@runtime_checkable
class HasConstantInput(Protocol):
    """A learner that only contributes a fixed vector to an average.

    Training cannot correct the bias that a crash leaves, so push-sum restarts the average from `constant_input`.
    """

    constant_input: Floats
    """This agent's term of the average, [layout.size]."""


@runtime_checkable
class AdaptsTask(Protocol):
    """Learner or exchange settings that need a variant of the task."""

    def adapt_task(self, task: Any) -> Task:
        """Return the variant, without modifying `task`."""


@runtime_checkable
class ChecksBuild(Protocol):
    """Learner settings with a check that is too slow for `check`, or that needs the data's schema."""

    def check_build(self, task: Any, seed: int) -> None:
        """Raise BadSetting if the learner cannot be built. Called once, before the run."""
