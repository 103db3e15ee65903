"""The HTML page that compares conditions, which are groups of runs that differ only in their seed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from squall.report import rendering, tables
from squall.report.intervals import X_AXIS_LABELS
from squall.report.panels import Panel, conditions
from squall.report.run_comparison import FINISHED, RunComparison, format_unfinished_counts

_MAX_PANELS_PER_METRIC, _MAX_TABLE_ROWS, _MAX_EXTRA_COLUMNS = 24, 500, 40
_COST_METRICS = ("messages.bytes", "energy", "clock_seconds")


def render_comparison(comparison: RunComparison, paths: list[Path], metrics: Sequence[str]) -> tuple[str, list[Panel]]:
    """Return the page's HTML and its panels. The title is made from `paths`. Without `metrics`, plot the score."""
    max_panels = _MAX_PANELS_PER_METRIC * max(len(metrics), 1)
    panels = list(islice(_iterate_panels(comparison, metrics), max_panels))
    chart_counts = Counter(panel.title for panel in panels).values()
    html = rendering.render_template(
        "comparison",
        title=", ".join(path.resolve().name for path in paths[:3]) + (", ..." if len(paths) > 3 else ""),
        comparison=comparison,
        panels=panels,
        has_reached_panel_limit=len(panels) == max_panels or conditions.MAX_CHARTS in chart_counts,
        rows=[(condition, tables.format_score(condition)) for condition in comparison.conditions[:_MAX_TABLE_ROWS]],
        setting_keys=comparison.differing_keys[: len(comparison.factors) + _MAX_EXTRA_COLUMNS],
        unfinished_runs=[run for run in comparison.runs if run.status != FINISHED],
        max_rows=_MAX_TABLE_ROWS,
        format_unfinished_counts=format_unfinished_counts,
    )
    return html, panels


def _iterate_panels(comparison: RunComparison, metrics: Sequence[str]) -> Iterator[Panel]:
    """Yield the panels in order of priority, starting with the factor that has the most levels."""
    factors = sorted(comparison.factors, key=lambda factor: -len(comparison.list_levels(factor)))
    for metric in metrics or ["score"]:
        for factor in factors:
            yield from conditions.plot_against_factor(comparison, metric, factor)
        for x_metric in X_AXIS_LABELS:
            yield from conditions.plot_curves(comparison, metric, x_metric)
    if factors and not metrics:  # The default report also shows each cost that varies between runs.
        for metric in _COST_METRICS:
            if len({round(run.final_metrics[metric], 6) for run in comparison.runs if metric in run.final_metrics}) > 1:
                yield from conditions.plot_against_factor(comparison, metric, factors[0])
