"""A deterministic discrete-event simulator that runs all nodes on one event queue in virtual time.

A node is a state machine whose handlers return effects: messages, timers, jobs, records and Finish. The simulation ends
with the Finish of the monitor, the node that collects the others' reports.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

from squall_core.errors import format_error
from squall_core.faults import NodeDowntime
from squall_core.node.base import Effects, Finish, Message, Node, Record, RunJob, SetTimer
from squall_core.node.names import MONITOR
from squall_core.node.proxy_routing import ProxyRouter
from squall_protos import wire_pb2 as wire

_Handler = Callable[[float, Any], Effects]
_Event = tuple[Node | None, _Handler, Any]
"""The node that handles the event, or None for the simulator itself, with the handler and its argument."""

# The time that gRPC's keepalive pings take to detect a paused process.
_PAUSE_DETECTION_SECONDS = 25.0


class Simulator:
    """Delivers messages instantly: only a proxy node delays them. Simultaneous events run in creation order."""

    def __init__(
        self, nodes: Iterable[Node], router: ProxyRouter, on_record: Callable[[Any], None], now: float = 0.0
    ) -> None:
        self.now = now
        self.running = {node.name: node for node in nodes}
        self._node_names = set(self.running)
        self.result: Finish | None = None
        """The run's outcome. Setting it ends the simulation."""
        self._find_proxy, self._on_record = router.find_proxy, on_record
        self._ready_events = deque(map(_build_start_event, self.running.values()))
        self._future_events: list[tuple[float, int, Node | None, _Handler, Any]] = []
        """A heap of events, each prefixed with its time and sequence number."""
        self._sequence = itertools.count()
        self._requested_actions: list[Callable[[], None]] = []
        self._down_nodes: dict[str, Node | None] = {}
        """By name, the node if it is paused, or None if it has crashed."""
        self._deferred_events: dict[str, list[_Event]] = {}
        """By name, the events that run when a node's downtime ends."""
        self.executors: dict[Node, Executor] = {}
        """A job of these nodes is submitted immediately, and awaited when its virtual duration has passed."""

    def request_action(self, action: Callable[[], None]) -> None:
        """Run `action` before virtual time next advances. Safe to call from a signal handler or another thread."""
        if action not in self._requested_actions:
            self._requested_actions.append(action)

    def interrupt(self) -> None:
        self.request_action(self._interrupt_monitor)

    def schedule_downtimes(self, downtimes: Iterable[NodeDowntime], restart_node: Callable[[str], Node]) -> None:
        """Schedule crashes and pauses. `restart_node` rebuilds the named node from its last checkpoint."""
        for downtime in downtimes:
            self._schedule_action(downtime.start, partial(self._start_downtime, downtime))
            if downtime.end < math.inf:
                self._schedule_action(downtime.end, partial(self._end_downtime, downtime.node, restart_node))

    def run(self) -> None:
        """Process events until `result` is set or none remain. Events of a crashed or finished node are dropped."""
        ready_events, future_events, running = self._ready_events, self._future_events, self.running
        while self.result is None and (ready_events or future_events):
            if ready_events:
                node, handler, argument = ready_events.popleft()
            elif self._requested_actions:
                self._requested_actions.pop()()
                continue
            else:
                self.now, _, node, handler, argument = heapq.heappop(future_events)
            if node is None:
                handler(self.now, argument)
            elif running.get(name := node.name) is node:
                try:
                    if effects := handler(self.now, argument):
                        self._execute_effects(node, effects)
                except Exception as error:
                    self._execute_effects(node, node.on_failure(self.now, format_error(error)))
            elif self._down_nodes.get(name) is node:
                self._deferred_events[name].append((node, handler, argument))

    def _execute_effects(self, node: Node, effects: Effects) -> None:
        for effect in effects:
            if type(effect) is Message:
                next_hop = self._find_proxy(node.name, effect.receiver) or effect.receiver
                if receiver := self.running.get(next_hop) or self._down_nodes.get(next_hop):
                    self._ready_events.append((receiver, receiver.on_message, effect))
                elif next_hop == MONITOR and MONITOR in self._deferred_events:
                    # Like the gRPC host, queue the messages for a crashed monitor until it restarts.
                    self._deferred_events[MONITOR].append((None, self._deliver_to_monitor, effect))
            elif type(effect) is SetTimer:
                self._schedule_event(effect.at, node, node.on_timer, effect.token)
            elif type(effect) is RunJob:
                executor = self.executors.get(node)
                get_result = executor.submit(effect.job).result if executor else effect.job
                self._schedule_event(self.now + effect.virtual_seconds, node, partial(_complete_job, node), get_result)
            elif type(effect) is Record:
                self._on_record(effect.value)
            elif type(effect) is Finish:
                del self.running[node.name]
                self.result = effect if node.name == MONITOR else None
                return

    def _schedule_event(self, due_at: float, node: Node | None, handler: _Handler, argument: Any) -> None:
        if due_at <= self.now:
            self._ready_events.append((node, handler, argument))
        else:
            heapq.heappush(self._future_events, (due_at, next(self._sequence), node, handler, argument))

    def _schedule_action(self, due_at: float, action: Callable[[], Any]) -> None:
        self._schedule_event(due_at, None, lambda now, _: action(), None)

    def _start_downtime(self, downtime: NodeDowntime) -> None:
        if (node := self.running.pop(name := downtime.node, None)) is None:
            return
        self._down_nodes[name], self._deferred_events[name] = None if downtime.is_crash else node, []
        if name == MONITOR and downtime.end == math.inf:
            self.result = Finish(wire.FAILED, "the monitor was lost and did not reconnect")
        elif (detected_at := self.now + (0 if downtime.is_crash else _PAUSE_DETECTION_SECONDS)) < downtime.end:
            self._schedule_action(detected_at, partial(self._notify_monitor, name))

    def _end_downtime(self, name: str, restart_node: Callable[[str], Node]) -> None:
        if name not in self._down_nodes:
            return
        if (node := self._down_nodes.pop(name)) is None:
            self._ready_events.append(_build_start_event(node := restart_node(name)))
        self.running[name] = node
        self._schedule_action(self.now, partial(self._notify_monitor, name))
        self._ready_events.extend(self._deferred_events.pop(name))
        if name == MONITOR:
            for absent_node in sorted(self._node_names - self.running.keys()):
                self._schedule_action(self.now, partial(self._notify_monitor, absent_node))

    def _notify_monitor(self, peer: str) -> None:
        """Report to the monitor whether `peer` is connected, ahead of all other events."""
        if monitor := self.running.get(MONITOR) or self._down_nodes.get(MONITOR):
            is_connected = peer in self.running
            self._ready_events.appendleft(
                (monitor, lambda now, _: monitor.on_peer_change(now, peer, is_connected), None)
            )

    def _deliver_to_monitor(self, now: float, message: Message) -> Effects:
        if monitor := self.running.get(MONITOR):
            self._ready_events.appendleft((monitor, monitor.on_message, message))
        return ()

    def _interrupt_monitor(self) -> None:
        if monitor := self.running.get(MONITOR):
            self._ready_events.append((monitor, monitor.on_stop, wire.INTERRUPTED))
        else:
            self.result = Finish(wire.INTERRUPTED)


def _build_start_event(node: Node) -> _Event:
    return node, lambda now, _: node.on_start(now), None


def _complete_job(node: Node, now: float, get_result: Callable[[], Any]) -> Effects:
    return node.on_job_done(now, get_result())
