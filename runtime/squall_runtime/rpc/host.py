"""The gRPC host: an asyncio event loop that runs one node in real time.

A node is a state machine whose handlers return effects. The host turns these into network writes, timers, and jobs on
a worker thread, and calls the handlers with the resulting events.
"""

import asyncio
import contextlib
import logging
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from squall_core.errors import format_error
from squall_core.node.base import Effects, Finish, Message, Node, Record, RunJob, SetTimer
from squall_core.node.names import MONITOR
from squall_protos import wire_pb2 as wire
from squall_runtime.rpc.connection_manager import ConnectionManager
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.handshake import (
    ClientHandshake,
    Handshake,
    MonitorHandshake,
    NodeBootstrap,
    NodeStateStore,
    RunStore,
)
from squall_runtime.rpc.log_throttle import LogThrottle

logger = logging.getLogger("squall")

_WATCHDOG_INTERVAL_SECONDS = 0.25
_PEER_CONNECT_TIMEOUT_SECONDS, _PEERS_FINISHED_TIMEOUT_SECONDS = 2.0, 5.0
# A job cannot be interrupted, so it is abandoned if it is still running this long after a signal or a failure.
_ABORT_TIMEOUT_SECONDS = 6.0
# Timeouts for flushing the send queues at exit. After a successful run, they may hold a large model for a slow link.
_FLUSH_TIMEOUT_SECONDS, _ABORT_FLUSH_TIMEOUT_SECONDS = 600.0, 3.0


@dataclass(frozen=True)
class HostOptions:
    wait_seconds: float = 120.0
    """The timeout for the other nodes to connect at the start, and for a required peer to reconnect."""
    exit_on_stdin_close: bool = False
    """If true, the node stops when stdin closes, which is how it detects that its launcher was killed."""
    heartbeat_file: Path | None = None
    """Touched periodically while the event loop is alive, for a container's health check."""


class RestartRequiredError(Exception):
    """The node's local state is obsolete, because the run was interrupted or the monitor started a different one."""


def run_node(
    bootstrap: NodeBootstrap,
    config: EndpointConfig,
    options: HostOptions,
    run_store: RunStore | None = None,
    state_store: NodeStateStore | None = None,
) -> Finish:
    """Run a node until it finishes. Pass `run_store` for the monitor, and optionally `state_store` for other nodes.

    Raise BadInput if the node cannot listen or a peer rejects it. With `state_store`, may raise RestartRequiredError.
    """

    async def run_host() -> Finish:
        return await _Host(bootstrap, config, options, run_store, state_store).run()

    # epoll rounds timeouts up to whole milliseconds, which would lengthen every emulated delay. select() does not.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        return runner.run(run_host())


