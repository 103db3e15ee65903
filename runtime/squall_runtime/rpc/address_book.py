"""Tracks peer addresses that can change during a run.

Every node connects to the monitor, which broadcasts the source addresses that it observes. A wrong address is harmless,
because TLS verifies the peer's certificate.
"""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote

from squall_core.node.names import MONITOR


def resolve_peer_address(grpc_peer: str, listen_address: str) -> str | None:
    """Return the address to broadcast for a client of the monitor, or None if the client does not listen.

    `grpc_peer` is gRPC's name for the client's socket, such as "ipv4:10.0.0.5:41234", and `listen_address` is the
    client's HOST:PORT. A result of ":PORT" means the monitor's host.
    """
    listen_host, _, port = listen_address.rpartition(":")
    source_host = unquote(grpc_peer).partition(":")[2].rpartition(":")[0]
    if not (port.isdecimal() and len(port) <= 5 and (source_ip := parse_ip(source_host))):
        return None
    if not source_ip.is_loopback:
        return f"{source_host}:{port}"
    return listen_address if (listen_ip := parse_ip(listen_host)) and not listen_ip.is_unspecified else f":{port}"


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address, or None if it is a name. An IPv6 address may be in brackets."""
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]"))
    return None


class AddressBook:
    def __init__(self, configured: Mapping[str, str]) -> None:
        """`configured` maps each peer to its HOST:PORT, or to an empty string if only the monitor can supply it."""
        self._configured = configured
        self.observed: dict[str, str] = {}
        """The addresses that the monitor has observed, by peer."""

    def list_candidates(self, peer: str) -> list[str]:
        """Return the addresses to try: behind NAT only the configured one works, and after a move only the observed."""
        observed = self.observed.get(peer, "")
        if observed.startswith(":"):
            observed = self._configured[MONITOR].rpartition(":")[0] + observed
        return list(dict.fromkeys(filter(None, (observed, self._configured[peer]))))
