"""Creates all gRPC channels and servers. They use mutual TLS, and carry frames as raw bytes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from squall_core.errors import BadInput

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "authority.pem", "certificate.pem", "key.pem"
MAX_FRAME_BYTES = 16 << 20
STREAM_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError)

_COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # Keepalive pings detect a peer that died without closing. gRPC's threads answer them even while Python is busy.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Fix the flow-control window. A growing one would buffer a whole model for each stream that is not being read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 768 << 10),
]
_SERVER_OPTIONS = [
    # With SO_REUSEPORT, a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
]
_CHANNEL_OPTIONS = [
    # An http_proxy variable would redirect even a call to 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # Nodes start in any order, so keep the reconnect backoff short.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
]


@dataclass(frozen=True)
class Credentials:
    """The PEM-encoded CA certificate, node certificate and private key."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, certs_directory: Path, node: str) -> "Credentials":
        """Read the files in `certs_directory/node`. May raise BadInput."""
        try:
            return cls(
                *((certs_directory / node / name).read_bytes() for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE))
            )
        except OSError as error:
            raise BadInput(
                f"{error.filename}: {error.strerror}. "
                "Run `squall certs EXPERIMENT`, and pass its output directory as --certs."
            ) from None


def _format_service_name(node: str) -> str:
    """Return the gRPC service that `node` serves, such as "squall.v1.Agent" for "agent-3"."""
    return f"squall.v1.{node.partition('-')[0].capitalize()}"


def create_channel(node: str, address: str, credentials: Credentials) -> Any:
    """Return a channel to `address`, where the server must present the certificate of `node`."""
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    options = [*_COMMON_OPTIONS, *_CHANNEL_OPTIONS, ("grpc.default_authority", node)]
    # The explicit scheme prevents `address` from naming a Unix socket.
    return grpc.aio.secure_channel(f"dns:///{address}", tls, options)


def open_stream(channel: Any, node: str, timeout_seconds: float | None = None) -> Any:
    return channel.stream_stream(f"/{_format_service_name(node)}/Connect")(timeout=timeout_seconds)


async def start_server(
    node: str, address: str, credentials: Credentials, accept_client: Callable[[str, Any], Awaitable[None]]
) -> Any:
    """Start a server that calls `accept_client` with each client certificate's common name and the RPC's context."""

    async def handle_connect(_: Any, context: Any) -> None:
        await accept_client(context.auth_context()["x509_common_name"][0].decode(), context)

    handler = grpc.method_handlers_generic_handler(
        _format_service_name(node), {"Connect": grpc.stream_stream_rpc_method_handler(handle_connect)}
    )
    server = grpc.aio.server(handlers=[handler], options=_COMMON_OPTIONS + _SERVER_OPTIONS)
    key_pairs = [(credentials.key, credentials.certificate)]
    try:
        server.add_secure_port(
            address, grpc.ssl_server_credentials(key_pairs, credentials.authority, require_client_auth=True)
        )
    except RuntimeError:
        raise BadInput(
            f"cannot listen on {address}: the port is in use, or the address is not local. Pass another with --listen."
        ) from None
    await server.start()
    return server


def describe_rpc_error(details: str) -> str:
    """Return a short description of a failed RPC, given the `details` of its gRPC status."""
    for substring, description in (
        ("refused", "connection refused"),
        ("deadline", "no response"),
        ("resolv", "cannot resolve the host name"),
        ("handshake", "the TLS handshake failed; check the clocks, and use certificates from one `squall certs`"),
    ):
        if substring in details.lower():
            return description
    return details.rpartition("last error: ")[2]
