"""The protocols that learners and planning require of a task. All spaces are `gymnasium.spaces.Space` objects."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from squall_core.interfaces.task import Task


class TaskLike(Protocol):
    """The members of `Task` that learners use."""

    agents: int
    groups: dict[str, list[int]]

    def copy_with(self, **attributes: Any) -> Any: ...

    def get_subtask_agents(self) -> dict[str, list[int]]: ...


@runtime_checkable
class EnvTask(TaskLike, Protocol):
    """A task in which each agent steps its own Gymnasium environments. All have the same spaces."""

    observation_space: Any
    action_space: Any
    copies: int
    """The number of instances in each agent's vector environment."""
    env_names: list[str]
    """The names of the task's distinct environments."""

    def name_for(self, agent: int) -> str:
        """Return the entry of `env_names` that `agent` trains on."""

    def single(self, name: str, **kwargs: Any) -> Any:
        """Create one `gymnasium.Env` for the entry `name` of `env_names`."""

    def vector(self, name: str, copies: int) -> Any:
        """Create a `gymnasium.vector.VectorEnv` of `copies` instances, with next-step autoreset."""


@runtime_checkable
class MultiAgentTask(TaskLike, Protocol):
    """A SharedTask whose observations and state are float32 vectors. Sequences have one entry per agent."""

    agent_names: Sequence[Any]
    observation_spaces: Sequence[Any]
    action_spaces: Sequence[Any]
    action_counts: tuple[int, ...]
    """The number of discrete actions. Empty unless all action spaces are Discrete."""
    state_size: int
    """The length of the global state vector."""
    copies: int
    """The number of environment instances that are stepped together."""
    holds_actions: bool
    """True if an agent repeats its action until its next local update."""

    @property
    def action_dtype(self) -> np.dtype[Any]: ...


@runtime_checkable
class HasDiscount(Protocol):
    discount: float | None
    """The discount factor that the task suggests."""


@runtime_checkable
class NegotiatesSchema(Protocol):
    """A task whose data schema, such as its columns and classes, depends on every agent's private data.

    Before training, each agent sends statistics to the monitor, the node that coordinates the run. The monitor
    merges them, and all nodes are built with the resulting schema.
    """

    def compute_statistics(self, agent: int) -> Any:
        """Return JSON-serializable statistics of `agent`'s data. Raise BadSetting if the data is invalid."""

    def merge_statistics(self, agent_statistics: Sequence[Any]) -> Any:
        """Return the JSON-serializable schema for `agent_statistics`. Raise BadSetting if the entries conflict."""

    def with_schema(self, schema_json: Any) -> Task:
        """Return a copy of the task that uses the merged schema."""
