"""A node's position in the network topology, and the checks that it applies to handshakes and messages."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from squall_core.node.base import Message
from squall_core.node.proxy_routing import ProxyRouter
from squall_protos.wire_pb2 import HandshakeRequest
from squall_runtime.rpc import transport

MAX_CLOCK_SECONDS = 1e9


@dataclass(frozen=True)
class EndpointConfig:
    name: str
    listen_address: str | None
    """None if the node has no clients."""
    server_addresses: Mapping[str, str]
    """The HOST:PORT of each peer that this node connects to. It is empty if only the monitor can supply it."""
    clients: Collection[str]
    """The peers that may connect to this node."""
    router: ProxyRouter
    dependencies: Collection[str]
    """The node stops if all of these peers stay disconnected."""
    required_clients: Collection[str]
    """For the monitor: the clients that must connect before the run starts."""
    config_fingerprint: Mapping[str, str]
    """The experiment as dotted keys and JSON values. Both ends of a connection must have the same."""
    credentials: transport.Credentials
    run_id: str = ""
    """If the experiment has a `hosts` section, the monitor's random run ID, which excludes nodes of other runs."""
    experiment_yaml: str = ""
    """For the monitor of such a run: the experiment, which it sends in response to a discovery request."""

    def validate_handshake(self, peer: str, request: HandshakeRequest) -> str:
        """Return the reason to reject `request` from `peer`, or an empty string if it is valid."""
        if peer not in self.clients and request.discovery_only:
            return f"this experiment has no {peer}."
        if request.discovery_only or bool(request.run_id) != bool(self.run_id):
            return "only one of the two nodes has a `hosts` section. Add it to the experiment of every node."
        local, remote = self.config_fingerprint, request.config_fingerprint
        if differences := [
            f"{key} is {remote.get(key, 'unset')[:80]} for {peer} but {local.get(key, 'unset')[:80]} for {self.name}"
            for key in sorted({*local, *remote})
            if local.get(key) != remote.get(key)
        ]:
            return f"the experiments differ: {'; '.join(differences[:3])}. Start all nodes from the same file."
        if peer not in self.clients:
            return f"{peer} has no link to {self.name} in this experiment. Check --peer."
        if not 0 <= request.clock_seconds < MAX_CLOCK_SECONDS:
            return f"{peer} sent clock_seconds={request.clock_seconds}; expected 0 to {MAX_CLOCK_SECONDS:g}."
        return ""

    def is_authorized(self, peer: str, message: Message) -> bool:
        """Return whether `message` may arrive from `peer`. Only a link's proxy may act for its sender or receiver."""
        proxy = self.router.find_proxy(message.sender, message.receiver)
        return peer in (message.sender, proxy) and self.name in (message.receiver, proxy)
