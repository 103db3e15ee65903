"""Manages a node's gRPC streams: connects and reconnects to its servers, accepts its clients, and routes messages.

Every node is a client of the monitor, the node that collects reports and checkpoints. Each stream starts with a
HandshakeRequest and a HandshakeResponse.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import grpc
from google.protobuf.message import DecodeError

from squall_core.errors import BadInput
from squall_core.node.base import Message
from squall_core.node.names import MONITOR
from squall_protos.wire_pb2 import AddressUpdate, Checkpoint, Frame, HandshakeRequest, HandshakeResponse, Share
from squall_runtime.rpc import transport
from squall_runtime.rpc.address_book import AddressBook, resolve_peer_address
from squall_runtime.rpc.connection import Connection, LargeMessageLimiter
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.framing import SendQueue

logger = logging.getLogger("squall")

_BACKOFF_STEP_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 0.5
# How long ALREADY_EXISTS is retried. The peer's keepalive pings detect a dead predecessor of this process sooner.
_DUPLICATE_NODE_TIMEOUT_SECONDS = 30.0
# Writes are batched only for gossip messages (Share) below this size that go through a proxy.
_MAX_BATCHED_MESSAGE_BYTES = 16 << 10


class MessageHandler(Protocol):
    """Receives the messages and the connection events of all streams."""

    def deliver(self, message: Message) -> None: ...

    def on_peer_change(self, peer: str, is_connected: bool) -> None: ...


class HandshakeHandler(Protocol):
    """Supplies and consumes the contents of each stream's handshake."""

    dataset_statistics: bytes

    def get_clock(self) -> float | None:
        """Return the run's clock in seconds, or None if the node has not started."""

    async def handle_request(self, peer: str, request: HandshakeRequest) -> HandshakeResponse:
        """Wait until the client `peer` may join, and return the response."""

    def on_response(self, peer: str, response: HandshakeResponse) -> None: ...

    def load_checkpoint(self, peer: str) -> bytes:
        """Return the checkpoint for a client whose response has `restore_checkpoint` set."""


