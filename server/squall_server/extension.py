"""The hooks through which a feature adds behavior to the parameter server."""

from typing import Any

from squall_core.arrays import Floats
from squall_core.node.base import Effect
from squall_core.node.reliable_channel import ReliableChannel
from squall_protos import wire_pb2 as wire

Log = list[dict[str, Any]]
"""The log lines for the server's next report. Each names its JSONL file under the key "log"."""


class ServerExtension:
    """Base class with optional hooks. The server calls its extensions in list order.

    `now` is the run's clock in seconds. The runtime executes the returned effects (messages and timers).
    """

    def __init__(self) -> None:
        self.counters: dict[str, int] = {}
        """Reported with the server's metrics, and saved in its checkpoint."""
        self.channels: dict[str, ReliableChannel] = {}
        """Channels to peers other than workers, by node name. The server runs their timers and closes them."""

    def on_start(self, now: float) -> list[Effect]:
        """Handle the server's start. Not called if the server resumes after its first step."""
        return []

    def get_start_deadline(self, now: float) -> float | None:
        """Return the time until which the workers must wait, or None if they may start."""
        return None

    def on_peer_message(self, now: float, update: wire.ClientUpdate | None, payload: bytes | memoryview) -> None:
        """Handle a packet on one of `channels`. `update` is None unless the packet carries a new one."""

    def on_update(self, agent: int, delta: Floats) -> None:
        """Handle the accepted parameter `delta` [D] of one agent. Not called for an analog uplink."""

    def on_step(self, now: float, round_count: int, step_count: int) -> list[Effect]:
        """Handle the end of server step number `round_count`. `step_count` totals the steps of all peers."""
        return []
