"""Keeps each node's latest StatusReport, and derives metrics.jsonl, summary.json and the final model from them."""

import math
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from squall_core.arrays import NamedArrays, decode_arrays
from squall_core.config.practice import PRACTICE_ROLE
from squall_core.config.stop_criteria import StopCriteria
from squall_core.interfaces.task import Task
from squall_core.node.names import PROXIES, SERVER, SERVICES, WORLD, format_agent_name, parse_agent_index
from squall_core.node.reporting import convert_metrics
from squall_protos import wire_pb2 as wire
from squall_services.monitor import records

# The world (the node that steps the shared environment) reports each group's score under this prefix.
_GROUP_SCORE_PREFIX = "score."


class MetricsAggregator:
    """An agent's snapshot is the arrays of its latest report, without its model. The task scores the snapshots."""

    def __init__(
        self,
        task: Task,
        nodes: Sequence[str],
        practice_node: str,
        stop_criteria: StopCriteria,
        lost_nodes: Mapping[str, float],
    ) -> None:
        """`practice_node` is "" in a run without Practice. `lost_nodes` is a live view of NodeMembership.lost."""
        self._task, self._stop_criteria, self._lost_nodes = task, stop_criteria, lost_nodes
        self._practice_node = practice_node
        self._agents = [format_agent_name(index) for index in range(task.agents)]
        self._agents_by_subtask, self._reference_scores = task.get_subtask_agents(), task.get_reference_scores()
        self.reports = {name: wire.StatusReport() for name in nodes}
        self._snapshots: dict[str, NamedArrays] = {name: {} for name in nodes}
        self._models: dict[str, NamedArrays] = {name: {} for name in nodes}

    def add_report(self, node: str, report: wire.StatusReport) -> bool:
        """Store `report` and return True, or return False if it is invalid.

        If it has no model or no link counts, the node's previous ones are kept.
        """
        try:
            arrays = decode_arrays(report.arrays)
        except ValueError:
            return False
        endpoints = {name for link in report.links for name in (link.sender, link.receiver)}
        has_valid_links = all(name in self.reports and (name == SERVER or name not in SERVICES) for name in endpoints)
        is_agent = node not in SERVICES and parse_agent_index(node) < self._task.agents
        if not has_valid_links or (is_agent and not self._task.is_valid_snapshot(parse_agent_index(node), arrays)):
            return False
        if model := {name: arrays.pop(name) for name in list(arrays) if name.startswith("model.")}:
            self._models[node] = model
        if model or (self.reports[node].links and not report.links):
            # The copy has no arrays, so that the model is not held twice.
            links = report.links or self.reports[node].links
            report = wire.StatusReport(
                status=report.status, step_count=report.step_count, metrics=report.metrics, links=links
            )
        self.reports[node], self._snapshots[node] = report, arrays
        return True

    def count_steps(self) -> int:
        return sum(report.step_count for report in self.reports.values())

    def has_reached_target(self, now: float) -> bool:
        """Return whether `stop.score` is met on the whole task, and on each subtask that still has an agent."""
        if (target := self._stop_criteria.score) is None:
            return False
        world_metrics, snapshots = self._get_metrics(WORLD), self._list_agent_snapshots()
        sign = -1 if self._task.lower_is_better else 1
        subtask_snapshots = [
            [snapshots[agent] for agent in agents]
            for agents in self._agents_by_subtask.values()
            if any(self._lost_nodes.get(format_agent_name(agent), math.inf) > now for agent in agents)
        ]
        return all(
            (score := self._task.score(world_metrics, subset)) is not None
            and sign * score >= sign * target
            and self._task.has_reliable_score(world_metrics, subset)
            for subset in (snapshots, *subtask_snapshots)
        )

    def build_row(self, now: float) -> dict[str, Any]:
        """Return a row of metrics.jsonl."""
        snapshots, agent_metrics = self._list_agent_snapshots(), [self.reports[name].metrics for name in self._agents]
        world_metrics, server_metrics = self._get_metrics(WORLD), self._get_metrics(SERVER)
        step_count = self.count_steps()
        rounds = max(metrics.get("rounds", 0) for metrics in ([server_metrics] if server_metrics else agent_metrics))
        subtask_scores = {
            name: self._task.score(world_metrics, [snapshots[agent] for agent in agents])
            for name, agents in self._agents_by_subtask.items()
        }
        return {
            "clock_seconds": now,
            "steps": step_count,
            "done": min(1.0, self._stop_criteria.compute_progress(steps=step_count, rounds=rounds, seconds=now)),
            "score": None if (score := self._task.score(world_metrics, snapshots)) is None else float(score),
            "scores": subtask_scores
            | {group: world_metrics.get(_GROUP_SCORE_PREFIX + group) for group in self._task.groups},
            "disagreement": self._compute_max_disagreement(snapshots),
            "messages": records.sum_message_counts(self._list_links()),
            "world": {name: value for name, value in world_metrics.items() if not name.startswith(_GROUP_SCORE_PREFIX)},
            "server": server_metrics,
            "network": self._sum_proxy_metrics(),
            "task": convert_metrics(self._task.metrics(snapshots)),
            PRACTICE_ROLE: self._get_metrics(self._practice_node),
            "agents": {
                name: [metrics.get(name) for metrics in agent_metrics] for name in sorted(set().union(*agent_metrics))
            },
            **self._task.get_summary_details(snapshots),
        }

    def build_summary(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the part of summary.json that follows from `row`, the task and the link counts."""
        summary = {key: value for key, value in row.items() if key != "done"}
        summary |= {"score_name": self._task.score_name, "lower_is_better": self._task.lower_is_better}
        if assignments := sorted((agent, name) for name, agents in self._agents_by_subtask.items() for agent in agents):
            summary["agent_tasks"] = [name for _, name in assignments]
        return {
            **summary,
            **({"groups": self._task.groups} if self._task.groups else {}),
            **{f"{name}_score": score for name, score in self._reference_scores.items()},
            "gap_closed": self._normalize_score(row["score"]),
            "links": records.build_link_rows(self._list_links()),
        }

    def build_model(self, is_split_model: bool) -> NamedArrays:
        """Return the run's model: the merged partitions of a split model, or the server's model, or each agent's."""
        if is_split_model:
            return records.stack_agent_models([dict(ChainMap(*self._models.values()))])
        nodes = [SERVER] if self._models.get(SERVER) else self._agents
        return records.stack_agent_models([self._models[node] for node in nodes])

    def _get_metrics(self, node: str) -> dict[str, float]:
        return dict(sorted(self.reports[node].metrics.items())) if node in self.reports else {}

    def _sum_proxy_metrics(self) -> dict[str, float]:
        totals = Counter[str]()
        for proxy in PROXIES:
            totals.update(self._get_metrics(proxy))
        return dict(totals)

    def _list_agent_snapshots(self) -> list[NamedArrays]:
        """Return the snapshots by agent index. That of a lost agent has the additional array "lost"."""
        return [
            self._snapshots[name] | ({"lost": np.ones(1)} if name in self._lost_nodes else {}) for name in self._agents
        ]

    def _compute_max_disagreement(self, snapshots: list[NamedArrays]) -> float | None:
        """Return the largest consensus error within any group of agents, ignoring lost agents."""
        estimates = {
            agent: snapshot["estimates"]
            for agent, snapshot in enumerate(snapshots)
            if "estimates" in snapshot and "lost" not in snapshot
        }
        disagreements = [
            records.compute_disagreement(group_estimates)
            for members in self._task.groups.values() or [range(len(snapshots))]
            if (group_estimates := [estimates[agent] for agent in members if agent in estimates])
        ]
        return max((value for value in disagreements if value is not None), default=None)

    def _list_links(self) -> list[wire.LinkTraffic]:
        return [link for report in self.reports.values() for link in report.links]

    def _normalize_score(self, score: float | None) -> float | None:
        """Return `score` on a scale where a uniformly random policy gets 0 and an optimal one 1, if both are known."""
        if score is None or not self._reference_scores:
            return None
        uniform, optimal = self._reference_scores["uniform"], self._reference_scores["optimal"]
        return (score - uniform) / (optimal - uniform) if optimal - uniform > 1e-9 * abs(optimal) else None
