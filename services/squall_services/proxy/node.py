"""The proxy node: it forwards the messages between agents, and to and from the server, through emulated links."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from squall_core.arrays import NamedArrays, add_prefix, select_prefix
from squall_core.interfaces.analog_channel import AnalogChannel
from squall_core.node.base import Effect, Effects, Message, SetTimer
from squall_core.node.names import PROXY, format_agent_name
from squall_core.node.proxy_routing import ProxyRouter
from squall_core.node.reporting import ReportingNode, ReportingOptions, convert_metrics
from squall_core.node.traffic_counters import LinkCounts
from squall_protos import wire_pb2 as wire
from squall_services.proxy.impairments import Route
from squall_services.proxy.link import Link, compute_energy_per_message

# A message that would exceed this memory limit is dropped. Each is charged its size plus the overhead.
_MAX_BYTES_IN_FLIGHT, _MESSAGE_OVERHEAD_BYTES = 4 << 30, 1024
_DRAIN_TIMEOUT_SECONDS = 1.0


@dataclass(slots=True)
class _Delivery:
    """Fires when a message leaves its link."""

    message: Message
    counts: LinkCounts
    entered_at: float
    charged_bytes: int
    copy_index: int
    """0 for the original, and greater for a duplicate."""


class _DrainTimeout:
    """Fires when a stopping proxy abandons the messages in flight."""


class Proxy(ReportingNode):
    """Holds each message in a timer until its arrival time.

    Forwarding is the hot path, so `on_message` and `on_timer` bypass the base class for it.
    """

    def __init__(
        self,
        name: str,
        router: ProxyRouter,
        routes: Iterable[Route],
        analog_channel: AnalogChannel | None,
        options: ReportingOptions,
    ) -> None:
        """`routes` has all links of the run. This proxy serves those that `router` assigns to `name`."""
        super().__init__(name, options)
        self._analog_channel = analog_channel
        self.log = [] if analog_channel is None else analog_channel.log
        self._fault_counters = Counter[str]()
        all_routes = {(format_agent_name(route.edge[0]), format_agent_name(route.edge[1])): route for route in routes}
        self._routes = {
            endpoints: route for endpoints, route in all_routes.items() if router.find_proxy(*endpoints) == name
        }
        self._build_links()
        self._joules_per_message = {
            endpoints: joules
            for endpoints, joules in compute_energy_per_message(all_routes).items()
            if endpoints in self._routes
        }
        self._bytes_in_flight = self._rejected_message_count = 0

    def on_message(self, now: float, message: Message) -> Effects:
        if (link_and_counts := self._links.get((message.sender, message.receiver))) is None:
            return super().on_message(now, message)
        link, counts = link_and_counts
        size = message.size
        counts.sent += 1
        counts.bytes += size
        charged_bytes = size + _MESSAGE_OVERHEAD_BYTES
        has_capacity = self._bytes_in_flight + charged_bytes <= _MAX_BYTES_IN_FLIGHT
        arrival_times = link.compute_arrival_times(now, size) if has_capacity else ()
        counts.dropped += not arrival_times
        effects: list[Effect] = self.emit_report(now) if now >= self.next_report_at else []
        for copy_index, arrives_at in enumerate(arrival_times):
            self._bytes_in_flight += charged_bytes
            effects.append(SetTimer(arrives_at, _Delivery(message, counts, now, charged_bytes, copy_index)))
        return effects

    def on_timer(self, now: float, token: Any) -> Effects:
        if type(token) is not _Delivery:
            return super().on_timer(now, token)
        self._bytes_in_flight -= token.charged_bytes
        counts = token.counts
        if token.copy_index:
            counts.duplicated += 1
        else:
            counts.delivered += 1
            counts.delay_seconds += now - token.entered_at
        if self._pending_stop and not self._bytes_in_flight:
            return [token.message, *self.finish(now, *self._pending_stop)]
        return (token.message,)

    def on_stop(self, now: float, status: wire.Status, reason: str = "") -> Effects:
        """Drain, then finish. Messages in flight count as a running job until they are delivered or time out."""
        self._is_job_running = bool(self._bytes_in_flight)
        return super().on_stop(now, status, reason) or [SetTimer(now + _DRAIN_TIMEOUT_SECONDS, _DrainTimeout())]

    def finish(self, now: float, status: wire.Status, reason: str = "") -> list[Effect]:
        for counts in self._traffic.values():
            counts.dropped = counts.sent - counts.delivered  # Messages still in flight will never arrive.
        return super().finish(now, status, reason)

    def build_report(self, is_final: bool) -> wire.StatusReport:
        metrics = convert_metrics(self._fault_counters) | {"refused_messages": self._rejected_message_count}
        if self._joules_per_message:
            metrics["energy"] = sum(
                self._traffic[endpoints].sent * joules for endpoints, joules in self._joules_per_message.items()
            )
        return wire.StatusReport(metrics=metrics, links=self._traffic.encode())

    def state(self) -> NamedArrays:
        return self._traffic.state() | add_prefix(
            "count", {name: np.array(count) for name, count in self._fault_counters.items()}
        )

    def restore(self, state: NamedArrays) -> None:
        self._traffic.restore(state)
        self._fault_counters.update({name: count.item() for name, count in select_prefix("count", state).items()})
        self._build_links()  # The restored message counts change the links' seeds.

    def _build_links(self) -> None:
        self._links = {
            endpoints: (
                Link(replace(route, previously_sent_count=self._traffic[endpoints].sent, counts=self._fault_counters)),
                self._traffic[endpoints],
            )
            for endpoints, route in self._routes.items()
        }

    def _handle_message(self, now: float, message: Message) -> Effects:
        """Handle a message that belongs to none of this proxy's links."""
        if message.receiver == PROXY and self._analog_channel is not None:
            return [SetTimer(arrives_at, output) for arrives_at, output in self._analog_channel.transmit(now, message)]
        self._rejected_message_count += 1
        return ()

    def _handle_timer(self, now: float, token: Message | _DrainTimeout) -> Effects:
        if isinstance(token, Message):  # A pilot or a received signal leaves the analog channel.
            return (token,)
        self._is_job_running = False
        return ()
