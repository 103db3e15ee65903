"""The interface of a learner that trains the workers' image encoder on an auxiliary task, on a node of its own.

Its one implementation is Practice (Pattnaik, 2021), which predicts the difference between consecutive frames.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol, runtime_checkable

from squall_core.arrays import Floats, NamedArrays
from squall_core.config.practice import PracticeSettings


class AuxiliaryLearner(ABC):
    """Trains a network whose encoder layers have the same shapes as those of the workers' policy."""

    policy_parameter_count: int
    """The number of parameters in the workers' network."""
    step_count: int
    """The number of environment steps that this learner collected itself."""
    loss: float | None
    """The mean loss of the most recent batches, each measured before its update. None before the first batch."""

    @abstractmethod
    def train_on_rollouts(self, batch_count: int, policy_parameters: Floats | None) -> None:
        """Collect and train on `batch_count` batches. If `policy_parameters` is None, act at random."""

    @abstractmethod
    def train_on_transitions(self, payload: bytes | memoryview) -> None:
        """Train on the `payload` of a worker's `wire.TransitionBatch`."""

    @abstractmethod
    def get_encoder_weights(self) -> Floats:
        """Return this learner's weights of the encoder layers, as a flat vector."""

    @abstractmethod
    def get_negative_gradient(self) -> Floats | None:
        """Return the latest negative gradient of the encoder layers, or None before the first batch."""

    @abstractmethod
    def state(self) -> NamedArrays:
        """Return the arrays to save in a checkpoint."""

    @abstractmethod
    def restore(self, state: NamedArrays) -> None:
        """Load the arrays that `state()` returned."""


@runtime_checkable
class HasAuxiliaryLearner(Protocol):
    """Learner settings that add a node with an AuxiliaryLearner to the run, unless `practice` is None."""

    practice: PracticeSettings | None

    def build_auxiliary_learner(self, task: Any, seed: int) -> AuxiliaryLearner: ...


class HasEncoder(Protocol):
    """The workers' learner, as built by settings that implement HasAuxiliaryLearner."""

    @property
    def encoder_slice(self) -> slice:
        """The part of the shared vector that the auxiliary learner trains."""
