"""The learner interface: the learning algorithm of one agent, independent of how agents communicate.

A learner exposes the state that agents synchronize as one flat array, the shared vector. The exchange (a gossip
protocol or the client of a parameter server) holds that vector and combines it across agents. All other state,
such as an agent's own actor or its optimizer's moments, is private to the learner.

Without communication, training is equivalent to:

    values = learner.initial()
    while training:
        update = learner.improve(Shared(values, now), steps)
        if update.change is not None:
            values = values + update.change

In a shared world, that is, a multi-agent environment stepped by a separate node, the agent also acts with the
learner's `policy`, and `steps` holds the transitions that resulted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.config.settings import ComponentSettings
from squall_core.errors import BadSetting
from squall_core.interfaces.observability import ObservableFields
from squall_core.interfaces.parameter_layout import Layout
from squall_core.interfaces.predictor import FunctionPredictor, Predictor, SavedModel, TabularPredictor
from squall_core.interfaces.task import Task
from squall_core.node.base import Message
from squall_protos.wire_pb2 import Step

Policy = Callable[[Step, np.random.Generator], Array]
"""Returns an action for each environment instance in a `Step`. It can run concurrently with `Learner.improve`, so it
must not read state that `improve` modifies."""


@dataclass(slots=True)
class Shared:
    """The input of one local update: this agent's estimate of the shared vector, and how it is combined."""

    values: Floats
    """The shared vector, [layout.size]. Read-only, in float32 or float64."""
    now: float
    """The run's time in seconds."""
    weight: float = 1.0
    """The push-sum weight y: `Update.change` moves this agent's `values` by change / y. Other exchanges pass 1."""
    is_isolated: bool = False
    """True if few messages arrived recently, so that `values` is biased toward this agent's objective."""
    is_from_server: bool = False
    """True if `values` came from a server, which aggregates the agents' updates."""
    is_synchronous: bool = False
    """True if all agents take one step from the same `values`, so that the mean update is a step on all their data."""
    progress: float = 0.0
    """The fraction of this agent's `stop` limit that is used. It stays 0 if a server enforces the limit."""
    relative_rate: float = 1.0
    """This agent's update rate divided by the mean rate of all agents."""

    @property
    def trust(self) -> float:
        """min(1, 3 y). Multiplying `Update.change` by it limits push-sum's amplification by 1 / y to at most 3."""
        return min(1.0, 3 * self.weight)


@dataclass(slots=True)
class Update:
    """The result of one local update."""

    change: Floats | None = None
    """The delta to add to the shared vector, [layout.size]. None if there was no data to train on."""
    weight: float = 1.0
    """The weight of `change` in a server's weighted mean, typically its number of samples."""
    policy: Policy | None = None
    """The policy to act with from now on. None keeps the current one."""
    steps: int = 1
    """The number of steps to count toward `stop.steps`. A shared world counts its own steps instead."""
    messages: Sequence[Message] = ()
    """Messages that the agent sends unchanged, bypassing the exchange."""
    preserve_magnitude: bool = False
    """If true, push-sum scales `change` by y - 1 once y > 2. Slow agents accumulate weight, and the division by y
    would otherwise shrink their updates."""


@dataclass(slots=True)
class Snapshot:
    """A learner's part of the periodic report to the monitor, the node that records and scores the run."""

    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics to record for this agent in each line of metrics.jsonl."""
    arrays: NamedArrays = field(default_factory=dict)
    """The input of `Task.score`. A flat array named "estimates" is also compared across agents for the
    `disagreement` metric."""


class Learner(ABC):
    """One agent's learning algorithm. A subclass sets `layout`, and implements `initial` and `improve`."""

    layout: Layout
    """The segments of the shared vector."""
    runs_inline: ClassVar[bool] = False
    """If true, `improve` runs on the event loop, not on a worker thread. It must be fast and call no user code."""

    @abstractmethod
    def initial(self) -> Floats:
        """Return the initial shared vector, [layout.size]. It must be float64 if any segment is a buffer."""

    @abstractmethod
    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        """Compute one local update from `shared.values`, without modifying that array.

        In a shared world, `steps` holds the environment steps since the previous call, oldest first. Otherwise it
        is empty, and the learner collects its own data.
        """

    def policy(self) -> Policy | None:
        """Return the current policy, which a shared world requires. `Update.policy` replaces it during training."""
        return None

    def snapshot(self, values: Floats) -> Snapshot:
        """Return the report for the shared vector `values`. Keep it small: a run takes hundreds of snapshots."""
        return Snapshot()

    def model(self, values: Floats) -> NamedArrays:
        """Return this agent's arrays for model.safetensors. The default is the segments of `values`."""
        return self.layout.get_views(values)

    def close(self) -> None:  # noqa: B027 (optional hook)
        """Release resources when the agent finishes."""

    def state(self) -> NamedArrays:
        """Return the private state to save in a checkpoint. The shared vector is saved separately."""
        return {}

    def restore(self, state: NamedArrays) -> None:  # noqa: B027 (optional hook)
        """Load the arrays that `state()` returned."""


