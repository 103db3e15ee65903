"""Rate-limited summaries for the live page (live.json), with the recent loss rate of each link."""

import time
from collections.abc import Callable
from typing import Any

from squall_core.node.names import serialize_node_name

_MIN_INTERVAL_SECONDS = 1.0
_MAX_TIME_FRACTION = 0.02
"""The interval grows so that summaries take at most this fraction of the wall time."""
_Link = dict[str, Any]


class LiveStatusWriter:
    def __init__(self) -> None:
        self._next_write_at = 0.0
        self._message_counts: dict[tuple[Any, Any], tuple[int, int]] = {}
        """Cumulative (sent, dropped) by (sender, receiver)."""
        self._recent_loss_rates: dict[tuple[Any, Any], float | None] = {}
        """By (sender, receiver), between the last two summaries with different counts. None for an idle link."""

    def write_if_due(
        self, build_summary: Callable[[], dict[str, Any]], write: Callable[[dict[str, Any]], None]
    ) -> None:
        """If the interval has elapsed, build the summary, add each link's state, and `write` it."""
        if (started_at := time.monotonic()) < self._next_write_at:
            return
        summary = build_summary()
        self._update_loss_rates(summary["links"])
        # The proxy counts messages to a lost node as delivered, so the counters cannot show that those links are down.
        lost_nodes = set(map(serialize_node_name, summary["lost"]))
        links = [
            _add_state(link, 1 if link["to"] in lost_nodes else self._recent_loss_rates[link["from"], link["to"]])
            for link in summary["links"]
        ]
        write(summary | {"links": links, "status": "running", "reason": ""})
        duration_seconds = time.monotonic() - started_at
        self._next_write_at = started_at + max(_MIN_INTERVAL_SECONDS, duration_seconds / _MAX_TIME_FRACTION)

    def _update_loss_rates(self, links: list[_Link]) -> None:
        counts = {(link["from"], link["to"]): (link["sent"], link["dropped"]) for link in links}
        if counts == self._message_counts:  # No status report has arrived, which does not make the links idle.
            return
        for endpoints, (sent, dropped) in counts.items():
            previous_sent, previous_dropped = self._message_counts.get(endpoints, (0, 0))
            self._recent_loss_rates[endpoints] = (
                (dropped - previous_dropped) / (sent - previous_sent) if sent > previous_sent else None
            )
        self._message_counts = counts


def _add_state(link: _Link, loss_rate: float | None) -> _Link:
    state = "idle" if loss_rate is None else "down" if loss_rate >= 1 else "lossy" if loss_rate > 0 else "up"
    return link | {"recent_loss": loss_rate, "state": state}
