"""The exchange interface: the part of an agent that schedules its local updates and communicates with its peers.

An exchange holds the agent's copy of the shared vector, the flat array of parameters that the agents synchronize.
Gossip protocols and the client of a parameter server are exchanges.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from squall_core.arrays import Floats, NamedArrays
from squall_core.graphs import Graph
from squall_core.interfaces.learner import Learner, Shared, Update
from squall_core.interfaces.parameter_layout import Layout
from squall_core.node.base import Effect, Finish, Message, RunJob
from squall_protos.wire_pb2 import Step

LearnerOperation = Callable[[Any, Shared, Sequence[Step]], Update]
"""A replacement for `Learner.improve`. It takes the learner, followed by that method's arguments."""


class JobFactory(Protocol):
    def __call__(self, shared: Shared, operation: LearnerOperation | None = None, /) -> RunJob:
        """Return the effect that runs `Learner.improve`, or `operation`. `Exchange.on_update` receives the result."""


@dataclass(frozen=True)
class Seat:
    """The context that an agent passes to `ExchangeSettings.build`."""

    agent: int
    """This agent's index."""
    group: Sequence[int]
    """The agents that share parameters with this one, itself included. Without `Task.groups`, all agents."""
    graph: Graph
    """The communication graph of the whole run."""
    generator: np.random.Generator
    """The source of the exchange's randomness. The agent saves its state in checkpoints."""
    layout: Layout
    initial: Floats
    """The shared vector to start from, [layout.size]: the learner's initial one, or one from a checkpoint."""
    next_gap: Callable[[], float]
    """Samples the time until this agent's next local update, in seconds."""
    learn: JobFactory
    """Creates the effect that runs one local update."""
    learner: Learner
    """For testing its capabilities. Its methods must only be called through `learn`."""
    get_step_count: Callable[[], int]
    """Returns the sum of this agent's `Update.steps` since the start of the run."""
    mean_intervals: Sequence[float]
    """Each agent's mean time between local updates, in seconds."""
    relative_rates: Sequence[float]
    """Each agent's update rate, divided by the mean rate of all agents."""
    is_restarted: bool
    """True if this agent was restarted during the run."""
    expected_seconds: float
    """The estimated duration of the whole run."""


class Exchange(ABC):
    """A state machine without I/O. Each handler takes `now`, the run's time in seconds, and returns effects.

    The effects are `Message`, `SetTimer` and `seat.learn(Shared(...))`. At most one local update may be pending, so
    do not call `seat.learn` again before `on_update`. A typical cycle is:

        on_start    returns [SetTimer(now + seat.next_gap())]
        on_timer    returns [seat.learn(Shared(self.values(), now))]
        on_update   applies update.change, and returns messages to the neighbors and the next SetTimer
        on_message  merges a neighbor's message into the shared vector
    """

    pending_finish: Finish | None = None
    """Set this in `on_message` or `on_timer` to stop the agent."""

    @abstractmethod
    def on_start(self, now: float) -> list[Effect]:
        """Return the initial effects. After a restart, `restore` is called first."""

    @abstractmethod
    def on_timer(self, now: float, token: Any) -> list[Effect]:
        """Handle the expiry of the `SetTimer` that carried `token`."""

    @abstractmethod
    def on_message(self, now: float, message: Message) -> list[Effect]:
        """Handle a `message` from a peer. The network may lose, duplicate and reorder messages."""

    @abstractmethod
    def on_update(self, now: float, update: Update) -> list[Effect]:
        """Handle the result of `seat.learn`. `update.change` is finite, or None."""

    @abstractmethod
    def values(self) -> Floats:
        """Return this agent's current estimate of the shared vector, [layout.size]."""

    def state(self) -> NamedArrays:
        """Return the arrays to save in a checkpoint, other than `values()`."""
        return {}

    def restore(self, state: NamedArrays) -> None:  # noqa: B027 (optional hook)
        """Load the arrays that `state()` returned."""

    def metrics(self) -> dict[str, float]:
        """Return the metrics to record for this agent in each line of metrics.jsonl."""
        return {}