@dataclass(frozen=True)
class LearnerTraits:
    """The properties of a learner on a given task that planning and the exchanges depend on."""

    shares_parameters: bool = True
    """False if all learned state is private, in which case only `exchange: none` is accepted."""
    model_is_shared: bool = False
    """True if the model has no private part, so that a server's copy is the run's model."""
    ticks_per_update: int = 1
    """`exchange.period` defaults to this multiple of the task's default period."""
    steps_per_update: float = 1
    """An estimate of `Update.steps`, from which the report interval is derived."""
    observable_fields: Sequence[ObservableFields] = (ObservableFields.STATE | ObservableFields.ACTIONS,)
    """The fields that a shared world sends: one entry for all agents, or one per agent."""
    extras: tuple[str, ...] = ()
    """The pip extras of squall that the learner needs on this task, in addition to `LearnerSettings.extras`."""
    gradient_learning_rate: float | None = None
    """If set, the learner implements SupportsGradients, and this is the default `exchange.server_learning_rate`."""
    evaluates_loss: bool = False
    """True if the learner implements SupportsLossEvaluation."""

    def get_observable_fields(self, agent: int) -> ObservableFields:
        return self.observable_fields[agent % len(self.observable_fields)]


class TaskRequirement(NamedTuple):
    """The tasks that a learner accepts."""

    interfaces: tuple[type, ...]
    """The task must be an instance of one of these protocols or abstract classes."""
    description: str
    """Completes "learner 'KIND' needs ..." in the error message."""


class LearnerSettings(ComponentSettings):
    """The base class of the `learner` section. Only `build` is mandatory, and no method may modify `task`.

    Before a run, planning checks `required_task` and then calls `resolve_defaults`, `check` and `get_traits`. A
    subclass may therefore annotate `task` with the required interface.
    """

    required_task: ClassVar[TaskRequirement] = TaskRequirement((Task,), "any task")

    def resolve_defaults(self, task: Any, base_directory: Path) -> Self:
        """Return a copy with the defaults that depend on `task`. Relative paths start at `base_directory`."""
        return self

    def check(self, task: Any) -> None:
        """Raise BadSetting if these settings cannot work on `task`."""

    def get_traits(self, task: Any) -> LearnerTraits:
        return LearnerTraits()

    @abstractmethod
    def build(self, task: Any, agent: int, seed: int) -> Learner:
        """Build the learner of the agent with index `agent`.

        Load training data lazily, because a parameter server also builds a learner to call `initial` and `model`.
        """

    def predict(self, arrays: NamedArrays, batch: Any) -> Any:
        """Return actions or labels for the inputs in `batch`. `arrays` is one agent's saved `Learner.model`."""
        raise NotImplementedError

    def load_predictor(self, model: SavedModel) -> Predictor:
        """Return the predictor behind `squall.load` and `squall eval`.

        The default calls `predict` if a subclass defines it, and otherwise expects a tabular policy.
        """
        if type(self).predict is LearnerSettings.predict:
            return TabularPredictor(model)
        return FunctionPredictor(partial(self.predict, model.arrays))


def require_task_interface(settings: LearnerSettings, task: Task) -> None:
    """Raise BadSetting unless `task` meets `settings.required_task`."""
    interfaces, description = settings.required_task
    if not isinstance(task, interfaces):
        raise BadSetting(
            "kind", f"learner '{settings.kind}' needs {description}. Remove `learner`, or change the task."
        )
