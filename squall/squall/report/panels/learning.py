"""Panels on learning progress: scores, the agents' estimates and disagreement, and custom metrics."""

from collections.abc import Iterator, Sequence
from operator import methodcaller

import numpy as np

from squall.report.panels import BLUE, GRAY, GREEN, MAX_POINTS, Panel, RunData, create_axes, extract_series
from squall.run_directory.metrics import extract_scalars, sample_indices_evenly

_MAX_CURVES, _MAX_CUSTOM_METRICS = 50, 8
_CUSTOM_METRIC_SECTIONS = ("agents", "world", "server", "network", "task")
"""The sections of a metrics row in which the user's code can record metrics."""
_BUILT_IN_METRICS = {
    *("rounds", "slots", "calls", "updates", "empty_rounds", "late_updates", "stale_updates", "rejected_updates"),
    *("score", "q", "return", "estimate", "mean_reward", "episodes", "loss", "latency", "weight", "epochs"),
    *("retries", "reachable", "refused_shares", "refused_messages", "repeated_actions", "experience_bytes"),
    *("total_staleness", "energy", "local_steps", "refused_batches", "repeated_slots", "value", "settled"),
}
"""The names that squall records in those sections, which do not count as custom metrics."""
_ESTIMATE_LABELS = {
    "q": ("Q estimate", "Q", "one agent's Q-value for the same state and joint action"),
    "return": ("return", "mean return", "one agent's mean return over its last 25 episodes"),
    "estimate": ("estimate", "estimate", "one agent's estimate of the vector's first entry"),
}
"""By per-agent metric: the title, the y-axis label and the description of a line."""


def plot_learning_curve(run: RunData) -> Panel | None:
    steps, scores = extract_series(run.metrics, lambda row: row["score"])
    if not len(steps) or {"game", "clusters"} & run.summary.keys():  # games.py plots the scores of those tasks.
        return None
    figure, axes = create_axes(run.summary["score_name"])
    axes.plot(steps, scores, color=BLUE, linewidth=2, label="learned policy")
    if is_exact := "optimal_score" in run.summary:
        axes.axhline(run.summary["optimal_score"], color=GREEN, linestyle="--", label="exact optimum")
        axes.axhline(run.summary["uniform_score"], color=GRAY, linestyle=":", label="uniform policy")
        axes.legend(frameon=False, loc="center right")
    if run.summary.get("lower_is_better") and (scores > 0).any():
        axes.set_yscale("log")
    caption = (
        "The exact average reward of the agents' policies at each point." if is_exact else "Measured during the run."
    )
    return Panel("Learning curve", caption, figure)


def plot_task_scores(run: RunData) -> Panel | None:
    """Plot the score of each task or group of agents, if the run has several."""
    names = list(run.summary.get("scores", ()))[:_MAX_CURVES]
    if not names or not run.metrics:
        return None
    figure, axes = create_axes(run.summary["score_name"])
    axes.plot(*extract_series(run.metrics, lambda row: [row["scores"][name] for name in names]), linewidth=1.5)
    for text in axes.legend(names, frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)
    return Panel("Each task's score", "The mean over each task's last 100 episodes.", figure)


def plot_estimates(run: RunData) -> Panel | None:
    """Plot a line for each agent, of the first metric in `_ESTIMATE_LABELS` that the run recorded."""
    metric = next((name for name in _ESTIMATE_LABELS if any(row["agents"].get(name) for row in run.metrics)), None)
    if metric is None or run.summary.get("scores"):  # `plot_task_scores` covers agents with different tasks.
        return None
    title, y_label, description = _ESTIMATE_LABELS[metric]
    steps, values = extract_series(run.metrics, lambda row: row["agents"].get(metric))
    figure, axes = create_axes(y_label)
    agent_count, caption = values.shape[1], f"Each line is {description}."
    for agent in range(min(agent_count, _MAX_CURVES)):
        axes.plot(steps, values[:, agent], linewidth=1, label=f"agent {agent}")
    if agent_count <= 10:
        axes.legend(frameon=False, ncols=2, fontsize="small")
    if agent_count > _MAX_CURVES:
        axes.fill_between(steps, np.fmin.reduce(values, 1), np.fmax.reduce(values, 1), color="#dde1e6")
        caption += f" The first {_MAX_CURVES} agents are drawn, and the band is the range of all {agent_count:,}."
    return Panel(f"Every agent's {title}", caption, figure)


def plot_disagreement(run: RunData) -> Panel | None:
    """Plot the consensus error of a run without a server."""
    steps, disagreements = extract_series(run.metrics, lambda row: row["disagreement"] or None)
    if not len(steps) or run.summary.get("server"):
        return None
    figure, axes = create_axes("relative distance")
    axes.semilogy(steps, disagreements, color=BLUE)
    caption = (
        "The largest RMS distance of an agent's estimates from the mean over agents, "
        "divided by the standard deviation of that mean's entries."
    )
    return Panel("Disagreement", caption, figure)


def plot_custom_metrics(run: RunData, requested_names: Sequence[str]) -> Iterator[Panel]:
    """Yield a panel for each of `requested_names`, and for the first few metrics that the user's code recorded."""
    recorded_names = [name.partition(".") for name in extract_scalars(run.metrics[-1] if run.metrics else {})]
    custom_names = [
        f"{section}.{name}"
        for section, _, name in recorded_names
        if section in _CUSTOM_METRIC_SECTIONS and name not in _BUILT_IN_METRICS and not name.startswith("practice_")
    ]
    if not (names := dict.fromkeys([*requested_names, *custom_names[:_MAX_CUSTOM_METRICS]])):
        return
    rows = [extract_scalars(run.metrics[index]) for index in sample_indices_evenly(len(run.metrics), MAX_POINTS)]
    for name in names:
        steps, values = extract_series(rows, methodcaller("get", name))
        if len(steps):
            figure, axes = create_axes(name.rpartition(".")[2])
            axes.plot(steps, values, color=BLUE)
            yield Panel(name, "The mean over the agents." if name.startswith("agents.") else "", figure)
