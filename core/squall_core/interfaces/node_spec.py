"""The types with which an exchange, the protocol that combines the agents' updates, declares and builds its nodes.

Planning validates an experiment, resolves its defaults and collects a NodeSpec for each node. Each process then
builds only the nodes that it runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from squall_core.config.stop_criteria import StopCriteria
from squall_core.graphs import Edge, Graph
from squall_core.interfaces.learner import LearnerSettings, LearnerTraits
from squall_core.interfaces.task import Task
from squall_core.node.base import Node
from squall_core.node.reporting import ReportingOptions
from squall_core.wireless.fading import RadioSettings

AGENT_ROLE = "agent"


@dataclass(frozen=True)
class PlanningContext:
    """The other sections of the experiment, for resolving an exchange's settings and listing its nodes."""

    task: Task
    learner: LearnerSettings
    traits: LearnerTraits
    requested_agent_count: int | None
    """The experiment's `agents` key. In split learning it counts all stages, and can exceed `task.agents`."""
    stop_criteria: StopCriteria


@dataclass(frozen=True)
class BuildContext:
    """The resolved experiment, from which nodes are built. It is the argument of `NodeSpec.build`."""

    task: Task
    learner: LearnerSettings
    traits: LearnerTraits
    seed: int
    graph: Graph
    speeds: Sequence[float]
    """Each agent's relative compute speed."""
    period: float
    """The mean time between two local updates at speed 1, in seconds."""
    mean_intervals: Sequence[float]
    """Each agent's mean time between local updates, in seconds."""
    relative_rates: Sequence[float]
    """Each agent's update rate, divided by the mean rate of all agents."""
    step_lasts_period: bool
    """If true, a local update takes the whole interval to the next one in virtual time."""
    holds_actions: bool
    """If true, an agent repeats its last action until its next local update."""
    server_saves_model: bool
    """True if a parameter server saves the run's model, and false if each agent saves its own."""
    expected_seconds: float
    """The estimated duration of the run."""
    stop_criteria: StopCriteria
    radios: Sequence[RadioSettings]
    """One entry per agent if the uplink is analog, and otherwise empty."""
    max_fault_seconds: float
    """The duration of the longest temporary fault in `faults`, by which timeouts are extended. It may be infinite."""
    reporting: ReportingOptions
    negotiated: Any
    """The result of `NegotiatesPlan.negotiate`, or None."""
    get_link_costs: Callable[[Edge], tuple[float, float]]
    """Returns a link's mean delay in seconds and its rate in bytes per second."""
    get_agent_stop_criteria: Callable[[int], StopCriteria]
    """Returns the stop criteria that an agent enforces itself, given its index."""
    get_server_stop_criteria: Callable[[int], StopCriteria]
    """Returns the stop criteria of a server, given the number of agents that it serves."""
    build_agent: Callable[[int], Node]
    """Builds the standard agent node, which runs a learner and an Exchange, given the agent's index."""


@dataclass(frozen=True)
class NodeSpec:
    """The declaration of one node."""

    name: str
    role: str
    """The node's function, such as "agent", "server" or "practice"."""
    build: Callable[[BuildContext], Node]
    is_required: bool = False
    """True for a node that serves the agents: losing it fails the run, and it is stopped after them."""
    holds_model_partition: bool = False
    """True if the run's model is the union of all nodes' arrays."""
    edges: Sequence[Edge] = ()
    """The links that this node adds to the exchange's graph."""


@runtime_checkable
class NegotiatesPlan(Protocol):
    """Exchange settings with decisions that all nodes must agree on, such as where to split a model.

    The monitor, the node that coordinates the run, makes them once after the dataset's schema is known.
    """

    def negotiate(self, context: BuildContext, timer: Callable[[], float] | None) -> Any:
        """Return the decisions as JSON-serializable data, or raise BadSetting.

        `timer` returns wall-clock seconds for profiling. It is None in the simulator.
        """

    def format_notes(self, negotiated: Any) -> list[str]:
        """Return lines that describe the result of `negotiate`, for the run's summary."""
