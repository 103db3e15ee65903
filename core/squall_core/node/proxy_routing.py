"""The assignment of links to proxies, the nodes that forward messages and emulate the network."""

from collections.abc import Sequence

from squall_core.node.names import SERVER, parse_agent_index


class ProxyRouter:
    """Assigns agents to proxies round-robin.

    A message goes through its sender's proxy, or through its receiver's if the sender is the server.
    """

    def __init__(self, nodes: Sequence[str], proxies: Sequence[str]) -> None:
        """`nodes` names the nodes that reach one another only through `proxies`."""
        self._proxy_by_node = {node: proxies[parse_agent_index(node) % len(proxies)] for node in nodes}

    def find_proxy(self, sender: str, receiver: str) -> str | None:
        """Return the proxy for messages from `sender` to `receiver`, or None if they are sent directly."""
        if sender in self._proxy_by_node and receiver in self._proxy_by_node:
            return self._proxy_by_node[receiver if sender == SERVER else sender]
        return None
