"""The `idle` learner, for distributed averaging: each agent contributes a constant vector and trains nothing."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from squall_core.arrays import Floats
from squall_core.interfaces.learner import Learner, LearnerSettings, Shared, Snapshot, TaskRequirement, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_envs.average import REPORTED_ENTRY_COUNT
from squall_protos.wire_pb2 import Step


@runtime_checkable
class VectorSource(Protocol):
    """A task that gives each agent a vector of length `size`."""

    size: int

    def vector(self, agent: int) -> Floats: ...


class ConstantLearner(Learner):
    """Supplies the agent's vector to the exchange, whose result converges to the mean over the agents."""

    runs_inline = True

    def __init__(self, task: VectorSource, agent: int) -> None:
        self.constant_input = task.vector(agent)
        self.layout = Layout({"values": Segment((task.size,))})

    def initial(self) -> Floats:
        return self.constant_input

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        # Gossip starts from `initial`, so it needs no change. A server averages the agents' offsets from its values.
        return Update(self.constant_input - shared.values if shared.is_from_server else None, weight=1.0)

    def snapshot(self, values: Floats) -> Snapshot:
        return Snapshot({"estimate": float(values[0])}, {"estimates": values[:REPORTED_ENTRY_COUNT]})


class ConstantLearnerSettings(LearnerSettings):
    """No training: each agent contributes its constant vector of the `average` task."""

    required_task = TaskRequirement((VectorSource,), "the task 'average'")

    def build(self, task: VectorSource, agent: int, seed: int) -> Learner:
        return ConstantLearner(task, agent)
