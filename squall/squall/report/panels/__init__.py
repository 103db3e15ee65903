"""Panels, the captioned figures of a report, and the helpers that plot functions share.

A plot function for one run returns None if the run has no data for its panel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from squall.run_directory.jsonl import Row
from squall.run_directory.metrics import DIVERGENCE_THRESHOLD, sample_indices_evenly
from squall_core.arrays import Floats

MAX_POINTS = 1000
FIGURE_SIZE = 5.2, 3.3
"""In inches. At this size the text is legible on a phone, or in one column of a paper."""
WIDE_FIGURE_SIZE = 6, 3.6
BLUE, GREEN, ORANGE, RED, GRAY = "#1f66b3", "#2a8a4a", "#e0a020", "#c0262d", "#777777"
Rows = list[Row]


@dataclass(frozen=True)
class RunData:
    """A run's summary.json and the rows of its logs, as `Result` returns them."""

    summary: dict[str, Any]
    metrics: Rows
    rounds: Rows
    air_slots: Rows
    similarity: Rows


@dataclass(frozen=True)
class Panel:
    title: str
    """The heading, from which `--figures` also derives the file name."""
    caption: str
    figure: Figure
    subtitle: str = ""
    """Distinguishes the file names of panels that have the same title."""


def extract_series(rows: Rows, get_value: Callable[[Row], Any], x_key: str = "steps") -> tuple[Floats, Floats]:
    """Return row[`x_key`] as x [T], and `get_value`(row) as y [T] or [T, K], subsampled to T <= MAX_POINTS.

    Rows for which `get_value` returns None are skipped. Diverged values, and nulls within a list, become NaN.
    """
    points = [(row[x_key], value) for row in rows if (value := get_value(row)) is not None]
    indices = sample_indices_evenly(len(points), MAX_POINTS)
    x, y = (np.array([points[index][column] for index in indices], float) for column in (0, 1))
    return x, np.where(abs(y) < DIVERGENCE_THRESHOLD, y, np.nan)


def create_axes(y_label: str, x_label: str = "steps") -> tuple[Figure, Axes]:
    figure = Figure(FIGURE_SIZE)
    axes = figure.add_axes((0.17, 0.15, 0.8, 0.8), xlabel=x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    return figure, axes
