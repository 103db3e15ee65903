"""The panel that draws the communication graph, with each link colored by its message loss rate."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import PercentFormatter

from squall.report.panels import BLUE, FIGURE_SIZE, ORANGE, RED, Panel, Rows, RunData
from squall_core.arrays import Floats
from squall_core.node.names import SERVER, format_agent_name

_MAX_ARROWS, _MAX_LINES, _MAX_MATRIX_BINS = 60, 500, 100
_LOST_NODE_COLOR = "#f2a3a6"
_COLORMAP = LinearSegmentedColormap.from_list("loss", [BLUE, ORANGE, RED]).with_extremes(bad="#c8ccd2")


def plot_network(run: RunData) -> Panel | None:
    """Draw the links that carried messages, or an adjacency matrix if a run without a server has too many of them.

    The live page shows the recent loss rate, which is NaN for an idle link. A report shows that of the whole run.
    """
    all_links, is_live = run.summary.get("links", ()), "nodes" in run.summary
    if not (links := [link for link in all_links if link["sent"]]):
        return None
    agent_count = 1 + max(node for link in all_links for node in (link["from"], link["to"]) if node != SERVER)
    loss_rates = np.array([link["recent_loss"] if is_live else link["dropped"] / link["sent"] for link in links], float)
    color_scale = ScalarMappable(Normalize(0, 1 if is_live else max(loss_rates.max(), 0.25)), _COLORMAP)
    figure, quantity = Figure(FIGURE_SIZE, layout="constrained"), "recent loss rate" if is_live else "loss rate"
    axes = figure.add_subplot(aspect="equal")
    if len(links) > _MAX_LINES and not run.summary.get("server"):
        _draw_matrix(axes, agent_count, links, loss_rates, color_scale)
        caption = f"A cell's color shows the mean {quantity} of its links."
    else:
        _draw_links(axes, agent_count, links, color_scale.to_rgba(loss_rates))
        _draw_nodes(axes, agent_count, run.summary)
        caption = (
            f"A link's width shows its bytes sent, and its color shows its {quantity}."
            + (" Gray links are idle." if np.isnan(loss_rates).any() else "")
            + (" Red nodes are lost." if run.summary.get("lost") else "")
        )
    figure.colorbar(color_scale, ax=axes, label="messages lost", format=PercentFormatter(1, 0), shrink=0.8)
    return Panel("The network", caption, figure)


def _draw_matrix(axes: Axes, agent_count: int, links: Rows, loss_rates: Floats, color_scale: ScalarMappable) -> None:
    endpoints = np.array([(link["from"], link["to"]) for link in links])[is_active := np.isfinite(loss_rates)]
    binning: dict[str, Any] = {"bins": min(agent_count, _MAX_MATRIX_BINS), "range": [(0, agent_count)] * 2}
    sums, counts = (
        np.histogramdd(endpoints, weights=weights, **binning)[0] for weights in (loss_rates[is_active], None)
    )
    axes.imshow(
        np.ma.array(sums, mask=counts == 0) / counts,
        _COLORMAP.with_extremes(bad="white"),
        clim=color_scale.get_clim(),
        extent=(0, agent_count, agent_count, 0),
        interpolation="none",
    )
    axes.set(xlabel="receiver", ylabel="sender")


def _draw_links(axes: Axes, agent_count: int, links: Rows, colors: Any) -> None:
    byte_counts = np.array([link["bytes"] for link in links], float)
    widths = (0.8 + 1.7 * byte_counts / byte_counts.max()) * min(1.0, 6 / len(links) ** 0.5)
    positions: dict[Any, Any] = {SERVER: np.zeros(2)} | dict(enumerate(_compute_circular_layout(agent_count)))
    segments = np.array([(positions[link["from"]], positions[link["to"]]) for link in links])
    if len(links) > _MAX_ARROWS:
        axes.add_collection(
            LineCollection(list(segments), linewidths=widths, colors=colors, rasterized=len(links) > _MAX_LINES)
        )
        return
    radius = _compute_node_diameter(agent_count) / 2
    style: dict[str, Any] = {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.1", "mutation_scale": radius}
    for (start, end), width, color in zip(segments, widths, colors, strict=True):
        axes.add_artist(
            FancyArrowPatch(start, end, shrinkA=radius + 1, shrinkB=radius + 1, lw=width, color=color, **style)
        )


def _draw_nodes(axes: Axes, agent_count: int, summary: dict[str, Any]) -> None:
    positions, diameter = _compute_circular_layout(agent_count), _compute_node_diameter(agent_count)
    lost_nodes = set(summary.get("lost", ()))
    colors = [_LOST_NODE_COLOR if format_agent_name(agent) in lost_nodes else "white" for agent in range(agent_count)]
    outline: dict[str, Any] = {"linewidths": min(1.0, diameter / 6), "edgecolors": "#333333"}
    axes.scatter(positions[:, 0], positions[:, 1], s=diameter**2, color=colors, zorder=3, **outline)
    if summary.get("server"):
        box = {
            "boxstyle": "round",
            "facecolor": _LOST_NODE_COLOR if SERVER in lost_nodes else "white",
            "edgecolor": "#333333",
        }
        axes.text(0, 0, "S", ha="center", va="center", fontsize=12, bbox=box, zorder=4)
    for agent, (x, y) in enumerate(positions if agent_count <= 30 else ()):
        axes.text(x, y, str(agent), ha="center", va="center", fontsize=diameter * 0.45, zorder=4)
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    axes.set_axis_off()


def _compute_circular_layout(agent_count: int) -> Floats:
    """Return positions [agents, 2] on the unit circle, clockwise from the top."""
    angles = np.pi / 2 - 2 * np.pi * np.arange(agent_count) / agent_count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _compute_node_diameter(agent_count: int) -> float:
    """Return the diameter in points."""
    return min(22.0, 400 / agent_count)
