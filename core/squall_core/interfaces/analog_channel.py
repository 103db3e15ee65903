"""The interface through which an exchange adds an analog uplink to the proxy, the node that emulates the network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from squall_core.node.base import Message
from squall_core.wireless.fading import RadioSettings


class AnalogChannel(ABC):
    """Simulates the wireless channel between the agents and the server. It runs inside the proxy."""

    log: list[dict[str, Any]]
    """Pending log lines. The proxy removes them and forwards them in its reports."""

    @abstractmethod
    def transmit(self, now: float, message: Message) -> Sequence[tuple[float, Message]]:
        """Handle a `message` addressed to the proxy, and return the resulting (delivery time, message) pairs."""


@runtime_checkable
class HasAnalogChannel(Protocol):
    """Exchange settings that can send updates as analog signals instead of packets."""

    @property
    def is_analog(self) -> bool: ...

    def build_analog_channel(self, radios: Sequence[RadioSettings], seed: int) -> AnalogChannel:
        """Build the channel, given one entry of `radios` per agent. Called only if `is_analog` is true."""


def is_analog_exchange(exchange: object) -> bool:
    return isinstance(exchange, HasAnalogChannel) and exchange.is_analog
