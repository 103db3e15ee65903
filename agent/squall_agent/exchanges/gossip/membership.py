"""The membership view of fault-tolerant push-sum: which edges are down, and when an agent last restarted.

Only the receiver can detect that an edge is down, but the sender must stop pushing mass along it. Each agent therefore
publishes a versioned list of the in-neighbors that it suspects, and every gossip message carries all known lists.
Agents with equal views are in the same epoch. Any change of the view starts a new epoch, in which push-sum restarts.
"""

import math
from typing import NamedTuple

from google.protobuf.message import DecodeError

from squall_core.graphs import Graph
from squall_protos.wire_pb2 import MembershipView, SuspicionList

_MAX_VERSION = 2**62


class _Suspicion(NamedTuple):
    """One agent's list of suspected in-neighbors. Merging keeps the greater of two, in tuple order."""

    version: int = 0
    """The time of the last change in milliseconds, raised if necessary to exceed the previous version."""
    senders: tuple[int, ...] = ()


class Membership:
    """One agent's view. `serialized_view` identifies the epoch, and `suspected` is this agent's list."""

    def __init__(self, agent: int, graph: Graph, outside_agent_count: int = 0) -> None:
        """`outside_agent_count` agents are in other groups. They count as reachable, as no edge to them is needed."""
        self._agent, self._graph, self._outside_agent_count = agent, graph, outside_agent_count
        self._generation = 0
        """The time of the latest restart of any agent, in milliseconds."""
        self._suspicions: dict[int, _Suspicion] = {}
        self.serialized_view = b""
        self.suspected: frozenset[int] = frozenset()

    @property
    def epoch_started_at(self) -> float:
        """The time of the view's last change, in seconds. It is the same for all agents in the epoch."""
        return max([self._generation, *(suspicion.version for suspicion in self._suspicions.values())]) / 1000

    def compute_reachability(self) -> tuple[int, list[int]]:
        """Return the number of reachable agents, and the out-neighbors to push mass to.

        An agent is reachable if it is in this agent's strongly connected component, without the edges that are down.
        """
        down_edges = frozenset(
            (sender, receiver) for receiver, suspicion in self._suspicions.items() for sender in suspicion.senders
        )
        neighbors = self._graph.out_neighbours[self._agent]
        if not down_edges:
            return self._graph.agents, neighbors
        component = self._graph.find_component(self._agent, down_edges)
        receivers = [agent for agent in neighbors if agent in component and (self._agent, agent) not in down_edges]
        return len(component) + self._outside_agent_count, receivers

    def restart(self, now: float) -> None:
        """Start a new epoch because this agent restarted at `now`."""
        self._generation = math.ceil(1000 * now) + 1
        self._update_view()

    def set_suspected(self, now: float, senders: frozenset[int]) -> None:
        """Replace this agent's list of suspected in-neighbors by `senders`, which starts a new epoch."""
        version = max(self._suspicions.get(self._agent, _Suspicion()).version + 1, math.ceil(1000 * now))
        self._suspicions[self._agent] = _Suspicion(version, tuple(sorted(senders)))
        self._update_view()

    def merge(self, serialized_view: bytes) -> bool:
        """Merge another agent's view into this one. Return False, and change nothing, if it is invalid."""
        try:
            view = MembershipView.FromString(serialized_view)
        except DecodeError:
            return False
        if view.generation > _MAX_VERSION or not all(map(self._is_valid, view.suspicions)):
            return False
        self._generation = max(self._generation, view.generation)
        for entry in view.suspicions:
            received = _Suspicion(entry.version, tuple(entry.suspected_neighbors))
            self._suspicions[entry.agent] = max(self._suspicions.get(entry.agent, received), received)
        self._update_view()
        return True

    def _is_valid(self, entry: SuspicionList) -> bool:
        """Return whether `entry` is in range and lists only in-neighbors of its agent, in order and once each."""
        return (
            entry.agent < self._graph.agents
            and entry.version <= _MAX_VERSION
            and list(entry.suspected_neighbors)
            == [sender for sender in self._graph.in_neighbours[entry.agent] if sender in entry.suspected_neighbors]
        )

    def _update_view(self) -> None:
        """Recompute `serialized_view` and `suspected`. The entries are sorted, so equal views have equal bytes."""
        entries = [
            SuspicionList(agent=agent, version=version, suspected_neighbors=senders)
            for agent, (version, senders) in sorted(self._suspicions.items())
        ]
        self.serialized_view = MembershipView(generation=self._generation, suspicions=entries).SerializeToString()
        self.suspected = frozenset(self._suspicions.get(self._agent, _Suspicion()).senders)