class _Host:
    _node: Node
    _handshake: Handshake

    def __init__(
        self,
        bootstrap: NodeBootstrap,
        config: EndpointConfig,
        options: HostOptions,
        run_store: RunStore | None,
        state_store: NodeStateStore | None,
    ) -> None:
        self._config, self._options, self._run_store, self._state_store = config, options, run_store, state_store
        self._loop = asyncio.get_running_loop()
        self._result: asyncio.Future[Finish] = self._loop.create_future()
        if run_store is not None:
            self._handshake = MonitorHandshake(
                bootstrap, self._result, bool(config.run_id), run_store, config.required_clients
            )
        else:
            self._handshake = ClientHandshake(bootstrap, self._result, bool(config.run_id))
            if state_store is not None and (recovered_state := state_store.recover_state()):
                self._handshake.resume_from(recovered_state)
        self._connections = ConnectionManager(config, self, self._handshake)
        self._executor = ThreadPoolExecutor(1)
        self._has_started = self._received_signal = False
        self._flush_timeout = asyncio.Event()
        self._messages_before_start: list[Message] = []
        self._lost_peers: set[str] = set()

    async def run(self) -> Finish:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(signal_number, self._on_signal)
        if self._options.exit_on_stdin_close:
            self._loop.add_reader(sys.stdin, self._on_stdin_readable)
        await self._connections.open(self._state_store.addresses if self._state_store else {})
        tasks, status = (
            [asyncio.create_task(self._start_node()), asyncio.create_task(self._run_watchdog())],
            wire.FAILED,
        )
        try:
            status = (finish := await self._result).status
        finally:
            for task in tasks:
                task.cancel()
            await self._close_connections(status)
        if self._state_store is None:
            return finish
        if self._received_signal:
            return Finish(wire.INTERRUPTED)  # Even if the node finished, the monitor may not have its final report.
        if self._connections.is_superseded:
            raise RestartRequiredError("the monitor has started a different run")
        if status == wire.INTERRUPTED:
            raise RestartRequiredError("the run was interrupted")
        return finish

    def deliver(self, message: Message) -> None:
        if message.sender == MONITOR and type(message.body) is wire.AddressUpdate:
            self._connections.update_addresses(message.body.by_node)
            if self._state_store is not None:
                self._state_store.record_addresses(message.body.by_node)
        elif self._has_started:
            self._dispatch_event(self._node.on_message, message)
        elif type(message.body) is wire.Checkpoint and not (self._handshake.may_start.is_set() or self._result.done()):
            self._handshake.on_checkpoint(message.payload)
        else:
            self._messages_before_start.append(message)

    def on_peer_change(self, peer: str, is_connected: bool) -> None:
        if self._has_started:
            self._dispatch_event(lambda now, _: self._node.on_peer_change(now, peer, is_connected), None)

    async def _close_connections(self, status: wire.Status) -> None:
        timeout_seconds = _ABORT_FLUSH_TIMEOUT_SECONDS
        if status == wire.FINISHED and not self._received_signal:
            timeout_seconds = max(_FLUSH_TIMEOUT_SECONDS, self._options.wait_seconds if self._state_store else 0)
            if self._state_store is not None and not self._connections.outbound[MONITOR].is_connected:
                logger.info("finished; waiting for the monitor, to send it the final model")
        self._loop.call_later(timeout_seconds, self._flush_timeout.set)
        await self._connections.close(
            may_reconnect=status == wire.INTERRUPTED and self._run_store is None, flush_timeout=self._flush_timeout
        )
        self._executor.shutdown(wait=False)

    async def _start_node(self) -> None:
        await self._handshake.may_start.wait()
        with contextlib.suppress(TimeoutError):  # After a restart, some peers may be down.
            await asyncio.wait_for(self._connections.all_connected.wait(), _PEER_CONNECT_TIMEOUT_SECONDS)
        self._node, self._has_started, self._handshake.is_running = self._handshake.node, True, True
        self._dispatch_event(self._on_start, None)
        for connection in self._connections.list_connections():
            self.on_peer_change(connection.peer, connection.is_connected)
        for message in self._messages_before_start:
            self.deliver(message)
        self._connections.may_read.set()

    def _on_start(self, now: float, _: None) -> Effects:
        if self._state_store is not None:
            self._state_store.record_start(now, self._handshake.shared_metadata)
        if self._config.run_id:
            logger.info("%s the run at %.0f s", "rejoined" if self._node.is_restarted else "joined", now)
        return self._node.on_start(now)

    def _dispatch_event(self, handler: Callable[[float, Any], Effects], argument: Any) -> None:
        """Call `handler(now, argument)` and execute its effects. An exception fails the node."""
        if self._result.done():
            return
        now = self._handshake.get_time()
        try:
            self._execute_effects(handler(now, argument))
        except Exception as error:
            self._execute_effects(self._node.on_failure(now, format_error(error)))

    def _execute_effects(self, effects: Effects) -> None:
        for effect in effects:
            if type(effect) is Message:
                if self._state_store is not None and type(effect.body) is wire.Checkpoint:
                    self._state_store.save_checkpoint(effect.payload)
                self._connections.send(effect)
            elif type(effect) is SetTimer:
                self._loop.call_at(
                    self._handshake.clock_origin + effect.at, self._dispatch_event, self._node.on_timer, effect.token
                )
            elif type(effect) is RunJob and effect.runs_inline:
                self._loop.call_soon(self._dispatch_event, self._complete_job, effect.job)
            elif type(effect) is RunJob:
                self._executor.submit(effect.job).add_done_callback(self._on_future_done)
            elif type(effect) is Record and self._run_store is not None:
                self._run_store.record(effect.value)
            elif type(effect) is Finish:
                self._result.set_result(effect)
                return

    def _on_future_done(self, future: Future[Any]) -> None:
        """Pass a completed job from the worker thread to the event loop."""
        if not self._result.done():
            self._loop.call_soon_threadsafe(self._dispatch_event, self._complete_job, future.result)

    def _complete_job(self, now: float, get_result: Callable[[], Any]) -> Effects:
        return self._node.on_job_done(now, get_result())

    def _on_signal(self) -> None:
        self._received_signal = True
        self._stop_node(wire.INTERRUPTED)

    def _on_stdin_readable(self) -> None:
        if not os.read(sys.stdin.fileno(), 4096):
            self._loop.remove_reader(sys.stdin)
            self._stop_node(wire.INTERRUPTED)

    def _stop_node(self, status: wire.Status, reason: str = "") -> None:
        """Ask the node to stop. If it has already finished, shorten the flush of the send queues."""
        if self._result.done():
            self._loop.call_later(_ABORT_FLUSH_TIMEOUT_SECONDS, self._flush_timeout.set)
        elif not self._has_started:
            self._abort_node(status, reason)
        else:
            self._dispatch_event(lambda now, _: self._node.on_stop(now, status, reason), None)
            if status != wire.FINISHED:
                self._loop.call_later(_ABORT_TIMEOUT_SECONDS, self._abort_node, status, reason)

    def _abort_node(self, status: wire.Status, reason: str) -> None:
        """Set the result without waiting for the node, which then sends no final report."""
        if not self._result.done():
            self._result.set_result(Finish(status, reason))

    async def _run_watchdog(self) -> None:
        """Touch the heartbeat file, and stop the node if it is rejected or its peers time out."""
        started_at, log_throttle, timeout_seconds = time.monotonic(), LogThrottle(), self._options.wait_seconds
        while not self._result.done():
            now = time.monotonic()
            if self._options.heartbeat_file is not None:
                self._options.heartbeat_file.touch()
            if self._connections.rejection is not None:
                self._result.set_exception(self._connections.rejection)
            elif self._connections.is_superseded:
                self._stop_node(wire.INTERRUPTED)
            elif self._has_started:
                self._stop_if_peers_disconnected(now)
                self._log_connection_changes()
            elif now - started_at >= timeout_seconds:
                self._stop_node(wire.FAILED, f"timed out after {timeout_seconds:g} s {self._describe_missing_peers()}")
            elif log_throttle.should_log():
                logger.info("%s", self._describe_missing_peers())
            await asyncio.sleep(_WATCHDOG_INTERVAL_SECONDS)

    def _describe_missing_peers(self) -> str:
        clients = [peer for peer in self._config.required_clients if self._connections.inbound[peer].task is None]
        servers = [
            f"{peer} at {connection.address or 'an unknown address'} ({connection.last_error or 'no response'})"
            for peer, connection in self._connections.outbound.items()
            if not connection.is_connected
        ]
        return f"waiting for {', '.join(clients + servers)}"

    def _log_connection_changes(self) -> None:
        """Log lost and reconnected peers, in a run with a `hosts` section."""
        lost_peers = {
            connection.peer
            for connection in (self._connections.list_connections() if self._config.run_id else ())
            if connection.has_connected and not (connection.is_connected or connection.has_finished)
        }
        for peer in sorted(lost_peers ^ self._lost_peers):
            logger.info("lost the connection to %s" if peer in lost_peers else "%s reconnected", peer)
        self._lost_peers = lost_peers

    def _stop_if_peers_disconnected(self, now: float) -> None:
        """Stop if all the node's dependencies stay disconnected, or if the monitor has finished.

        This prevents an orphaned process when a stop request is lost or the peers are killed.
        """
        connections = self._connections.list_connections()
        dependencies = [connection for connection in connections if connection.peer in self._config.dependencies]
        monitor = [connection for connection in connections if connection.peer == MONITOR and connection.has_finished]
        for group in (dependencies, monitor):
            if group and not any(connection.is_connected for connection in group):
                disconnected_seconds = now - max(connection.disconnected_at for connection in group)
                lost_peers = ", ".join(sorted({connection.peer for connection in group if not connection.has_finished}))
                if not lost_peers and disconnected_seconds > _PEERS_FINISHED_TIMEOUT_SECONDS:
                    self._stop_node(wire.FINISHED)
                elif disconnected_seconds > self._options.wait_seconds:
                    self._stop_node(
                        wire.FAILED, f"lost the connection to {lost_peers}; {self._describe_missing_peers()}"
                    )
