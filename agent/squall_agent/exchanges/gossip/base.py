"""The base classes of gossip protocols: update timing, message validation, and the communication graph.

Each agent holds an estimate of the shared vector (the parameters that the agents combine), and periodically sends
a share (a gossip message) to its out-neighbors. Subclasses define what a share contains and how it is merged.
"""

import itertools
import math
import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from squall_core.arrays import Array, Floats
from squall_core.config.plugins import wrap_plugin_errors
from squall_core.config.settings import build_component_validators
from squall_core.config.units import Count
from squall_core.errors import BadSetting, RunError, prefix_error_key
from squall_core.graphs import GRAPHS, MAX_EDGES, Edge, Graph, GraphSettings
from squall_core.interfaces.exchange import Exchange, Seat
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.learner import Shared, Update
from squall_core.node.base import Effect, Message, SetTimer
from squall_core.node.names import format_agent_name
from squall_protos.wire_pb2 import Share

NamedGraph = Annotated[GraphSettings, *build_component_validators(GraphSettings, GRAPHS)]


class Gossip(Exchange):
    """Asynchronous gossip: the agent sends a share after every `local_steps` local updates, and awaits no reply.

    A subclass implements `share` and `absorb`. If it keeps more state than `estimate`, it also overrides `add` and
    `values`, and for checkpoints `state` and `restore`.
    """

    dtype: ClassVar[type[np.generic]] = np.float64
    """The dtype in which shares are sent."""

    def __init__(self, seat: Seat, settings: "GossipSettings") -> None:
        self.seat, self.settings = seat, settings
        self.receivers = seat.graph.out_neighbours[seat.agent]
        """The indices of the agents that this one sends shares to."""
        self.rejected_share_count = 0
        self._name, self._relative_rate = format_agent_name(seat.agent), seat.relative_rates[seat.agent]
        self._sender_indices = {format_agent_name(agent): agent for agent in seat.graph.in_neighbours[seat.agent]}
        self._receiver_names = {agent: format_agent_name(agent) for agent in self.receivers}
        self._last_sequences = dict.fromkeys(self._sender_indices.values(), 0)
        """By in-neighbor: the sequence number of its last absorbed share."""
        self._update_count = self._sequence = 0
        self._next_update_at = 0.0

    @cached_property
    def estimate(self) -> Floats:
        """This agent's estimate of the shared vector, in float64. It is restored from checkpoints."""
        return self.seat.initial.astype(np.float64)

    @abstractmethod
    def share(self) -> Array | Mapping[int, Array]:
        """Return one array to send to all `receivers`, or a dict from some of the `receivers` to their arrays."""

    @abstractmethod
    def absorb(self, sender: int, numbers: Array) -> bool | None:
        """Merge the share `numbers` from agent `sender`. Return False to count it in the metric `refused_shares`.

        `numbers` is flat, finite and read-only. Duplicates, and shares older than the last one absorbed from
        `sender`, are dropped before this call.
        """

    def add(self, change: Floats) -> None:
        """Apply the `change` that a local update computed."""
        self.estimate += change

    def values(self) -> Floats:
        return self.estimate.copy()

    def build_training_input(self, now: float) -> Shared:
        """Return the learner's input for the next local update."""
        return Shared(self.values(), now, relative_rate=self._relative_rate)

    def metrics(self) -> dict[str, float]:
        return {"refused_shares": self.rejected_share_count}

    def on_start(self, now: float) -> list[Effect]:
        self._sequence = self._get_initial_sequence(now)
        return [SetTimer(now + self.seat.next_gap())]

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        self._next_update_at = now + self.seat.next_gap()
        return [self.seat.learn(self.build_training_input(now))]

    def on_message(self, now: float, message: Message) -> list[Effect]:
        is_share = type(message.body) is Share and message.sender in self._sender_indices
        self.rejected_share_count += not (is_share and self._receive_share(now, message))
        return []

    def on_update(self, now: float, update: Update) -> list[Effect]:
        if update.change is not None:
            self.add(update.change)
        self._update_count += 1
        if self._update_count % self.settings.local_steps:
            return [SetTimer(self._next_update_at)]
        self._sequence += 1
        return [*self._send_share(self._build_header(), self.share()), SetTimer(self._next_update_at)]

    def _get_initial_sequence(self, now: float) -> int:
        """Return 0, or after a restart `now` in microseconds, which exceeds all sequence numbers sent before."""
        return int(1e6 * now) * self.seat.is_restarted

    def _build_header(self) -> Share:
        return Share(sequence=self._sequence)

    def _send_share(self, header: Share, share: Array | Mapping[int, Array]) -> list[Effect]:
        names = self._receiver_names
        if isinstance(share, np.ndarray):
            payload = np.asarray(share, self.dtype).tobytes()
            return [Message(self._name, names[receiver], header, payload) for receiver in self.receivers]
        if not (isinstance(share, Mapping) and share.keys() <= names.keys()):
            actual = f"the keys {reprlib.repr(list(share))}" if isinstance(share, Mapping) else type(share).__name__
            raise RunError(
                f"{type(self).__name__}.share returned {actual}; expected an array, or a dict of arrays whose keys "
                f"are in receivers={self.receivers}."
            )
        return [
            Message(self._name, names[receiver], header, np.asarray(numbers, self.dtype).tobytes())
            for receiver, numbers in share.items()
        ]

    def _receive_share(self, now: float, message: Message) -> bool:
        """Decode and deliver the share in `message`. Return False if it is malformed, not finite, or rejected."""
        try:
            numbers = np.frombuffer(message.payload, self.dtype)
        except ValueError:
            return False
        # Testing the squared norm also rejects values that would overflow in the next update.
        is_finite = math.isfinite(numbers.dot(numbers)) if numbers.itemsize == 8 else np.isfinite(numbers).all()
        return bool(is_finite) and self._deliver(self._sender_indices[message.sender], message.body.sequence, numbers)

    def _deliver(self, sender: int, sequence: int, numbers: Array) -> bool:
        """Pass the share to `absorb` unless `sequence` is stale. Return False if `absorb` rejects it."""
        if sequence > self._last_sequences[sender]:
            if self.absorb(sender, numbers) is False:
                return False
            self._last_sequences[sender] = sequence
        return True


