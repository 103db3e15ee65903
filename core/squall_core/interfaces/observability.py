"""The information that agents and a shared environment reveal to each other.

The world, the node that steps that environment, sends each agent only the fields that its learner declares.
"""

from enum import Flag, auto

import numpy as np

from squall_core.arrays import Floats, Ints
from squall_core.randomness import compute_cdf, sample_categorical
from squall_protos.wire_pb2 import Step


class ObservableFields(Flag):
    """The optional fields of a `Step` message that an agent receives."""

    LOCAL = 0
    """Only the agent's own observation, action and reward."""
    STATE = auto()
    """The global state."""
    ACTIONS = auto()
    """The joint action, instead of the agent's own."""
    TEAM_REWARD = auto()
    """The mean reward of all agents, instead of the agent's own."""
    REWARDS = auto()
    """Every agent's reward."""
    STRATEGIES = auto()
    """Every agent's action probabilities, in a game with a single state."""


class TabularPolicy:
    """A policy that samples from a table of action probabilities [S, A], for S states and A actions."""

    def __init__(self, probabilities: Floats) -> None:
        self._cdf = compute_cdf(probabilities)
        self.strategy = probabilities.tobytes() if len(probabilities) == 1 else b""
        """The mixed strategy to reveal in `wire.Action.strategy`. Empty if there is more than one state."""

    def __call__(self, step: Step, generator: np.random.Generator) -> Ints:
        """Sample an action for each state index in `step.observation`."""
        return sample_categorical(self._cdf[np.frombuffer(step.observation, np.int64)], generator)
