"""Runs one parameter server for each group of agents, such as a team, inside the single `server` node."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from squall_core.arrays import NamedArrays, add_prefix, select_prefix
from squall_core.node.base import Effect, Effects, Finish, Message, SetTimer
from squall_core.node.names import MONITOR, SERVER, format_agent_name
from squall_core.node.reporting import ReportingNode, ReportingOptions
from squall_protos import wire_pb2 as wire
from squall_server.extension import Log


@dataclass(slots=True)
class _GroupTimer:
    """Wraps the timer token of one group's server."""

    group_index: int
    inner_token: Any


class GroupMultiplexer(ReportingNode):
    """Routes events to the groups' servers, which share no parameters and never wait for one another.

    The reported metrics are sums over the groups, except for `rounds`, which is the minimum.
    """

    counts_traffic = False
    reports_when_idle = True

    def __init__(
        self, servers: Sequence[ReportingNode], groups: Mapping[str, Sequence[int]], options: ReportingOptions
    ) -> None:
        """`groups` maps each group's name to its agent indices, in the order of `servers`."""
        super().__init__(SERVER, options)
        self._servers, self._group_names = servers, list(groups)
        self._group_index_by_agent = {
            format_agent_name(agent): index for index, members in enumerate(groups.values()) for agent in members
        }
        self._running_groups = set(range(len(servers)))
        self._total_round_count = 0

    def _handle_start(self, now: float) -> Effects:
        return [
            effect
            for index, server in enumerate(self._servers)
            for effect in self._translate_effects(index, server.on_start(now))
        ]

    def _handle_message(self, now: float, message: Message) -> Effects:
        body = message.body
        index = body.group if type(body) is wire.ReceivedSignal else self._group_index_by_agent.get(message.sender, -1)
        if index not in self._running_groups:
            return ()
        return self._translate_effects(index, self._servers[index].on_message(now, message))

    def _handle_timer(self, now: float, token: _GroupTimer) -> Effects:
        if (index := token.group_index) not in self._running_groups:
            return ()
        return self._translate_effects(index, self._servers[index].on_timer(now, token.inner_token))

    def finish(self, now: float, status: wire.Status, reason: str = "") -> list[Effect]:
        for index, server in enumerate(self._servers):
            self._drain_log(index, server.log)
        return super().finish(now, status, reason)

    def build_report(self, is_final: bool) -> wire.StatusReport:
        reports, totals = [server.build_report(is_final) for server in self._servers], Counter[str]()
        for report in reports:
            totals.update(dict(report.metrics))
        return wire.StatusReport(
            metrics={**totals, "rounds": min(report.metrics["rounds"] for report in reports)},
            links=[link for report in reports for link in report.links],
        )

    def state(self) -> NamedArrays:
        state = {"rounds": np.array(self._total_round_count)}
        for index, server in enumerate(self._servers):
            state |= add_prefix(str(index), server.state())
        return state

    def restore(self, state: NamedArrays) -> None:
        self._total_round_count = int(state["rounds"])
        for index, server in enumerate(self._servers):
            server.restore_after_restart(select_prefix(str(index), state))

    def _translate_effects(self, group_index: int, effects: Effects) -> list[Effect]:
        """Convert one server's effects to this node's: wrap its timers, and intercept its reports and its Finish."""
        translated: list[Effect] = []
        for effect in effects:
            if type(effect) is SetTimer:
                translated.append(SetTimer(effect.at, _GroupTimer(group_index, effect.token)))
            elif type(effect) is Finish:
                self._running_groups.remove(group_index)
                if effect.status != wire.FINISHED or not self._running_groups:
                    self._request_stop(effect.status, effect.reason)
            elif not (type(effect) is Message and effect.receiver == MONITOR):
                translated.append(effect)
            elif type(effect.body) is wire.StatusReport:
                self._drain_log(group_index, list(map(json.loads, effect.body.log_lines)))
        return translated

    def _drain_log(self, group_index: int, lines: Log) -> None:
        """Move `lines` to this node's log. `round` is renumbered across groups, since it must increase in a file."""
        for line in lines:
            self._total_round_count += line["log"] == "rounds"
            self.log.append(line | {"round": self._total_round_count, "group": self._group_names[group_index]})
        lines.clear()
