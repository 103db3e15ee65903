"""The nodes of a run, and the gRPC connections between them.

Every run has agents and a monitor, which collects metrics and checkpoints. It may also have a world (the shared
multi-agent environment), a parameter server, and proxies, which relay the exchange's messages and emulate its links.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from squall_core.graphs import Graph
from squall_core.interfaces.node_spec import NodeSpec
from squall_core.node.names import MONITOR, SERVER, WORLD, format_agent_name, parse_agent_index
from squall_core.node.proxy_routing import ProxyRouter


@dataclass(frozen=True)
class Topology:
    graph: Graph
    """The logical links between the agents and the parameter server."""
    has_world: bool
    proxies: tuple[str, ...]
    exchange_nodes: Sequence[NodeSpec]
    """The parameter server if there is one, then the agents."""

    @property
    def has_proxy(self) -> bool:
        return bool(self.proxies)

    @cached_property
    def agents(self) -> list[str]:
        return [format_agent_name(index) for index in range(self.graph.agents)]

    @cached_property
    def nodes(self) -> list[str]:
        """The names of all nodes, starting with the monitor."""
        return [MONITOR, *[WORLD] * self.has_world, *self.proxies, *(spec.name for spec in self.exchange_nodes)]

    @cached_property
    def router(self) -> ProxyRouter:
        return ProxyRouter([*self._parameter_servers, *self.agents] * self.has_proxy, self.proxies)

    def list_servers(self, node: str) -> list[str]:
        """Return the nodes that `node` connects to."""
        if node in (MONITOR, WORLD, *self.proxies):
            return [] if node == MONITOR else [MONITOR]
        if node == SERVER:
            return [MONITOR, *self.proxies]
        neighbors = map(format_agent_name, self.graph.out_neighbours[parse_agent_index(node)])
        return [MONITOR, *[WORLD] * self.has_world, *(self.proxies or neighbors)]

    def list_clients(self, node: str) -> list[str]:
        """Return the nodes that connect to `node`."""
        if node in (MONITOR, WORLD):
            return self.nodes[1:] if node == MONITOR else self.agents
        if node in self.proxies:
            return [*self._parameter_servers, *self.agents]
        senders = map(format_agent_name, self.graph.in_neighbours[parse_agent_index(node)])
        return [] if self.has_proxy else [sender for sender in senders if sender != SERVER]

    def list_dependencies(self, node: str) -> list[str]:
        """Return the peers that `node` depends on. It exits once all of them are disconnected."""
        if node in (MONITOR, WORLD):
            return self.agents if node == WORLD else []
        if node in self.proxies:
            return self._parameter_servers or self.agents
        if node == SERVER:
            return list(self.proxies or self.agents)
        if self._parameter_servers:
            return list(self.proxies or self._parameter_servers)
        return [WORLD] if self.has_world else [MONITOR, *self.list_clients(node)]

    @property
    def _parameter_servers(self) -> list[str]:
        return [SERVER] * self.graph.has_server
