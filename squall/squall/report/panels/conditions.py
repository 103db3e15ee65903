"""Panels that compare conditions: a metric's curve during the runs, and its final value against each factor.

A factor is a setting that varies, a level is one of its values, and a condition is a group of runs with equal levels.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator

from squall.report.intervals import X_AXIS_LABELS, compute_band, compute_final_interval, extract_curve
from squall.report.panels import BLUE, FIGURE_SIZE, GRAY, RED, Panel, create_axes
from squall.report.run_comparison import FINISHED, Condition, RunComparison, RunRecord, format_unfinished_counts
from squall.run_directory.metrics import sample_indices_evenly
from squall_core.config import units

# Based on the colorblind-safe Okabe-Ito palette, without red, which marks unfinished runs.
_COLORS = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000", "#8a6d3b", GRAY)
MAX_CHARTS = 6
"""The maximum number of panels into which one plot is split."""
_MAX_LEGEND_ENTRIES, _MAX_NUMERIC_TICKS, _MAX_CATEGORY_TICKS, _MAX_LABEL_LENGTH = 10, 10, 30, 40
_DIMENSIONS = (units.TIME, units.POWER, units.RATE, units.SIZE, units.FREQUENCY, units.LENGTH)


@dataclass(frozen=True)
class _Line:
    label: str
    color: Any
    conditions: list[Condition]

    @property
    def runs(self) -> list[RunRecord]:
        return [run for condition in self.conditions for run in condition.runs]


@dataclass(frozen=True)
class _Chart:
    subtitle: str
    """The levels that all its lines share, as "key = level, ..."."""
    legend_title: str
    lines: list[_Line]


def plot_against_factor(comparison: RunComparison, metric: str, factor: str) -> list[Panel]:
    """Plot the final value of `metric` against the levels of `factor`, with error bars over seeds."""
    return _collect_with_shared_y_limits(_iterate_factor_panels(comparison, metric, factor))


def plot_curves(comparison: RunComparison, metric: str, x_metric: str) -> list[Panel]:
    """Plot `metric` against `x_metric` during the runs, with a confidence band for each condition."""
    return _collect_with_shared_y_limits(_iterate_curve_panels(comparison, metric, x_metric))


def _collect_with_shared_y_limits(lazy_panels: Iterator[Panel]) -> list[Panel]:
    panels = list(islice(lazy_panels, MAX_CHARTS))
    limits = [limit for panel in panels for limit in panel.figure.axes[0].get_ylim()]
    for panel in panels:
        panel.figure.axes[0].set_ylim(min(limits), max(limits))
    return panels


def _iterate_factor_panels(comparison: RunComparison, metric: str, factor: str) -> Iterator[Panel]:
    numbers = _parse_numeric_levels(levels := _sort_levels(comparison.list_levels(factor)))
    x_by_level = dict(zip(levels, numbers or range(len(levels)), strict=True))
    for chart in _split_into_charts(comparison, [other for other in comparison.factors if other != factor]):
        figure, axes = create_axes(_get_y_label(comparison, metric), _format_label(factor))
        for index, line in enumerate(chart.lines):
            conditions = sorted(line.conditions, key=lambda condition: x_by_level[condition.levels[factor]])
            # On a categorical axis, offset the lines so that their error bars do not overlap.
            offset = 0 if numbers else 0.5 * ((index + 0.5) / len(chart.lines) - 0.5)
            x = np.array([x_by_level[condition.levels[factor]] + offset for condition in conditions])
            mean, margin = np.array(
                [compute_final_interval(condition.finished_runs, metric) for condition in conditions]
            ).T
            axes.errorbar(x, mean, margin, fmt="o-" if numbers else "o", color=line.color, markersize=4, capsize=3)
        _mark_unfinished_counts(axes, chart, factor, x_by_level)
        if numbers and 0 < 100 * numbers[0] <= numbers[-1]:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        _set_level_ticks(axes, x_by_level, is_numeric=bool(numbers))
        _finalize_chart(axes, metric, chart, has_counts_in_legend=False)
        caption = "The final value of each run: the mean over seeds, with its 95% confidence interval."
        yield Panel(f"{metric} against {factor}", caption, figure, chart.subtitle)


def _iterate_curve_panels(comparison: RunComparison, metric: str, x_metric: str) -> Iterator[Panel]:
    for chart in _split_into_charts(comparison, comparison.factors):
        bands = [compute_band(line.conditions[0].finished_runs, metric, x_metric) for line in chart.lines]
        unfinished_curves = [
            curve
            for line in chart.lines
            for run in line.runs
            if run.status != FINISHED and (curve := extract_curve(run, metric, x_metric))
        ]
        if not (any(bands) or unfinished_curves):
            continue
        figure, axes = create_axes(_get_y_label(comparison, metric), X_AXIS_LABELS[x_metric])
        for line, band in zip(chart.lines, bands, strict=True):
            if band:
                axes.plot(band.x, band.mean, color=line.color, linewidth=1.6)
                lower, upper = band.mean - band.margin, band.mean + band.margin
                axes.fill_between(band.x, lower, upper, color=line.color, alpha=0.18, linewidth=0)
        _finalize_chart(axes, metric, chart, has_counts_in_legend=True)
        axes.autoscale_view()
        # The bands set the y-limits, because one diverged run would flatten all other curves.
        for x, y in unfinished_curves:
            axes.plot(x, y, ":", color=RED, linewidth=0.8, scaley=not any(bands))
        caption = "The mean over seeds, with its 95% confidence band." + (
            " Dotted: runs that did not finish." if unfinished_curves else ""
        )
        yield Panel(f"{metric} against {X_AXIS_LABELS[x_metric]}", caption, figure, chart.subtitle)


def _split_into_charts(comparison: RunComparison, factors: Sequence[str]) -> Iterator[_Chart]:
    """Yield charts that together have a line for each combination of the levels of `factors`.

    If there are more combinations than colors, the color shows only the factor with the most levels, and each
    combination of the other factors gets a separate chart.
    """
    levels = {key: _sort_levels(comparison.list_levels(key)) for key in factors}
    combinations = {tuple(map(condition.levels.get, factors)) for condition in comparison.conditions}
    color_factors = factors if len(combinations) <= len(_COLORS) else [max(factors, key=lambda key: len(levels[key]))]
    charts: defaultdict[str, defaultdict[str, list[Condition]]] = defaultdict(lambda: defaultdict(list))
    for condition in sorted(
        comparison.conditions, key=lambda condition: [levels[key].index(condition.levels[key]) for key in factors]
    ):
        subtitle = ", ".join(f"{key} = {condition.levels[key]}" for key in factors if key not in color_factors)
        charts[subtitle][", ".join(condition.levels[key] or "not set" for key in color_factors)].append(condition)
    labels = list(dict.fromkeys(label for lines in charts.values() for label in lines))
    uses_colormap = len(labels) > len(_COLORS) or (len(labels) > 3 and _parse_numeric_levels(labels))
    palette = colormaps["viridis"](np.linspace(0, 0.9, len(labels))) if uses_colormap else _COLORS
    colors = dict(zip(labels, palette, strict=False))
    for subtitle, lines in charts.items():
        yield _Chart(subtitle, ", ".join(color_factors), [_Line(label, colors[label], lines[label]) for label in lines])


def _mark_unfinished_counts(axes: Axes, chart: _Chart, factor: str, x_by_level: dict[str, float]) -> None:
    """Write the number of unfinished runs above the x-axis, at each level of `factor` that has any."""
    counts = Counter(run.get_setting(factor) for line in chart.lines for run in line.runs if run.status != FINISHED)
    alignment: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "bottom"}
    for level, count in counts.items():
        axes.text(x_by_level[level], 0.01, f"\N{MULTIPLICATION SIGN}{count}", color=RED, weight="bold", **alignment)


def _set_level_ticks(axes: Axes, x_by_level: dict[str, float], is_numeric: bool) -> None:
    indices = sample_indices_evenly(len(x_by_level), _MAX_NUMERIC_TICKS if is_numeric else _MAX_CATEGORY_TICKS)
    levels = [list(x_by_level)[index] for index in indices]
    axes.set_xticks(
        [x_by_level[level] for level in levels], [_format_label(level or "not set", 20) for level in levels]
    )
    if not is_numeric:
        axes.set_xlim(-0.5, len(x_by_level) - 0.5)
    if len(levels) * max(map(len, levels)) > 40:  # Horizontal labels would overlap.
        for label in axes.get_xticklabels():
            label.set(rotation=30, ha="right", fontsize="small")


def _finalize_chart(axes: Axes, metric: str, chart: _Chart, has_counts_in_legend: bool) -> None:
    """Add the titles and the legend, and set the y-axis scale and the layout."""
    runs = [run for line in chart.lines for run in line.runs]
    if counts := format_unfinished_counts(runs):
        axes.set_title(f"Of {len(runs):,} runs, not in the means: {counts}", color=RED, size="small", loc="left")
    figure: Any = axes.figure
    if chart.subtitle:
        figure.suptitle(_format_label(chart.subtitle, 2 * _MAX_LABEL_LENGTH), size="medium")
    if metric == "score":
        _configure_score_axis(axes, runs)
    if axes.get_yscale() == "linear" and not 1e-2 < max(map(abs, axes.get_ylim())) < 1e4:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_subplotspec(figure.add_gridspec()[0])  # Constrained layout only moves axes that are in a grid.
    figure.set_layout_engine("constrained")
    if chart.legend_title:
        _add_legend(figure, chart, has_counts_in_legend)


def _configure_score_axis(axes: Axes, runs: list[RunRecord]) -> None:
    """Mark the optimal score if the runs share one, and use a log scale for a loss that spans over two decades."""
    finished_runs = [run for run in runs if run.status == FINISHED]
    optima = {run.score_properties.get("optimal_score") for run in finished_runs}
    if len(optima) == 1 and (optimum := optima.pop()) is not None:
        axes.axhline(optimum, color=GRAY, linestyle="--", linewidth=1)
        axes.text(
            0.01,
            optimum,
            "exact optimum",
            transform=axes.get_yaxis_transform(),
            va="bottom",
            color=GRAY,
            size="x-small",
        )
    if all(run.score_properties.get("lower_is_better", True) for run in runs):
        scores = [score for run in finished_runs for score in run.curves.get("score", ())]
        if 0 < 100 * np.nanmin([math.inf, *scores]) < np.nanmax([0, *scores]):
            axes.set_yscale("log")


def _add_legend(figure: Figure, chart: _Chart, has_unfinished_counts: bool) -> None:
    """Put the legend to the right of the axes, or below them in two columns if its labels are long."""
    lines = [chart.lines[index] for index in sample_indices_evenly(len(chart.lines), _MAX_LEGEND_ENTRIES)]
    labels = [
        _format_label(line.label)
        + (f" ({counts})" if has_unfinished_counts and (counts := format_unfinished_counts(line.runs)) else "")
        for line in lines
    ]
    is_below = max(map(len, [*labels, chart.legend_title])) > 16
    figure.legend(
        [Line2D([], [], color=line.color, linewidth=2.5) for line in lines],
        labels,
        title=_format_label(chart.legend_title, 2 * _MAX_LABEL_LENGTH),
        loc="outside lower center" if is_below else "outside right center",
        ncols=2 if is_below else 1,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
    )
    figure.set_figheight(FIGURE_SIZE[1] + (0.2 * (1 + len(lines) / 2) if is_below else 0))


def _get_y_label(comparison: RunComparison, metric: str) -> str:
    names = {run.score_properties["score_name"] for run in comparison.runs if "score_name" in run.score_properties}
    return names.pop() if metric == "score" and len(names) == 1 else X_AXIS_LABELS.get(metric, metric)


def _format_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncate `text` and escape its dollar signs, which Matplotlib would parse as mathtext."""
    truncated = text if len(text) <= max_length else f"{text[: max_length - 1]}\N{HORIZONTAL ELLIPSIS}"
    return truncated.replace("$", r"\$")


def _sort_levels(levels: list[str]) -> list[str]:
    """Sort numeric `levels` by value. Other levels keep their order."""
    numbers = _parse_numeric_levels(levels)
    return [level for _, level in sorted(zip(numbers, levels, strict=True))] if numbers else levels


def _parse_numeric_levels(levels: list[str]) -> list[float]:
    """Return `levels` as distinct finite numbers, or [] if that is not possible.

    They must all be numbers or percentages, or all be quantities of one dimension. A range counts as its midpoint.
    """
    for dimension in (None, *_DIMENSIONS):
        with suppress(ValueError):
            numbers = [
                dimension.parse_range(level).interpolate(0.5) if dimension else _parse_number(level) for level in levels
            ]
            if len(set(numbers)) == len(levels) and np.isfinite(numbers).all():
                return numbers
    return []


def _parse_number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
