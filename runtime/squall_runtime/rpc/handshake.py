"""The startup protocol: it builds the node, restores its checkpoint, and synchronizes the run's clock.

Every node connects to the monitor, the node that collects reports and checkpoints, and sends the statistics of its
local dataset. The monitor merges them into the shared metadata that all nodes are built from, and responds with that
and the clock. A node that has restarted also receives its checkpoint.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from squall_core.errors import format_error
from squall_core.node.base import Finish, Node
from squall_core.node.checkpoints import parse_checkpoint
from squall_core.node.names import MONITOR
from squall_protos import wire_pb2 as wire
from squall_runtime.rpc.endpoint_config import MAX_CLOCK_SECONDS

_RESUME_TIMEOUT_SECONDS = 20.0
_MAX_CLOCK_LAG_SECONDS = 2.0


class NodeBootstrap(NamedTuple):
    dataset_statistics: bytes
    """JSON, or empty for a node without a dataset."""
    build_node: Callable[[bytes], Node]
    """Builds the node from the shared metadata."""


@dataclass(frozen=True)
class RunStore:
    """The monitor's access to the run directory."""

    record: Callable[[Any], None]
    """Stores the value of a Record effect."""
    load_checkpoint: Callable[[str], bytes]
    """Returns the named node's latest valid checkpoint, which is empty if there is none."""
    resume_clock: float | None
    """The run's clock in seconds if the run is being resumed, or else None."""
    negotiate: Callable[[Mapping[str, bytes]], bytes]
    """Merges the dataset statistics, by node, into the shared metadata. May raise BadInput."""


class RecoveredState(NamedTuple):
    checkpoint: bytes
    shared_metadata: bytes
    clock_seconds: float
    """Later than the node's previous start, so that sequence numbers derived from the clock keep increasing."""


class NodeStateStore(Protocol):
    """A node's local state directory, from which it can restart while the monitor is unreachable."""

    @property
    def addresses(self) -> Mapping[str, str]: ...

    def recover_state(self) -> RecoveredState | None: ...

    def record_start(self, clock_seconds: float, shared_metadata: bytes, /) -> None: ...

    def record_addresses(self, addresses: Mapping[str, str], /) -> None: ...

    def save_checkpoint(self, checkpoint: bytes | memoryview, /) -> None: ...


class Handshake:
    """One node's startup state. It implements connection_manager.HandshakeHandler."""

    node: Node

    def __init__(self, bootstrap: NodeBootstrap, result: asyncio.Future[Finish], follows_peer_clocks: bool) -> None:
        """`result` is the node's outcome. A startup failure completes it."""
        self.dataset_statistics, self._build_node = bootstrap
        self._result, self._follows_peer_clocks = result, follows_peer_clocks
        self.shared_metadata = b""
        self.clock_origin = 0.0
        """The value of time.monotonic() at which the run's clock was 0."""
        self.is_running = False
        self.may_start = asyncio.Event()
        """Set when `node` is built and restored, and the clock is set."""

    def get_time(self) -> float:
        """Return the run's clock in seconds. It is meaningful once `may_start` is set."""
        return time.monotonic() - self.clock_origin

    def get_clock(self) -> float | None:
        """Return the clock to send to peers, or None if the node is not running."""
        return self.get_time() if self.is_running else None

    async def handle_request(self, peer: str, request: wire.HandshakeRequest) -> wire.HandshakeResponse:
        self._sync_clock(request.clock_seconds)
        return wire.HandshakeResponse(clock_seconds=self.get_clock())

    def on_response(self, peer: str, response: wire.HandshakeResponse) -> None:
        self._sync_clock(response.clock_seconds)

    def load_checkpoint(self, peer: str) -> bytes:
        return b""

    def on_checkpoint(self, checkpoint: bytes | memoryview) -> None:
        """Handle the `checkpoint` that the node must restore before it starts."""

    def _set_clock(self, clock_seconds: float) -> None:
        self.clock_origin = time.monotonic() - clock_seconds

    def _sync_clock(self, peer_clock: float) -> None:
        """Jump forward to `peer_clock` if the local clock lags, as it does after a suspend or a reboot."""
        is_lagging = self.get_time() + _MAX_CLOCK_LAG_SECONDS < peer_clock < MAX_CLOCK_SECONDS
        if self._follows_peer_clocks and self.may_start.is_set() and is_lagging:
            self._set_clock(peer_clock)

    def _try_build_node(self, get_shared_metadata: Callable[[], bytes]) -> bool:
        """Build `node` and return whether it succeeded. An exception is stored in the result."""
        try:
            if not self._result.done():
                self.shared_metadata = get_shared_metadata()
                self.node = self._build_node(self.shared_metadata)
        except Exception as error:
            self._result.set_exception(error)
        return not self._result.done()


