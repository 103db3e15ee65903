"""The base classes of the `exchange` section, which selects the protocol by which agents combine their updates."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Literal, Self

import numpy as np

from squall_core.config.settings import ComponentSettings
from squall_core.config.units import Duration, Probability
from squall_core.graphs import Edge, Graph
from squall_core.interfaces.exchange import Exchange, Seat
from squall_core.interfaces.node_spec import AGENT_ROLE, BuildContext, NodeSpec, PlanningContext
from squall_core.node.base import Node
from squall_core.node.names import SERVER_INDEX, format_agent_name


class BaseExchangeSettings(ComponentSettings):
    """Declares a communication graph and the nodes on it. Subclass it directly only to replace the agent node."""

    public_name = "ExchangeSettings"

    period: Duration | None = None
    """The mean time between two local updates of an agent whose speed is 1. By default, it depends on the task and
    the learner."""

    def count_task_agents(self, agent_count: int | None) -> int | None:
        """Return the agent count to open the task with, given the experiment's `agents` key as `agent_count`."""
        return agent_count

    def resolve_defaults(self, context: PlanningContext) -> Self:
        """Return a copy with the defaults that depend on `context`. Raise BadSetting if the settings conflict."""
        return self

    @abstractmethod
    def connect(self, agent_count: int, generator: np.random.Generator) -> Graph:
        """Return the communication graph. Raise BadSetting if the exchange cannot work on the configured one."""

    def connect_groups(self, groups: Sequence[Sequence[int]], generator: np.random.Generator) -> Graph:
        """Return the union of one `connect` graph per group of agent indices, with no edges between groups."""
        edges: list[Edge] = []
        for members in groups:
            global_indices = [*members, SERVER_INDEX]  # SERVER_INDEX is -1, so it maps to itself.
            group_edges = self.connect(len(members), generator).edges
            edges += [(global_indices[sender], global_indices[receiver]) for sender, receiver in group_edges]
        return Graph.from_edges(sum(map(len, groups)), edges)

    def compute_update_rates(self, speeds: list[float]) -> list[float]:
        """Return each agent's number of local updates per `period`, given the experiment's `speeds`."""
        return speeds

    @abstractmethod
    def list_nodes(self, context: PlanningContext) -> list[NodeSpec]:
        """Return a spec for each node of the graph: the server if there is one, then the agents in order."""


class ExchangeSettings(BaseExchangeSettings):
    """Settings of an exchange that runs beside a learner in each agent. Subclasses implement `connect` and `build`."""

    jitter: Probability = "50%"  # type: ignore[assignment]
    """The maximum deviation of the time between two local updates from its mean, as a fraction of the mean. It applies
    only to `gaps: uniform`."""
    gaps: Literal["uniform", "exponential", "lognormal", "pareto"] = "uniform"
    """The distribution of the time between two local updates."""

    @abstractmethod
    def build(self, seat: Seat) -> Exchange:
        """Build the exchange of the agent `seat.agent`."""

    def get_graph_metrics(self, graph: Graph, agent: int) -> dict[str, float]:
        """Return constant metrics of `agent`'s position in `graph`, to record with that agent's other metrics."""
        return {}

    def list_nodes(self, context: PlanningContext) -> list[NodeSpec]:
        return [
            NodeSpec(format_agent_name(index), AGENT_ROLE, partial(_build_agent, index))
            for index in range(context.task.agents)
        ]


def _build_agent(index: int, context: BuildContext) -> Node:
    return context.build_agent(index)
