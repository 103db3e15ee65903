"""Resolves the address that a node listens on, and the addresses of the peers that it connects to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from squall.config.hosts import get_default_address, is_loopback, resolve_host, validate_address
from squall.planning.plan import Plan
from squall.planning.stored_settings import compute_fingerprint
from squall_core.errors import BadInput, format_suggestion
from squall_core.node.names import MONITOR
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.host import HostOptions
from squall_runtime.rpc.transport import Credentials

_DEFAULT_WAIT_SECONDS = 120.0


@dataclass(frozen=True)
class NodeOptions:
    """The command-line options of a node process."""

    listen: str | None
    peers: Sequence[str]
    """The values of --peer, as NODE=HOST:PORT."""
    wait_seconds: float | None
    state_directory: Path
    exit_on_stdin_close: bool = False
    """True if a launcher started the node. The launcher then prints the progress and the result."""
    is_optional: bool = False
    """True if Compose started the node. It exits at once if the experiment has no such node."""
    heartbeat_file: Path | None = None
    """The file that the node touches periodically, for the container's health check."""

    def to_host_options(self, waits_indefinitely: bool) -> HostOptions:
        default_seconds = math.inf if waits_indefinitely else _DEFAULT_WAIT_SECONDS
        wait_seconds = default_seconds if self.wait_seconds is None else self.wait_seconds
        return HostOptions(wait_seconds, self.exit_on_stdin_close, self.heartbeat_file)


def load_endpoint_config(plan: Plan, node: str, certs_directory: Path, options: NodeOptions) -> EndpointConfig:
    """Return the endpoint configuration of `node`, with the credentials in `certs_directory`/NODE."""
    endpoint = resolve_endpoint_config(plan, node, Credentials.load(certs_directory, node), options)
    if not (options.exit_on_stdin_close or options.is_optional):  # Only manually copied bundles can be mixed up.
        from squall_runtime.rpc.certificates import read_common_name

        if (common_name := read_common_name(bundle := certs_directory / node)) != node:
            raise BadInput(f"{bundle}: the certificate is for {common_name}. Copy the bundle of {node} here.")
    return endpoint


def resolve_endpoint_config(plan: Plan, node: str, credentials: Credentials, options: NodeOptions) -> EndpointConfig:
    """Resolve each address from the command line, then from `hosts`, then from the fixed ports on 127.0.0.1."""
    topology, hosts = plan.topology, plan.experiment.hosts
    peers = [peer for peer in options.peers if not options.is_optional or peer.partition("=")[0] in topology.nodes]
    peer_addresses, clients = parse_peer_addresses(peers, topology.nodes), topology.list_clients(node)

    def resolve_address(peer: str) -> str:
        peer_host = resolve_host(hosts, peer)
        if address := peer_addresses.get(peer) or peer_host.connect_address:
            return address
        if peer == MONITOR:
            return f"127.0.0.1:{peer_host.listen.rpartition(':')[2]}" if peer_host.listen else get_default_address(peer)
        return "" if hosts else get_default_address(peer)  # The monitor supplies an address that is left empty.

    host = resolve_host(hosts, node)
    listen = _validate_address_option(options.listen, "--listen") if options.listen else host.listen
    listen_address = listen or host.address or get_default_address(node)
    is_multi_host = any(address and not is_loopback(address) for address in (host.address, resolve_address(MONITOR)))
    if hosts and is_multi_host and clients and not listen:
        raise BadInput(
            f"{plan.experiment.name}: hosts.{node}.listen: missing. Other machines connect to {node}, but by "
            f"default it listens only on 127.0.0.1. "
            f"Set `listen: 0.0.0.0:{listen_address.rpartition(':')[2]}`, or pass --listen."
        )
    return EndpointConfig(
        name=node,
        listen_address=listen_address if clients else None,
        server_addresses={peer: resolve_address(peer) for peer in topology.list_servers(node)},
        clients=clients,
        router=topology.router,
        dependencies=topology.list_dependencies(node),
        required_clients=clients if node == MONITOR else (),
        config_fingerprint=compute_fingerprint(plan),
        credentials=credentials,
    )


def parse_peer_addresses(peers: Iterable[str], nodes: Sequence[str]) -> dict[str, str]:
    """Parse NODE=HOST:PORT strings into addresses by node name. Raise BadInput if NODE is not in `nodes`."""
    addresses = {}
    for peer in peers:
        name, _, address = peer.partition("=")
        if name not in nodes:
            raise BadInput(f"--peer {peer}: expected NODE=HOST:PORT. {format_suggestion(name, nodes[:20])}")
        addresses[name] = _validate_address_option(address, f"--peer {name}")
    return addresses


def _validate_address_option(address: str, option: str) -> str:
    try:
        return validate_address(address)
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from None
