"""Panels for self-interested agents: matrix and stochastic games, and the load-balancing task (`clusters`).

Each plot function requires the key "game" or "clusters" in the summary. See PLOTS_BY_SUMMARY_KEY.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from squall.report.panels import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    RED,
    WIDE_FIGURE_SIZE,
    Panel,
    RunData,
    create_axes,
    extract_series,
)
from squall.run_directory.jsonl import Row
from squall_core.arrays import Floats

_MAX_LABELED_CORNERS, _PLAYERS_PER_ROW = 8, 4


def plot_deviation_gains(run: RunData) -> Panel:
    """Plot each player's exploitability: the value of its best response minus the value of its policy."""
    figure, axes = create_axes("gain")
    steps, gains = extract_series(run.metrics, lambda row: row.get("game", {}).get("gains"))
    for player, final_gain in enumerate(run.summary["game"]["gains"]):
        axes.plot(steps, gains[:, player], linewidth=1.5, label=f"player {player}: {final_gain:.3g}")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    caption = "Each player's exact gain from switching to its best response. All gains are 0 at a Nash equilibrium."
    return Panel("Gain from deviating", caption, figure)


def plot_policy_trajectories(run: RunData) -> Panel:
    """Plot how the mixed policies change: in one unit square for a 2x2 game, otherwise in a subplot for each player."""
    action_names = [list(policy) for policy in run.summary["game"]["policies"]]
    player_count, action_counts = len(action_names), list(map(len, action_names))
    rows = [row for row in run.metrics if "game" in row]
    steps, policies = zip(
        *(extract_series(rows, partial(_get_probabilities, player)) for player in range(player_count)), strict=True
    )
    figure = Figure(WIDE_FIGURE_SIZE, layout="constrained")
    if action_counts == [2, 2]:
        xlabel, ylabel = (f"player {player}: probability of {names[0]}" for player, names in enumerate(action_names))
        axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect=1)
        _draw_trajectory(axes, policies[0][:, 0], policies[1][:, 0])
    else:
        grid_shape = math.ceil(player_count / _PLAYERS_PER_ROW), min(player_count, _PLAYERS_PER_ROW)
        for player, names in enumerate(action_names):
            axes = figure.add_subplot(*grid_shape, player + 1, title=f"player {player}")
            if len(names) > 2:
                _draw_simplex(axes, names, policies[player])
            else:
                axes.set(
                    xlabel="steps", ylabel=f"probability of {names[0]}", ylim=(-0.03, 1.03), xticks=[0, steps[0][-1]]
                )
                _draw_trajectory(axes, steps[player], policies[player][:, 0])
    caption = "The policies in the game's initial state, from the first (hollow marker) to the last (red)." + (
        " A corner is a pure strategy." if max(action_counts) > 2 else ""
    )
    return Panel("Paths through the policy simplex", caption, figure)


def plot_player_values(run: RunData) -> Panel:
    figure, axes = create_axes("value of the initial state")
    steps, exact_values = extract_series(run.metrics, lambda row: row.get("game", {}).get("values"))
    estimate_steps, estimates = extract_series(run.metrics, lambda row: row["agents"].get("value"))
    for player, final_value in enumerate(run.summary["game"]["values"]):
        (line,) = axes.plot(steps, exact_values[:, player], linewidth=1.5, label=f"player {player}: {final_value:.4g}")
        if len(estimates):
            axes.plot(estimate_steps, estimates[:, player], ":", color=line.get_color())
    axes.legend(frameon=False)
    caption = "Solid: the exact value of each player's policy against the others'. Dotted: the player's estimate."
    return Panel("Each player's value", caption, figure)


def plot_waiting_times(run: RunData) -> Panel | None:
    steps, scores = extract_series(run.metrics, lambda row: row["score"])
    if not len(steps):
        return None
    figure, axes = create_axes(run.summary["score_name"])
    axes.plot(steps, scores, color=BLUE, linewidth=2, label=f"learned: {scores[-1]:.3g}")
    baselines = run.summary["clusters"]["baselines"]
    for (name, mean_wait), color in zip(baselines.items(), (RED, ORANGE, GREEN), strict=True):
        label = f"{name}: {'unbounded' if mean_wait is None else f'{mean_wait:.3g}'}"
        axes.axhline(np.nan if mean_wait is None else mean_wait, color=color, linestyle="--", label=label)
    axes.set_yscale("log" if (scores > 0).any() else "linear")
    axes.legend(frameon=False, fontsize="small", loc="center right")
    return Panel("Waiting times", "Measured during the run, and compared with three fixed baseline policies.", figure)


def plot_local_job_probabilities(run: RunData) -> Panel:
    """Plot the probability that a cluster runs a job instead of forwarding it, by cluster and by backlog."""
    from squall_envs.games.load_balancing import BACKLOG_THRESHOLDS  # Deferred: no other panel imports a task.

    bin_labels = ["idle", *(f"{threshold:g}" for threshold in BACKLOG_THRESHOLDS[1:]), "more"]
    probabilities = [row or [np.nan] * len(bin_labels) for row in run.summary["clusters"]["keeping"]]
    figure = Figure(WIDE_FIGURE_SIZE, layout="constrained")
    axes = figure.add_subplot(xlabel="backlog (upper bound, in mean job sizes)", ylabel="cluster")
    figure.colorbar(axes.imshow(probabilities, "Blues", vmin=0, vmax=1, aspect="auto"))
    axes.set_xticks(range(len(bin_labels)), bin_labels)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    caption = "The probability that a cluster runs a job locally. The policy is untrained for rarely visited backlogs."
    return Panel("When each cluster keeps a job", caption, figure)


PLOTS_BY_SUMMARY_KEY: dict[str, list[Callable[[RunData], Panel | None]]] = {
    "game": [plot_deviation_gains, plot_policy_trajectories, plot_player_values],
    "clusters": [plot_waiting_times, plot_local_job_probabilities],
}


def _get_probabilities(player: int, row: Row) -> list[float]:
    return list(row["game"]["policies"][player].values())


def _draw_simplex(axes: Axes, action_names: list[str], policies: Floats) -> None:
    """Draw `policies` [T, A] in a regular polygon with A corners. For A > 3, distinct policies can coincide."""
    angles = 2 * np.pi * np.arange(len(action_names)) / len(action_names)
    corners = np.column_stack((np.sin(angles), np.cos(angles)))
    axes.fill(*corners.T, facecolor="#f5f6f8", edgecolor=GRAY)
    for action in np.argsort(-policies[-1])[:_MAX_LABELED_CORNERS]:
        x, y = corners[action] * (1, 1.05) + (0, 0.12 if corners[action, 1] > 0 else -0.12)
        axes.text(x, y, action_names[action], ha="center", va="center", fontsize="small")
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1)
    axes.set_axis_off()
    _draw_trajectory(axes, *(policies @ corners).T)


def _draw_trajectory(axes: Axes, x: Floats, y: Floats) -> None:
    axes.plot(x, y, ".-", color=BLUE, linewidth=0.6, markersize=3, alpha=0.7)
    axes.plot(x[0], y[0], "o", color=GRAY, markerfacecolor="white")
    axes.plot(x[-1], y[-1], "o", color=RED)
