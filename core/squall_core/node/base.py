"""The node interface. A node is one participant in a run, such as an agent or the parameter server.

Nodes are state machines without I/O. A runtime calls a handler with the current time and an event, and executes the
effects that the handler returns: send a message, set a timer, run a job, record a value, or finish. Since a node has
no socket, clock, thread or global random state, the same object runs in the simulator and in the gRPC host.

All times, including `now`, are in seconds since the start of the run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from squall_core.arrays import NamedArrays
from squall_core.node.checkpoints import serialize_arrays
from squall_protos.wire_pb2 import Status


@dataclass(slots=True)
class Message:
    """A message between two named nodes. Return it as an effect to send it, and it arrives in `on_message`.

    The simulator passes the same `body` and `payload` objects to every receiver, so never modify them after sending.
    """

    sender: str
    receiver: str
    body: Any
    """A protobuf message of one of the types in `Envelope.body` of wire.proto."""
    payload: bytes | memoryview = b""
    """Bulk data such as a parameter vector. It is kept outside `body` to avoid copies."""

    @property
    def size(self) -> int:
        """The size of the serialized body and the payload, in bytes."""
        return self.body.ByteSize() + len(self.payload)


@dataclass(slots=True)
class SetTimer:
    """Schedules `on_timer(now, token)` for the absolute time `at`. Timers cannot be canceled: ignore stale tokens."""

    at: float
    token: Any = None


@dataclass(slots=True)
class RunJob:
    """Runs `job()` outside the handlers, and passes its result to `on_job_done`.

    A node has at most one job running. Its handlers may be called meanwhile, and must not access the job's state.
    """

    job: Callable[[], Any]
    virtual_seconds: float = 0.0
    """The job's duration in the simulator, regardless of its wall-clock time."""
    runs_inline: bool = False
    """If true, the gRPC host runs the job on its event loop, because a thread handoff would cost more than the job."""


@dataclass(slots=True)
class Record:
    """Passes `value` to the code that started the node, which stores or displays it."""

    value: Any


@dataclass(slots=True)
class Finish:
    """Terminates the node. The messages that it returned earlier are still sent."""

    status: Status
    reason: str = ""
    is_unreported: bool = False
    """True if `reason` was not sent to the monitor, so that the node's own process must log it."""

    @property
    def status_name(self) -> str:
        return Status.Name(self.status).lower()


Effect = Message | SetTimer | RunJob | Record | Finish
Effects = Sequence[Effect]


class Node(ABC):
    """A state machine whose handlers return the effects to execute, in order. Handlers never run concurrently."""

    name: str
    """The node's address in messages. See `squall_core.node.names`."""
    is_restarted = False
    """True if an earlier instance of this node took part in the run."""

    @abstractmethod
    def on_start(self, now: float) -> Effects:
        """Return the initial effects. After a restart, `restore_after_restart` is called first."""

    @abstractmethod
    def on_message(self, now: float, message: Message) -> Effects:
        """Handle a `message` from another node."""

    @abstractmethod
    def on_timer(self, now: float, token: Any) -> Effects:
        """Handle the expiry of the `SetTimer` that carried `token`."""

    def on_job_done(self, now: float, result: Any) -> Effects:
        """Handle the return value of the job of a `RunJob`."""
        return ()

    def on_peer_change(self, now: float, peer: str, is_connected: bool) -> Effects:
        """Handle `peer` disconnecting without a final report, or reconnecting. Only the monitor uses this."""
        return ()

    @abstractmethod
    def on_stop(self, now: float, status: Status, reason: str = "") -> Effects:
        """Begin a graceful shutdown that ends in `Finish`. The runtime may call this more than once."""

    @abstractmethod
    def on_failure(self, now: float, reason: str) -> Effects:
        """Finish immediately, because a handler or a job raised. The node's state may be inconsistent."""

    def state(self) -> NamedArrays:
        """Return the arrays to save in a checkpoint."""
        return {}

    def serialize_checkpoint(self, now: float) -> bytes:
        return serialize_arrays(self.state(), node=self.name, clock_seconds=now)

    def restore_after_restart(self, state: NamedArrays) -> Self:
        """Mark the node as restarted and load `state`, which is empty if the node has no checkpoint."""
        self.is_restarted = True
        if state:
            self.restore(state)
        return self

    def restore(self, state: NamedArrays) -> None:  # noqa: B027 (optional hook)
        """Load the arrays that `state()` returned. Called before `on_start`."""
