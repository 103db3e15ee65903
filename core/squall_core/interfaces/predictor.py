"""The inference interface behind `squall.load` and `squall eval`: from a saved model to actions or labels."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from squall_core.arrays import Array, Bools, NamedArrays
from squall_core.errors import BadInput

POLICY_TABLE_KEY = "policy"
"""The name of a tabular policy in a saved model: action probabilities [states, actions], or [actions] for one state."""


@dataclass(frozen=True)
class SavedModel:
    """One agent's part of a run's model.safetensors."""

    directory: Path
    """The run's directory."""
    agent: int
    arrays: NamedArrays
    """The arrays that this agent's `Learner.model` returned."""
    has_groups: bool
    """True if the agents shared parameters only within groups."""
    open_task: Callable[[], Any]
    """Opens the run's task, which imports the modules that its experiment names."""
    read_seed: Callable[[], int]
    """Reads the seed from the run's stored experiment."""

    def require_trained(self) -> None:
        """Raise BadInput if all arrays are zero, which is how the file pads an agent without a model."""
        if not any(array.any() for array in self.arrays.values()):
            raise BadInput(f"agent={self.agent}: this agent failed before it saved a model. Choose another agent.")


class Predictor(ABC):
    """Runs inference with one agent's saved model."""

    requires_agent = False
    """True if the agents' models differ by design, so that `Model.predict` needs `agent`."""

    @abstractmethod
    def predict(self, batch: Any, action_mask: Any) -> Array:
        """Return actions or labels for the n raw inputs in `batch`. `action_mask` is [n, actions] or None."""

    def select_actions(self, observations: Array, action_mask: Bools | None) -> Array:
        """Return actions like `predict`, with both sides encoded as in the `Step` and `Action` messages."""
        return self.predict(observations, action_mask)


@runtime_checkable
class HasTorchModule(Protocol):
    """A predictor that backs `Model.module` and `Model.encode`."""

    def export_module(self, head: str) -> Any:
        """Return a standalone torch module for the output `head`, in evaluation mode, or None if there is none."""

    def encode_inputs(self, batch: Any) -> Any:
        """Convert the raw inputs in `batch` to the tensor that the exported module takes."""


class FunctionPredictor(Predictor):
    """Calls `function(batch)`, and ignores action masks."""

    def __init__(self, function: Callable[[Any], Array]) -> None:
        self._function = function

    def predict(self, batch: Any, action_mask: Any) -> Array:
        return self._function(batch)


class TabularPredictor(Predictor):
    """Selects the most probable action for each state index in the batch."""

    requires_agent = True

    def __init__(self, model: SavedModel) -> None:
        if POLICY_TABLE_KEY not in model.arrays:
            raise BadInput(
                f"{model.directory}: this run learned no policy. Read its results from `arrays`, "
                "or define `predict` on your learner's settings."
            )
        model.require_trained()
        self._probabilities = np.atleast_2d(model.arrays[POLICY_TABLE_KEY])

    def predict(self, batch: Any, action_mask: Any) -> Array:
        states, state_count = np.asarray(batch), len(self._probabilities)
        if states.size and (states.dtype.kind not in "iu" or states.min() < 0 or states.max() >= state_count):
            raise BadInput(f"batch: states must be integers from 0 to {state_count - 1}; got {reprlib.repr(batch)}.")
        return self._probabilities[states.astype(int)].argmax(-1)