class ClientHandshake(Handshake):
    """For every node but the monitor. The node starts from the monitor's response, or from locally recovered state."""

    def resume_from(self, state: RecoveredState) -> None:
        self._set_clock(state.clock_seconds)
        if self._try_build_node(lambda: state.shared_metadata):
            self.is_running = True
            self.on_checkpoint(state.checkpoint)

    def on_response(self, peer: str, response: wire.HandshakeResponse) -> None:
        super().on_response(peer, response)
        if peer == MONITOR and not self.may_start.is_set():
            self._set_clock(response.clock_seconds)
            if self._try_build_node(lambda: response.shared_metadata) and not response.restore_checkpoint:
                self.may_start.set()

    def on_checkpoint(self, checkpoint: bytes | memoryview) -> None:
        try:
            self.node.restore_after_restart(parse_checkpoint(checkpoint).arrays if checkpoint else {})
            self.may_start.set()
        except Exception as error:
            self._result.set_result(
                Finish(wire.FAILED, f"cannot restore the checkpoint: {format_error(error)}", is_unreported=True)
            )


class MonitorHandshake(Handshake):
    """A barrier: the run starts when all required clients have connected, or one that is already running."""

    def __init__(
        self,
        bootstrap: NodeBootstrap,
        result: asyncio.Future[Finish],
        follows_peer_clocks: bool,
        run_store: RunStore,
        required_clients: Collection[str],
    ) -> None:
        super().__init__(bootstrap, result, follows_peer_clocks)
        self._run_store, self._missing_clients = run_store, set(required_clients)
        self._statistics_by_client: dict[str, bytes] = {}
        self._admitted_clients: set[str] = set()

    async def handle_request(self, peer: str, request: wire.HandshakeRequest) -> wire.HandshakeResponse:
        is_resumed, is_peer_running = self._run_store.resume_clock is not None, request.HasField("clock_seconds")
        clock_seconds = max(request.clock_seconds, self._run_store.resume_clock or 0)
        self._statistics_by_client[peer] = request.dataset_statistics
        self._missing_clients.discard(peer)
        if not self._missing_clients or is_peer_running:
            self._start_run(clock_seconds)
        elif is_resumed:  # Some nodes of a resumed run may be permanently lost.
            asyncio.get_running_loop().call_later(_RESUME_TIMEOUT_SECONDS, self._start_run, clock_seconds)
        try:
            await self.may_start.wait()
        finally:
            self._missing_clients.add(peer)  # A client that disconnects while it waits must be awaited again.
        self._sync_clock(request.clock_seconds)
        has_restarted = not is_peer_running and (is_resumed or peer in self._admitted_clients)
        self._admitted_clients.add(peer)
        return wire.HandshakeResponse(
            clock_seconds=self.get_time(), restore_checkpoint=has_restarted, shared_metadata=self.shared_metadata
        )

    def load_checkpoint(self, peer: str) -> bytes:
        return self._run_store.load_checkpoint(peer)

    def _start_run(self, clock_seconds: float) -> None:
        if not self.may_start.is_set() and self._try_build_node(
            lambda: self._run_store.negotiate(self._statistics_by_client)
        ):
            self._set_clock(clock_seconds)
            self.may_start.set()
