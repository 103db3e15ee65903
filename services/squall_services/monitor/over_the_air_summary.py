"""Aggregates the lines of air.jsonl, one for each slot (analog transmission), into the `air` key of summary.json."""

from collections import defaultdict
from typing import Any

_SUMMED_METRICS = {
    "energy",
    "channel_uses",
    "airtime_seconds",
    "digital_energy",
    "digital_channel_uses",
    "digital_airtime_seconds",
}


class _MetricAccumulator:
    """Sums the _SUMMED_METRICS over all slots, and averages each other metric over the slots where it is not None."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._slot_count = 0

    def add_slot(self, metrics: dict[str, Any]) -> None:
        self._slot_count += 1
        for name, value in metrics.items():
            self._sums[name] += value or 0
            self._counts[name] += value is not None

    def state(self) -> list[Any]:
        return [self._slot_count, self._sums, self._counts]

    def restore(self, slot_count: int, sums: dict[str, float], counts: dict[str, int]) -> None:
        self._slot_count = slot_count
        self._sums |= sums
        self._counts |= counts

    def compute_aggregates(self) -> dict[str, Any]:
        return {"slots": self._slot_count} | {
            name: total / (1 if name in _SUMMED_METRICS else self._counts[name]) if self._counts[name] else None
            for name, total in self._sums.items()
        }


class OverTheAirSummary:
    def __init__(self) -> None:
        self._overall = _MetricAccumulator()
        self._by_agent: defaultdict[int, _MetricAccumulator] = defaultdict(_MetricAccumulator)

    def add_slot(self, line: dict[str, Any]) -> None:
        """Add a `line` of air.jsonl. Its "agents" has one list for each metric, in the order of the list "id"."""
        self._overall.add_slot({name: value for name, value in line.items() if name not in ("slot", "agents")})
        for index, agent in enumerate(line["agents"]["id"]):
            self._by_agent[agent].add_slot(
                {name: column[index] for name, column in line["agents"].items() if name != "id"}
            )

    def state(self) -> list[Any]:
        """Return the JSON-serializable state for the monitor's checkpoint."""
        return [self._overall.state(), [[agent, metrics.state()] for agent, metrics in self._by_agent.items()]]

    def restore(self, state: list[Any]) -> None:
        self._overall.restore(*state[0])
        for agent, agent_state in state[1]:
            self._by_agent[agent].restore(*agent_state)

    @property
    def energy(self) -> float | None:
        """The total transmit energy in joules, or None before the first slot."""
        return self._overall.compute_aggregates().get("energy")

    def build_summary(self) -> dict[str, Any]:
        agents = [{"id": agent, **metrics.compute_aggregates()} for agent, metrics in sorted(self._by_agent.items())]
        return {"air": self._overall.compute_aggregates() | {"agents": agents}} if agents else {}