class GossipSettings(ExchangeSettings):
    """The keys that all gossip protocols have. A subclass implements `build`, which returns a Gossip."""

    graph: NamedGraph = "exponential"  # type: ignore[assignment]
    """The directed graph along which agents send messages."""
    edges: list[Edge] | None = Field(None, max_length=MAX_EDGES)
    """A strongly connected graph as [sender, receiver] pairs, such as `[[0, 1], [1, 0]]`. It overrides `graph`."""
    local_steps: Count = 1
    """The number of local updates between two gossip messages of an agent."""

    @property
    def is_undirected(self) -> bool:
        """True if the protocol needs every edge in both directions."""
        return False

    def connect(self, agent_count: int, generator: np.random.Generator) -> Graph:
        if self.edges is not None:
            return self.connect_groups([range(agent_count)], generator)
        with prefix_error_key("graph"), wrap_plugin_errors(self.graph.kind, "`edges`"):
            # A plugin may yield lists instead of tuples, or never stop yielding.
            raw_edges = itertools.islice(self.graph.edges(agent_count, generator), MAX_EDGES + 1)
            if len(edges := [(sender, receiver) for sender, receiver in raw_edges]) > MAX_EDGES:
                raise BadSetting("", f"'{self.graph.kind}' has more than {MAX_EDGES:,} edges. Use a sparser graph.")
            edges += [(receiver, sender) for sender, receiver in edges] if self.is_undirected else []
            return (
                _build_validated_graph(edges, [range(agent_count)])
                if self.graph.is_plugin
                else Graph.from_edges(agent_count, edges)
            )

    def connect_groups(self, groups: Sequence[Sequence[int]], generator: np.random.Generator) -> Graph:
        if self.edges is None:
            return super().connect_groups(groups, generator)
        with prefix_error_key("edges"):
            graph = _build_validated_graph(self.edges, groups)
        if self.is_undirected and (missing := set(graph.reverse().edges) - set(graph.edges)):
            raise BadSetting("edges", f"this protocol needs every edge in both directions. Add {list(min(missing))}.")
        return graph

    def get_graph_metrics(self, graph: Graph, agent: int) -> dict[str, float]:
        return self.graph.metrics(graph, agent) if self.edges is None else {}


def _build_validated_graph(edges: Sequence[Edge], groups: Sequence[Sequence[int]]) -> Graph:
    """Return the graph of `edges`. Raise BadSetting unless each group is strongly connected, and no edge leaves it."""
    group_by_agent = {agent: group_index for group_index, members in enumerate(groups) for agent in members}
    agent_count = len(group_by_agent)
    for sender, receiver in edges:
        if sender not in group_by_agent or receiver not in group_by_agent:
            raise BadSetting(
                "", f"edge [{sender}, {receiver}] is out of range; expected agent indices from 0 to {agent_count - 1}."
            )
        if group_by_agent[sender] != group_by_agent[receiver]:
            raise BadSetting("", f"edge [{sender}, {receiver}] joins two groups, which share no parameters. Remove it.")
    graph = Graph.from_edges(agent_count, edges)
    for members in groups:
        if pair := graph.find_unreachable_pair(members):
            raise BadSetting(
                "",
                f"the graph is not strongly connected: agent {pair[0]} cannot reach agent {pair[1]}. "
                f"Add a path, such as the edge {list(pair)}.",
            )
    return graph