class ConnectionManager:
    def __init__(self, config: EndpointConfig, message_handler: MessageHandler, handshake: HandshakeHandler) -> None:
        self._config, self._message_handler, self._handshake = config, message_handler, handshake
        self._instance_id, self._address_book = secrets.token_hex(8), AddressBook(config.server_addresses)
        self.outbound = {peer: Connection(peer) for peer in config.server_addresses}
        self.inbound = {peer: Connection(peer) for peer in config.clients}
        self._connection_by_peer = self.inbound | self.outbound
        self._is_closing, self._server = False, None
        self._limiter = LargeMessageLimiter()
        self._final_messages: deque[Message] = deque(maxlen=2)
        """The latest two messages to the monitor. At shutdown they are the final checkpoint and report."""
        self.all_connected = asyncio.Event()
        """Set once every peer has connected at least once."""
        self.may_read = asyncio.Event()
        """Until the caller sets this, only the monitor's stream is read."""
        self.rejection: BadInput | None = None
        """Set if a server has permanently rejected this node."""
        self.is_superseded = False
        """True if the monitor is serving a different run."""

    async def open(self, observed_addresses: Mapping[str, str]) -> None:
        """Start listening and connecting. `observed_addresses` are those that the monitor last reported."""
        config = self._config
        self._address_book.observed.update(observed_addresses)
        if config.listen_address is not None:
            self._server = await transport.start_server(
                config.name, config.listen_address, config.credentials, self._accept_client
            )
            if config.run_id:
                logger.info("listening on %s", config.listen_address)
        for connection in self.outbound.values():
            self._start_connect_loop(connection)

    def update_addresses(self, observed_addresses: Mapping[str, str]) -> None:
        """Reconnect to each server that has moved, since a stream to its old address takes many seconds to time out."""
        previous = dict(self._address_book.observed)
        self._address_book.observed.update(observed_addresses)
        for peer, connection in self.outbound.items():
            has_changed = peer in observed_addresses and observed_addresses[peer] != previous.get(peer)
            # The first address observed for a peer that is already connected is not a move.
            has_moved = has_changed and (peer in previous or not connection.is_connected)
            if has_moved and connection.task and not (self._is_closing or connection.task.done()):
                connection.task.cancel()
                self._start_connect_loop(connection)

    def send(self, message: Message) -> None:
        """Queue `message` for its next hop. If that peer is disconnected it is dropped, unless it is the monitor."""
        proxy = self._config.router.find_proxy(self._config.name, message.receiver)
        connection = self._connection_by_peer[proxy or message.receiver]
        if connection.peer == MONITOR:
            self._final_messages.append(message)
            if type(message.body) is Checkpoint and not connection.is_connected:
                connection.send_queue.discard_type(Checkpoint)  # Only the latest checkpoint matters.
        if not connection.received_close and (connection.is_connected or connection.peer == MONITOR):
            connection.send(message)
            connection.batches_writes = (
                bool(proxy) and type(message.body) is Share and message.size < _MAX_BATCHED_MESSAGE_BYTES
            )

    def list_connections(self) -> list[Connection]:
        return [*self.outbound.values(), *self.inbound.values()]

    async def close(self, may_reconnect: bool, flush_timeout: asyncio.Event) -> None:
        """Flush the send queues until `flush_timeout` is set, and close all streams.

        The flush waits for a disconnected monitor, which may be restarting. `may_reconnect` tells the peers that this
        node was interrupted and may restart.
        """
        self._is_closing = True
        self.may_read.set()
        for connection in self.list_connections():
            connection.enqueue_close(Frame(close=True, may_reconnect=may_reconnect).SerializeToString())
        flushes = [
            asyncio.wait([connection.task])
            for connection in self.list_connections()
            if connection.task and (connection.is_connected or (connection.peer == MONITOR and self._final_messages))
        ]
        tasks: list[asyncio.Future[Any]] = [asyncio.gather(*flushes), asyncio.ensure_future(flush_timeout.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks += [connection.task for connection in self.outbound.values() if connection.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._server is not None:
            await self._server.stop(grace=0.1)
        for connection in self.list_connections():
            if dropped_count := connection.send_queue.dropped_count:
                logger.warning("dropped %d messages to %s: the send queue was full", dropped_count, connection.peer)

    def _start_connect_loop(self, connection: Connection) -> None:
        def log_error(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                logger.error("stopped connecting to %s", connection.peer, exc_info=error)

        connection.task = asyncio.create_task(self._run_connect_loop(connection))
        connection.task.add_done_callback(log_error)

    async def _run_connect_loop(self, connection: Connection) -> None:
        """Open one stream after another with linear backoff, until the connection is finished or rejected."""
        attempt_count = duplicate_count = 0
        while not connection.has_finished:
            if candidates := self._address_book.list_candidates(connection.peer):
                connection.address, attempt_count = candidates[attempt_count % len(candidates)], attempt_count + 1
                code, details = await self._run_client_rpc(connection)
                duplicate_count = duplicate_count + 1 if code == grpc.StatusCode.ALREADY_EXISTS else 0
                is_duplicate = duplicate_count * _MAX_BACKOFF_SECONDS > _DUPLICATE_NODE_TIMEOUT_SECONDS
                if is_duplicate or code == grpc.StatusCode.FAILED_PRECONDITION:
                    self.rejection = BadInput(f"rejected by {connection.peer} at {connection.address}: {details}")
                    return
                if code == grpc.StatusCode.ABORTED and connection.peer == MONITOR:
                    self.is_superseded = True
                    return
                connection.last_error = transport.describe_rpc_error(details)
                if self._is_closing and not connection.has_finished:
                    # Only the status OK confirms that the monitor has read the final messages. Otherwise, resend them.
                    connection.has_finished = connection.peer != MONITOR or code == grpc.StatusCode.OK
                    if not (connection.has_finished or connection.send_queue):
                        for message in self._final_messages:
                            connection.send_queue.put(message)
            if not connection.has_finished:
                await asyncio.sleep(min(max(attempt_count, 1) * _BACKOFF_STEP_SECONDS, _MAX_BACKOFF_SECONDS))

    async def _run_client_rpc(self, connection: Connection) -> tuple[Any, str]:
        """Run one outbound stream from its handshake to its end. Return the gRPC status code and details."""
        config, peer = self._config, connection.peer
        async with transport.create_channel(peer, connection.address, config.credentials) as channel:
            call = transport.open_stream(channel, peer)
            with contextlib.suppress(*transport.STREAM_ERRORS, DecodeError):
                await call.wait_for_connection()  # This can be slow, so the clock is read afterward.
                request = HandshakeRequest(
                    instance_id=self._instance_id,
                    config_fingerprint=config.config_fingerprint,
                    clock_seconds=self._handshake.get_clock(),
                    run_id=config.run_id,
                    dataset_statistics=self._handshake.dataset_statistics if peer == MONITOR else None,
                    listen_address=config.listen_address if peer == MONITOR else None,
                )
                await call.write(Frame(handshake_request=request).SerializeToString())
                connection.last_error = "it is waiting for other nodes"
                if (frame := await call.read()) is not grpc.aio.EOF:
                    self._handshake.on_response(peer, Frame.FromString(frame).handshake_response)
                    await self._run_stream(connection, call, half_close=call.done_writing)
            call.cancel()
            return await call.code(), await call.details()

    async def _accept_client(self, peer: str, context: Any) -> None:
        """Handle one inbound RPC from `peer`: answer a discovery request, or validate the handshake and run it."""
        config, request = self._config, HandshakeRequest()
        with contextlib.suppress(DecodeError):
            if (frame := await context.read()) is not grpc.aio.EOF:
                request = Frame.FromString(frame).handshake_request
        if request.discovery_only and config.experiment_yaml and peer in self.inbound:
            response = HandshakeResponse(run_id=config.run_id, experiment_yaml=config.experiment_yaml)
            await context.write(Frame(handshake_response=response).SerializeToString())
            return
        if request.run_id and config.run_id and request.run_id != config.run_id:
            await context.abort(grpc.StatusCode.ABORTED, "it belongs to a different run")
        if rejection_reason := config.validate_handshake(peer, request):
            logger.warning("rejected %s: %s", peer, rejection_reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, rejection_reason)
        connection = self.inbound[peer]
        if connection.task and connection.instance_id != request.instance_id:
            # A restarted peer can connect before its old stream has timed out. It retries on ALREADY_EXISTS.
            may_be_restart = config.run_id or self._handshake.get_clock() is not None
            await context.abort(
                grpc.StatusCode.ALREADY_EXISTS if may_be_restart else grpc.StatusCode.FAILED_PRECONDITION,
                f"another process has already joined as {peer}. Give each agent a distinct --id.",
            )
        if (stale_task := connection.task) is not None:
            stale_task.cancel()
            await asyncio.wait([stale_task])
        connection.instance_id, connection.task = request.instance_id, asyncio.current_task()
        try:
            response = await self._handshake.handle_request(peer, request)
            if response.restore_checkpoint:
                connection.send_queue = SendQueue()  # The checkpoint must be the first message.
                connection.send_queue.put(Message(MONITOR, peer, Checkpoint(), self._handshake.load_checkpoint(peer)))
            if config.experiment_yaml:  # Only the monitor of an experiment with a `hosts` section has it.
                self._broadcast_address(connection, resolve_peer_address(context.peer(), request.listen_address))
            with contextlib.suppress(*transport.STREAM_ERRORS):
                await context.write(Frame(handshake_response=response).SerializeToString())
                await self._run_stream(connection, context, half_close=None)
        finally:
            connection.task = None

    def _broadcast_address(self, client: Connection, address: str | None) -> None:
        """Send the `address` of a new `client` to the other clients if it changed, and all addresses to `client`."""
        observed = self._address_book.observed
        if address and address != observed.get(client.peer):
            observed[client.peer] = address
            for connection in self.inbound.values():
                if connection.task and connection is not client:
                    connection.send(Message(MONITOR, connection.peer, AddressUpdate(by_node={client.peer: address})))
        client.send_queue.put(Message(MONITOR, client.peer, AddressUpdate(by_node=observed)))

    async def _run_stream(self, connection: Connection, stream: Any, half_close: Callable[[], Any] | None) -> None:
        """Exchange messages until `stream` ends. Only the client initiates the end, so that no message is cut off."""

        def deliver_if_authorized(message: Message) -> None:
            if self._config.is_authorized(connection.peer, message):
                self._message_handler.deliver(message)

        connection.is_connected = connection.has_connected = True
        connection.received_close = connection.has_finished = False
        self._message_handler.on_peer_change(connection.peer, True)
        if all(other.has_connected for other in self.list_connections()):
            self.all_connected.set()
        writer = asyncio.create_task(connection.write_stream(stream, half_close))
        try:
            if connection.peer != MONITOR:  # The monitor may send a checkpoint that the node needs in order to start.
                await self.may_read.wait()
            await connection.read_stream(stream, self._limiter, deliver_if_authorized)
        except (ValueError, DecodeError) as error:
            logger.warning("closed the stream from %s: %s", connection.peer, error)
        finally:
            writer.cancel()
            connection.is_connected = connection.received_close = False
            connection.disconnected_at = time.monotonic()
            self._message_handler.on_peer_change(connection.peer, False)
