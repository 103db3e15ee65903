"""Formatting of summary.json as the text that is printed when a run ends."""

from collections.abc import Iterator
from typing import Any

_Summary = dict[str, Any]


def format_summary_lines(summary: _Summary) -> list[str]:
    return [
        f"{summary['status'].capitalize()} after {summary['steps']:,} steps in {summary['wall_seconds']:.1f} s.",
        *_format_scores(summary),
        *_format_traffic(summary),
        *summary.get("notes", ()),
        *_format_health(summary),
    ]


def _format_scores(summary: _Summary) -> Iterator[str]:
    if summary["score"] is not None:
        yield f"Score: {summary['score']:.4g} ({summary['score_name']})"
    yield from (f"  {name}: {score:.4g}" for name, score in summary.get("scores", {}).items() if score is not None)
    for player, policy in enumerate(summary.get("game", {}).get("policies", ())):
        # Omit the actions whose probability would print as 0.000.
        actions = [f"{action} {probability:.3f}" for action, probability in policy.items() if probability >= 0.0005]
        yield f"  player {player}: {', '.join(actions[:10])}"
    if summary.get("gap_closed") is not None:
        yield (
            f"Closed {summary['gap_closed']:.1%} of the gap from the uniform policy "
            f"({summary['uniform_score']:.4g}) to the optimal one ({summary['optimal_score']:.4g})."
        )


def _format_traffic(summary: _Summary) -> Iterator[str]:
    if sent_count := summary["messages"]["sent"]:
        yield f"Messages: {sent_count:,} sent, {summary['messages']['dropped'] / sent_count:.1%} lost"
    if summary.get("server"):
        yield from _format_server_counts(summary)
    if (air := summary.get("air")) and air["error"] is not None:
        yield f"Over the air: {air['error']:.2%} aggregation error, {air['silenced']:.1%} of symbols truncated"


def _format_server_counts(summary: _Summary) -> Iterator[str]:
    counts = {name: round(count) for name, count in summary["server"].items()}
    if "total_staleness" in counts:  # An asynchronous server.
        mean_staleness = counts["total_staleness"] / max(counts["updates"], 1)
        yield (
            f"Updates: {counts['updates']:,} applied, with a mean staleness of {mean_staleness:.1f}; "
            f"{counts['stale_updates']:,} dropped as too stale"
        )
    else:
        yield f"Rounds: {counts['rounds']:,}, of which {counts['empty_rounds']:,} were empty"
    if rejected_count := counts["rejected_updates"] + sum(_list_nonzero_values(summary, "rejected_updates")):
        yield f"Updates rejected as non-finite or malformed: {rejected_count:,.0f}"
    if "practice_applied" in counts:
        line = f"Practice: {counts['practice_applied']:,} gradients applied, {counts['practice_gated']:,} gated"
        experience_bytes = sum(_list_nonzero_values(summary, "experience_bytes"))
        yield f"{line}; workers shared {experience_bytes / 1e6:,.1f} MB of experience" if experience_bytes else line


def _format_health(summary: _Summary) -> Iterator[str]:
    if latencies_seconds := _list_nonzero_values(summary, "latency"):
        yield f"Measured latency: {1000 * max(latencies_seconds):.3g} ms"
    if lost_nodes := summary.get("lost"):
        yield f"Nodes still lost at the end: {', '.join(lost_nodes[:20])}"
    if not summary.get("connected", True):
        yield "The agents were not all connected at the end, so they did not all learn together."


def _list_nonzero_values(summary: _Summary, metric: str) -> list[float]:
    """Return the agents' values of `metric`, without nulls and zeros."""
    return list(filter(None, summary.get("agents", {}).get(metric, ())))
