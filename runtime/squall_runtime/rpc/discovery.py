"""Fetches the run ID and the experiment from the monitor, so that a node can join without an experiment file."""

import asyncio
import contextlib
import logging
import time

import grpc
from google.protobuf.message import DecodeError

from squall_core.errors import BadInput, RunError
from squall_core.node.names import MONITOR
from squall_protos.wire_pb2 import Frame, HandshakeRequest, HandshakeResponse
from squall_runtime.rpc import transport
from squall_runtime.rpc.log_throttle import LogThrottle

logger = logging.getLogger("squall")

_RETRY_INTERVAL_SECONDS, _RPC_TIMEOUT_SECONDS = 0.5, 20.0


def discover_run(address: str, credentials: transport.Credentials, timeout_seconds: float) -> HandshakeResponse:
    """Return the response of the monitor at `address`, which has `run_id` and `experiment_yaml` set.

    Raise BadInput if the monitor rejects this node, and RunError if it does not respond within `timeout_seconds`.
    """
    return asyncio.run(_poll_monitor(address, credentials, timeout_seconds))


async def _poll_monitor(address: str, credentials: transport.Credentials, timeout_seconds: float) -> HandshakeResponse:
    deadline, log_throttle, status = time.monotonic() + timeout_seconds, LogThrottle(), ""
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        async with transport.create_channel(MONITOR, address, credentials) as channel:
            call = transport.open_stream(channel, MONITOR, min(remaining_seconds, _RPC_TIMEOUT_SECONDS))
            with contextlib.suppress(*transport.STREAM_ERRORS, DecodeError):
                await call.write(Frame(handshake_request=HandshakeRequest(discovery_only=True)).SerializeToString())
                if (frame := await call.read()) is not grpc.aio.EOF:
                    return Frame.FromString(frame).handshake_response
            if await call.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise BadInput(f"rejected by {MONITOR} at {address}: {await call.details()}")
            status = f"waiting for {MONITOR} at {address} ({transport.describe_rpc_error(await call.details())})"
        if log_throttle.should_log():
            logger.info("%s", status)
        await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
    raise RunError(f"timed out after {timeout_seconds:g} s {status}")
