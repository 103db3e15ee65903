"""Directed communication graphs, and the built-in topologies for gossip."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from squall_core.config.settings import ComponentSettings
from squall_core.errors import BadSetting
from squall_core.node.names import SERVER_INDEX

Edge = tuple[int, int]
"""(sender, receiver), as agent indices or SERVER_INDEX."""
MAX_EDGES = 200_000


@dataclass(frozen=True)
class Graph:
    """A directed graph on the agents 0 to `agents` - 1, and optionally the parameter server.

    The server's vertex is SERVER_INDEX, -1, which indexes the last entry of the adjacency lists.
    """

    agents: int
    """The number of agents, not counting the server."""
    edges: tuple[Edge, ...]
    """The sorted (sender, receiver) pairs, without duplicates or self-loops."""

    def __hash__(self) -> int:
        # Constant time, because the graph is a cache key in every `find_component` call.
        return hash((self.agents, len(self.edges)))

    @classmethod
    def from_edges(cls, agent_count: int, edges: Iterable[Edge]) -> "Graph":
        """Return the graph with `edges`, ignoring their order, duplicates and self-loops."""
        unique_edges = {(int(sender), int(receiver)) for sender, receiver in edges if sender != receiver}
        return cls(agent_count, tuple(sorted(unique_edges)))

    @classmethod
    def build_star(cls, agent_count: int) -> "Graph":
        """Return the graph that links each agent to the server in both directions."""
        return cls.from_edges(agent_count, ((agent, SERVER_INDEX) for agent in range(agent_count))).to_undirected()

    @cached_property
    def has_server(self) -> bool:
        return any(sender == SERVER_INDEX for sender, _ in self.edges)

    @cached_property
    def out_neighbours(self) -> list[list[int]]:
        """For each vertex, the sorted vertices that it sends to."""
        neighbors: list[list[int]] = [[] for _ in range(self.agents + self.has_server)]
        for sender, receiver in self.edges:
            neighbors[sender].append(receiver)
        return neighbors

    @cached_property
    def in_neighbours(self) -> list[list[int]]:
        """For each vertex, the sorted vertices that it receives from."""
        return self.reverse().out_neighbours

    def reverse(self) -> "Graph":
        """Return a copy with the direction of every edge reversed."""
        return Graph.from_edges(self.agents, ((receiver, sender) for sender, receiver in self.edges))

    def to_undirected(self) -> "Graph":
        """Return a copy with every edge in both directions."""
        return Graph.from_edges(self.agents, self.edges + self.reverse().edges)

    def find_component(self, agent: int, failed_edges: frozenset[Edge]) -> frozenset[int]:
        """Return the strongly connected component of `agent` in the graph without `failed_edges`."""
        return next(component for component in _compute_components(self, failed_edges) if agent in component)

    def find_unreachable_pair(self, agents: Sequence[int]) -> Edge | None:
        """Return a pair (source, target) of `agents` with no path from source to target, or None if there is none."""
        import networkx  # Imported lazily: it takes 20 MB, and a built-in topology needs no check.

        graph = networkx.DiGraph(self.edges)
        graph.add_nodes_from(range(self.agents))
        root, other_agents = agents[0], set(agents[1:])
        if targets := other_agents - networkx.descendants(graph, root):
            return root, min(targets)
        if sources := other_agents - networkx.ancestors(graph, root):
            return min(sources), root
        return None


@lru_cache(64)
def _compute_components(graph: Graph, failed_edges: frozenset[Edge]) -> list[frozenset[int]]:
    import networkx

    subgraph = networkx.DiGraph(edge for edge in graph.edges if edge not in failed_edges)
    subgraph.add_nodes_from(range(graph.agents))
    return list(map(frozenset, networkx.strongly_connected_components(subgraph)))


def _list_circulant_edges(agent_count: int, offsets: Iterable[int]) -> list[Edge]:
    """Return an edge from each agent i to (i + offset) mod `agent_count`, for each of the `offsets`."""
    return [(agent, (agent + offset) % agent_count) for offset in offsets for agent in range(agent_count)]


class GraphSettings(ComponentSettings):
    """The base class of `exchange.graph`: a topology that defines a graph for any number of agents."""

    @abstractmethod
    def edges(self, agent_count: int, generator: np.random.Generator) -> Iterable[Edge]:
        """Return the (sender, receiver) pairs of a strongly connected graph on the agents 0 to `agent_count` - 1."""

    def metrics(self, graph: Graph, agent: int) -> dict[str, float]:
        """Return constant metrics of `agent`'s position in `graph`, to record with that agent's other metrics."""
        return {}


class RingGraph(GraphSettings):
    """A directed cycle: agent i sends to agent i + 1."""

    def edges(self, agent_count: int, generator: np.random.Generator) -> list[Edge]:
        return _list_circulant_edges(agent_count, [1])


class ExponentialGraph(GraphSettings):
    """Agent i sends to i + 1, i + 2, i + 4, ... Paths are short, and no single failed agent disconnects the rest."""

    def edges(self, agent_count: int, generator: np.random.Generator) -> list[Edge]:
        return _list_circulant_edges(agent_count, (2**power for power in range((agent_count - 1).bit_length())))


class CompleteGraph(GraphSettings):
    """Every agent sends to every other agent."""

    def edges(self, agent_count: int, generator: np.random.Generator) -> list[Edge]:
        if agent_count * (agent_count - 1) > MAX_EDGES:
            raise BadSetting(
                "", f"a complete graph of {agent_count:,} agents has more than {MAX_EDGES:,} edges. Use 'exponential'."
            )
        return _list_circulant_edges(agent_count, range(1, agent_count))


class RandomGraph(GraphSettings):
    """Each agent sends to its next two successors on a shuffled ring, and to one random agent.

    The second successor keeps the graph strongly connected if any one agent fails.
    """

    def edges(self, agent_count: int, generator: np.random.Generator) -> list[Edge]:
        order = generator.permutation(agent_count)
        ring = [(order[sender], order[receiver]) for sender, receiver in _list_circulant_edges(agent_count, [1, 2])]
        return ring + list(enumerate(generator.integers(agent_count, size=agent_count).tolist()))


GRAPHS = {
    "exponential": f"{__name__}:{ExponentialGraph.__name__}",
    "ring": f"{__name__}:{RingGraph.__name__}",
    "complete": f"{__name__}:{CompleteGraph.__name__}",
    "random": f"{__name__}:{RandomGraph.__name__}",
}
"""The `module:attribute` reference of each built-in kind of graph."""
