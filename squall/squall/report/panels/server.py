"""Panels on the parameter server's rounds, and on over-the-air (analog) aggregation."""

from collections import Counter

from matplotlib.ticker import EngFormatter, Formatter, MaxNLocator, PercentFormatter

from squall.report.panels import BLUE, GRAY, ORANGE, Panel, RunData, create_axes, extract_series


def plot_rounds(run: RunData) -> Panel | None:
    """Plot the participation in synchronous rounds, unless every round had an update from every agent."""
    agent_count = len(run.summary.get("agents", {}).get("rounds", ()))
    if all(row["updates"] == agent_count or "staleness" in row for row in run.rounds):
        return None
    figure, axes = create_axes("agents", "round")
    axes.plot(*extract_series(run.rounds, lambda row: row["updates"], "round"), ".", color=BLUE, label="aggregated")
    axes.plot(*extract_series(run.rounds, lambda row: len(row["missing"]), "round"), ".", color=ORANGE, label="missing")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, loc="center right")
    return Panel("Rounds", "The number of updates that each round aggregated, and of agents that it missed.", figure)


def plot_local_steps(run: RunData) -> Panel | None:
    rounds, local_steps = extract_series(run.rounds, lambda row: row.get("local_steps"), "round")
    if not len(rounds):
        return None
    figure, axes = create_axes("local steps", "round")
    axes.step(rounds, local_steps, color=BLUE)
    axes.set_ylim(bottom=0)
    return Panel("Adaptive steps", "The number of local steps that the server requested in each round.", figure)


def plot_staleness(run: RunData) -> Panel | None:
    if not (counts := Counter(staleness for row in run.rounds for staleness in row.get("staleness", ()))):
        return None
    figure, axes = create_axes("updates", "staleness")
    axes.bar(list(counts), list(counts.values()), color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = (
        "The number of server steps that passed while an agent computed an update. "
        f"Another {run.summary.get('server', {}).get('stale_updates', 0):,.0f} updates were dropped as too stale."
    )
    return Panel("Staleness", caption, figure)


def plot_aggregation_error(run: RunData) -> Panel | None:
    """Plot the error in each transmission slot, and the fraction of symbols truncated because of deep fades."""
    if not (slots := run.air_slots):
        return None
    figure, axes = create_axes("fraction", "slot")
    axes.plot(*extract_series(slots, lambda row: row["error"], "slot"), ".-", ms=3, color=BLUE, label="error")
    axes.plot(*extract_series(slots, lambda row: row["silenced"], "slot"), color=GRAY, label="symbols truncated")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    caption = "The distance of the decoded mean update from the true mean, divided by the RMS norm of the updates."
    return Panel("Aggregation error", caption, figure)


def plot_error_by_distance(run: RunData) -> Panel | None:
    caption = (
        "The mean error of each agent's update. With superposition it excludes the noise, which is added to the sum."
    )
    return _plot_by_distance(run, "error", "Error against distance", caption, PercentFormatter(1))


def plot_energy_by_distance(run: RunData) -> Panel | None:
    caption = "The energy that each agent transmitted over the whole run."
    return _plot_by_distance(run, "energy", "Energy against distance", caption, EngFormatter("J"))


def _plot_by_distance(run: RunData, metric: str, title: str, caption: str, y_formatter: Formatter) -> Panel | None:
    """Plot each agent's over-the-air `metric` against its distance from the server."""
    distances, values = extract_series(
        run.summary.get("air", {}).get("agents", []), lambda row: row[metric], "distance"
    )
    if not len(values):
        return None
    figure, axes = create_axes(metric, "distance (m)")
    axes.scatter(distances, values, color=BLUE, s=24)
    axes.yaxis.set_major_formatter(y_formatter)
    axes.set_ylim(0, 1.15 * values.max() or 1)
    return Panel(title, caption, figure)
