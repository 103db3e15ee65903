"""Message and byte counters for each directed link between two nodes."""

from collections import defaultdict
from dataclasses import dataclass, fields

import numpy as np

from squall_core.arrays import NamedArrays
from squall_core.node.base import Effects, Message
from squall_core.node.names import MONITOR, WORLD
from squall_protos import wire_pb2 as wire


@dataclass(slots=True)
class LinkCounts:
    """The totals of one link. The field names are those of `wire.LinkTraffic`, which documents them."""

    sent: int = 0
    delivered: int = 0
    dropped: int = 0
    bytes: int = 0
    delay_seconds: float = 0.0
    duplicated: int = 0


_COUNTER_NAMES = [field.name for field in fields(LinkCounts)]


class TrafficCounters(defaultdict[tuple[str, str], LinkCounts]):
    """Maps (sender, receiver) node names to the counts of that link."""

    def __init__(self) -> None:
        super().__init__(LinkCounts)

    def count_sent(self, effects: Effects) -> None:
        """Count the messages in `effects`, except those to the monitor and the world, which are not emulated."""
        for effect in effects:
            if type(effect) is Message and effect.receiver not in (MONITOR, WORLD):
                counts = self[effect.sender, effect.receiver]
                counts.sent += 1
                counts.bytes += effect.size

    def count_delivered(self, message: Message) -> None:
        self[message.sender, message.receiver].delivered += 1

    def encode(self) -> list[wire.LinkTraffic]:
        return [
            wire.LinkTraffic(
                sender=sender, receiver=receiver, **{name: getattr(counts, name) for name in _COUNTER_NAMES}
            )
            for (sender, receiver), counts in self.items()
        ]

    def add(self, link: wire.LinkTraffic) -> None:
        """Add the totals in `link` to the counts of the same sender and receiver."""
        counts = self[link.sender, link.receiver]
        for name in _COUNTER_NAMES:
            setattr(counts, name, getattr(counts, name) + getattr(link, name))

    def state(self) -> NamedArrays:
        return {"traffic": np.frombuffer(wire.StatusReport(links=self.encode()).SerializeToString(), np.uint8)}

    def restore(self, state: NamedArrays) -> None:
        for link in wire.StatusReport.FromString(state["traffic"].tobytes()).links:
            self.add(link)
