"""The interface of a vectorized multi-agent environment.

Shapes use B for the number of environment instances and N for the number of agents. The world, the node that steps
the environment, sends each agent its part of these arrays as a `Step` message. wire.proto lists the dtypes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from squall_core.arrays import Array, Bools, Floats, NamedArrays


class View(NamedTuple):
    """The joint observation on which the agents select their next actions. Each sequence has one entry per agent."""

    observations: Sequence[Array]
    """State indices as int64 [B], or feature vectors as float32 [B, observation size]."""
    allowed: Sequence[Bools] | None = None
    """Action masks [B, actions], true for legal actions. None if all actions are always legal."""
    present: Sequence[Bools] | None = None
    """[B], true where the agent is active. None if agents cannot leave an episode early."""


@dataclass(slots=True)
class Outcome:
    """The result of one step of all B instances."""

    state: Array
    """The global state before the step: int64 [B] or float32 [B, state size]."""
    rewards: Floats
    """float64 [N, B]."""
    view: View
    """The observations after the step. Where an episode ended, they are the first of the next episode."""
    episodes: dict[str, Array] = field(default_factory=dict)
    """For an episodic task, the `Step` fields that are common to all agents: "terminated" [B], "ended" [B]
    (terminated or truncated), and "final_state" with one row per ended episode."""
    own: dict[str, Sequence[Array]] = field(default_factory=dict)
    """The `Step` fields with one entry per agent: "retired" [B] (this agent terminated), and "final_observation"
    with one row per ended episode."""


class Environment(ABC):
    """B instances of an environment that all agents share. An instance resets in the step that ends its episode."""

    @abstractmethod
    def reset(self) -> View:
        """Start an episode in every instance, and return the initial observations."""

    @abstractmethod
    def step(self, actions: Array) -> Outcome:
        """Apply one joint action to each instance.

        `actions` holds zero-based action indices [B, N]. If the task's `action_counts` is empty, it holds the
        agents' concatenated action vectors instead, float32 [B, sum(action_widths)].
        """

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """Return the metrics to record under "world" in metrics.jsonl.

        Include "score" once it can be measured, and "score.NAME" for each group NAME of the task.
        """

    def close(self) -> None:  # noqa: B027 (optional hook)
        """Release resources at the end of the run."""

    def state(self) -> NamedArrays:
        """Return the statistics behind `metrics`, for a checkpoint. Episodes in progress are not saved."""
        return {}

    def restore(self, state: NamedArrays) -> None:  # noqa: B027 (optional hook)
        """Load the arrays that `state()` returned."""
