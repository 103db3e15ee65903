"""The connection to one peer: the read and write loops of its gRPC stream, and the state that survives a reconnect."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from squall_core.node.base import Message
from squall_core.node.names import MONITOR
from squall_runtime.rpc.framing import Reassembler, SendQueue
from squall_runtime.rpc.transport import STREAM_ERRORS

_MAX_CONCURRENT_LARGE_MESSAGES, _PERMIT_TIMEOUT_SECONDS = 3, 2.0


class LargeMessageLimiter:
    """Limits the chunked messages that a node receives concurrently. Otherwise it could buffer one model per peer."""

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LARGE_MESSAGES)

    @contextlib.asynccontextmanager
    async def acquire_permit(self) -> AsyncIterator[None]:
        """Hold a permit until exit, or for _PERMIT_TIMEOUT_SECONDS at most, so that a slow sender blocks no others."""
        await self._semaphore.acquire()
        with contextlib.ExitStack() as permit:
            permit.callback(self._semaphore.release)
            permit.callback(asyncio.get_running_loop().call_later(_PERMIT_TIMEOUT_SECONDS, permit.close).cancel)
            yield


class Connection:
    """The state of the link to `peer`, across any number of successive streams.

    Attributes:
        is_connected: A stream is open. `has_connected` stays true after it ends.
        received_close: The peer has sent a close frame on the current stream.
        has_finished: The link was closed for good, so no further stream is expected.
        batches_writes: The write loop pauses after a slow write, so that more messages share the next frame.
        instance_id: For an inbound connection, the random ID of the peer's process.
        address, last_error: For an outbound connection, the address and the outcome of the latest attempt.
        task: The reconnect loop of an outbound connection, or the RPC handler of an inbound one.
    """

    def __init__(self, peer: str) -> None:
        self.peer, self.send_queue = peer, SendQueue()
        self.is_connected = self.has_connected = self.received_close = self.has_finished = self.batches_writes = False
        self.instance_id = self.last_error = self.address = ""
        self.disconnected_at = time.monotonic()
        self.task: asyncio.Task[Any] | None = None
        self._wake_writer, self._close_frame = asyncio.Event(), b""

    def send(self, message: Message) -> None:
        self.send_queue.put(message)
        self._wake_writer.set()

    def enqueue_close(self, close_frame: bytes) -> None:
        """Send `close_frame` after the queued messages, on the current stream and on any later one."""
        self._close_frame = close_frame
        self._wake_writer.set()

    async def read_stream(self, stream: Any, limiter: LargeMessageLimiter, deliver: Callable[[Message], None]) -> None:
        """Call `deliver` with each message until `stream` ends. Raise the errors of `Reassembler.parse_frame`."""
        reassembler = Reassembler()

        async def read_frame() -> bool:
            """Process one frame, or return False at the end of the stream."""
            if (frame := await stream.read()) is grpc.aio.EOF:
                return False
            for message in reassembler.parse_frame(frame):
                deliver(message)
            if reassembler.received_close:
                self.received_close, self.has_finished = True, not reassembler.may_reconnect
                self._wake_writer.set()
            return True

        while await read_frame():
            if reassembler.is_reassembling:
                async with limiter.acquire_permit():
                    while reassembler.is_reassembling and await read_frame():
                        pass

    async def write_stream(self, stream: Any, half_close: Callable[[], Any] | None) -> None:
        """Write the queued messages until either side sends a close frame. A client then calls `half_close`."""
        with contextlib.suppress(*STREAM_ERRORS):
            while not self.received_close:
                self._wake_writer.clear()
                started_at = time.monotonic()
                for frame in self.send_queue.drain_frames():
                    await stream.write(frame)
                    if self.batches_writes:
                        await asyncio.sleep(_compute_batching_delay(time.monotonic() - started_at))
                        started_at = time.monotonic()
                if self._close_frame:
                    await stream.write(self._close_frame)
                    # The link to the monitor is finished only when its RPC ends with OK, which confirms delivery.
                    self.has_finished |= self.peer != MONITOR
                    break
                await self._wake_writer.wait()
            if half_close is not None:
                await half_close()


def _compute_batching_delay(write_seconds: float) -> float:
    """Return the pause in seconds after a write. A slow write indicates load, and fewer frames relieve the proxy."""
    return min(8 * max(0.0, write_seconds - 0.0005), 0.03)
