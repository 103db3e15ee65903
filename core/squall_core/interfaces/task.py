"""The task interface: the problem that the agents train on, and how a run is scored.

Scores are computed on the monitor, the node that collects all reports. It passes each agent's latest
`Snapshot.arrays` as `agent_arrays`. If the agents act in one shared environment, a node called the world steps it,
and `world_metrics` holds that environment's latest metrics. Otherwise `world_metrics` is empty.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from squall_core.arrays import ACTION_DTYPE, NamedArrays
from squall_core.config.settings import ComponentSettings
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count, Duration
from squall_core.errors import BadSetting
from squall_core.interfaces.environment import Environment

SCORE_WINDOW_EPISODES = 100
"""The number of most recent episodes whose mean return is an episodic task's score."""


class Task(ABC):
    """A learning problem for a fixed number of agents. A subclass sets `agents` and implements `score`.

    Every node constructs the task, so construction must be cheap and must not read an agent's private files.
    """

    agents: int
    """The number of agents."""
    score_name = "score"
    """The score's label in reports."""
    lower_is_better = False
    groups: dict[str, list[int]] = {}  # noqa: RUF012 (replaced, never mutated)
    """Agent indices by group name. Agents share parameters only within their group. If empty, all agents share."""

    def copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with `attributes` replaced."""
        task = copy.copy(self)
        vars(task).update(attributes)
        return task

    def check(self) -> None:  # noqa: B027 (optional hook)
        """Read all of the user's data before the run, and raise BadSetting if it is invalid."""

    @abstractmethod
    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        """Return the run's current score, or None if there is not enough data yet.

        An agent's entry in `agent_arrays` is empty until its first report. It has the additional key "lost"
        while the agent is disconnected.
        """

    def metrics(self, agent_arrays: Sequence[NamedArrays]) -> dict[str, float]:
        """Return the metrics to record under "task" in each line of metrics.jsonl."""
        return {}

    def get_summary_details(self, agent_arrays: Sequence[NamedArrays]) -> dict[str, Any]:
        """Return additional JSON-serializable entries for each line of metrics.jsonl and for summary.json."""
        return {}

    def get_notes(self) -> list[str]:
        """Return remarks to show to the user with the run's result."""
        return []

    def is_valid_snapshot(self, agent: int, arrays: NamedArrays) -> bool:
        """Return whether `score` can use the `arrays` that `agent` reported. If not, the report is discarded."""
        return True

    def list_extras(self) -> tuple[str, ...]:
        """Return the pip extras of squall that this instance needs in addition to `TaskSettings.extras`."""
        return ()

    def has_reliable_score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> bool:
        """Return whether the score is based on enough episodes for `stop.score` to end the run."""
        return True

    def get_subtask_agents(self) -> dict[str, list[int]]:
        """Return agent indices by subtask name, for multi-task training. Every subtask must reach `stop.score`."""
        return {}

    def get_reference_scores(self) -> dict[str, float]:
        """Return the exact scores of the "uniform" random policy and the "optimal" policy, or {} if unknown."""
        return {}


class TaskSettings(ComponentSettings):
    """The base class of the `task` section. The `default_*` members apply where the experiment omits a key."""

    default_learner: ClassVar[str]
    default_exchange: ClassVar[str] = "push-sum"
    default_stop: ClassVar[StopCriteria] = StopCriteria(steps=500_000)

    @property
    def default_period(self) -> float:
        """The default `exchange.period` in seconds, before it is multiplied by `LearnerTraits.ticks_per_update`."""
        return 0.01

    @abstractmethod
    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> Task:
        """Construct the task. Relative paths in the settings start at `base_directory`.

        `agent_count` is None if the experiment omits `agents`, in which case the task chooses the number.
        """

    def list_private_files(self) -> dict[int, tuple[str, str]]:
        """Return, by agent index, the (settings key, path) of a file that only that agent may read."""
        return {}


def require_agent_count(requested_count: int | None, actual_count: int, source_name: str) -> None:
    """Raise BadSetting if the experiment's `agents` differs from the fixed agent count of `source_name`."""
    if requested_count not in (None, actual_count):
        raise BadSetting(
            "", f"{source_name} has {actual_count} agents, but `agents` is {requested_count}. Remove `agents`."
        )


class SharedTask(Task):
    """A multi-agent task: all agents act in one environment, which the world node steps."""

    action_counts: tuple[int, ...]
    """The number of discrete actions of each agent. Empty unless all action spaces are Discrete."""
    is_state_observed = True
    """False if no learner receives the global state, so that the environment need not compute it."""

    @abstractmethod
    def environment(self, env_count: int, generator: np.random.Generator) -> Environment:
        """Build a vectorized environment of `env_count` instances that draws its randomness from `generator`."""

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        return world_metrics.get("score")

    @property
    def action_widths(self) -> tuple[int, ...]:
        """The length of each agent's action vector."""
        return (1,) * self.agents

    @property
    def action_dtype(self) -> np.dtype[Any]:
        """The dtype of actions in messages."""
        return ACTION_DTYPE if self.action_counts else np.dtype(np.float32)


class SharedTaskSettings(TaskSettings):
    """The base class of the `task` section for a SharedTask."""

    default_learner = "networked-actor-critic"

    copies: Count = Field(64, le=65_536)
    """The number of environment instances that are stepped together as one batch."""
    tick: Duration = "10ms"  # type: ignore[assignment]
    """The minimum time between two environment steps."""
    deadline: Duration = "2s"  # type: ignore[assignment]
    """The timeout for an agent's action. When it expires, the agent's previous action is repeated and counted in
    `repeated_actions`."""
    acting: Literal["every-tick", "own-events"] = "every-tick"
    """When an agent selects a new action: at every environment step, or with `own-events` only after each of its
    local updates."""

    @property
    def default_period(self) -> float:
        return self.tick

    @abstractmethod
    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> SharedTask: ...
