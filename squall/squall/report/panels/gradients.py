"""Panels on the similarity of the workers' gradients, measured by centered kernel alignment (CKA) and by cosine.

Practice is an auxiliary task, on a node of its own, which trains the encoder to predict frame differences.
"""

from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from squall.report.panels import BLUE, WIDE_FIGURE_SIZE, Panel, RunData, create_axes, extract_series
from squall.run_directory.jsonl import Row

_MAX_LAYERS, _MAX_ANNOTATED_TASKS = 8, 6
_CKA_CAPTION = "Solid: unbiased linear CKA. Dashed: biased linear CKA. Dotted: biased linear CKA with shuffled rows."
_LINE_STYLES = {"CKA": {"linear-unbiased": "-", "linear": "--", "linear-shuffled": ":"}, "cosine": {"cosine": "-"}}
"""By y-axis label, the line style of each measure in similarity.jsonl."""


def plot_practice_loss(run: RunData) -> Panel | None:
    steps, losses = extract_series(run.metrics, lambda row: row.get("practice", {}).get("loss") or None)
    if not len(steps):
        return None
    figure, axes = create_axes("mean squared error")
    axes.plot(steps, losses, color=BLUE)
    return Panel("Practice", "The loss of the auxiliary task, which predicts the change between frames.", figure)


def plot_worker_similarity(run: RunData) -> Panel | None:
    return _plot_similarity(run, "worker against worker", f"The mean over pairs of workers. {_CKA_CAPTION}", "CKA")


def plot_practice_similarity(run: RunData) -> Panel | None:
    caption = f"The mean over workers. {_CKA_CAPTION}"
    return _plot_similarity(run, "worker against Practice", caption, "CKA", is_against_practice=True)


def plot_cosines(run: RunData) -> Panel | None:
    caption = "The mean over pairs of workers. Unlike CKA, the cosine distinguishes opposed from aligned gradients."
    return _plot_similarity(run, "cosine", caption, "cosine")


def plot_heat_map(run: RunData) -> Panel | None:
    """Plot the mean unbiased linear CKA between each pair of tasks (or of workers), for the first two layers."""
    layers, agent_tasks = _list_layers(run)[:2], run.summary.get("agent_tasks", [])

    def get_label(sender: int | str) -> str:
        return agent_tasks[sender] if isinstance(sender, int) and agent_tasks else str(sender)

    cells = defaultdict(list)
    for pair in (pair for row in run.similarity for pair in row["pairs"] if pair["linear-unbiased"] is not None):
        for first, second in (("a", "b"), ("b", "a")):
            cells[pair["layer"], get_label(pair[first]), get_label(pair[second])].append(pair["linear-unbiased"])
    if not (labels := list(dict.fromkeys(label for _, label, _ in cells))):
        return None
    tick_labels = [label.removeprefix("squall/").removesuffix("-v0")[:30] for label in labels]
    figure = Figure(WIDE_FIGURE_SIZE, layout="constrained")
    for layer, axes in zip(layers, figure.subplots(1, len(layers), sharey=True, squeeze=False)[0], strict=True):
        means = np.array([[np.mean(cells[layer, first, second] or np.nan) for second in labels] for first in labels])
        image = axes.imshow(means, vmin=0, vmax=1, cmap="Blues")
        axes.set_xticks(range(len(labels)), tick_labels, rotation=45, ha="right", fontsize="x-small", parse_math=False)
        axes.set_yticks(range(len(labels)), tick_labels, fontsize="x-small", parse_math=False)
        axes.set_title(layer, fontsize="medium")
        for (row, column), mean in np.ndenumerate(means):
            if len(labels) <= _MAX_ANNOTATED_TASKS and np.isfinite(mean):
                color = "white" if mean > 0.6 else "black"
                axes.text(column, row, f"{mean:.2f}", ha="center", va="center", fontsize="x-small", color=color)
    figure.colorbar(image, ax=figure.axes, shrink=0.6)
    return Panel("Gradients: task by task", "Unbiased linear CKA, averaged over the run.", figure)


def _list_layers(run: RunData) -> list[str]:
    return list(dict.fromkeys(pair["layer"] for row in run.similarity for pair in row["pairs"]))[:_MAX_LAYERS]


def _plot_similarity(
    run: RunData, title: str, caption: str, y_label: str, is_against_practice: bool = False
) -> Panel | None:
    """Plot each layer's mean similarity over worker-worker pairs, or over worker-Practice pairs."""

    def compute_mean(layer: str, measure: str, row: Row) -> float | None:
        pairs = (pair for pair in row["pairs"] if (pair["b"] == "practice") == is_against_practice)
        values = [pair[measure] for pair in pairs if pair["layer"] == layer and pair[measure] is not None]
        return float(np.mean(values)) if values else None

    if not run.similarity:
        return None
    figure, axes = create_axes(y_label)
    for index, layer in enumerate(_list_layers(run)):
        for measure, style in _LINE_STYLES[y_label].items():
            steps, means = extract_series(run.similarity, partial(compute_mean, layer, measure))
            if len(steps):
                label, marker = layer if style == "-" else None, "." if len(steps) < 10 else ""
                axes.plot(steps, means, style + marker, color=f"C{index}", linewidth=1.2, label=label)
    if not axes.get_legend_handles_labels()[0]:
        return None
    axes.legend(ncols=3, fontsize="small")
    return Panel(f"Gradients: {title}", caption, figure)
