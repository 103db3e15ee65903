"""Data frames for a comparison of runs, and their export as CSV that is safe from formula injection."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from squall.report.intervals import X_AXIS_LABELS, compute_band, compute_final_interval
from squall.report.run_comparison import EXPERIMENT_KEY, Condition, RunComparison, format_unfinished_counts

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def build_runs_table(comparison: RunComparison) -> pd.DataFrame:
    """Return a row for each run. A metric that has the name of a setting gets the suffix " (metric)"."""
    keys = dict.fromkeys(
        [EXPERIMENT_KEY, *comparison.factors, *(key for run in comparison.runs for key in run.swept_values)]
    )
    rows = []
    for run in comparison.runs:
        labels = {key: run.get_setting(key) for key in keys} | {"seed": run.seed, "status": run.status}
        metrics = {
            f"{name} (metric)" if name in labels else name: value
            for name, value in ({"score": math.nan} | run.final_metrics).items()
        }
        rows.append({**labels, **metrics, "reason": run.reason, "run": str(run.directory)})
    return pd.DataFrame(rows)


def build_conditions_table(comparison: RunComparison) -> pd.DataFrame:
    """Return a row for each condition, with each metric's mean and 95% margin over its finished runs."""
    rows = []
    for condition in comparison.conditions:
        row: dict[str, Any] = {key: condition.runs[0].get_setting(key) for key in comparison.differing_keys}
        row |= {"runs": len(condition.runs), "finished": len(condition.finished_runs)}
        for metric in comparison.metric_names:
            row[f"{metric} mean"], row[f"{metric} margin"] = compute_final_interval(condition.finished_runs, metric)
        rows.append(row)
    return pd.DataFrame(rows)


def build_curves_table(comparison: RunComparison, metrics: Sequence[str]) -> pd.DataFrame:
    """Return a row for each point of each condition's confidence bands."""
    frames = [
        pd.DataFrame(
            condition.levels
            | {"metric": metric, "against": x_metric, "x": band.x}
            | {"mean": band.mean, "margin": band.margin, "seeds": band.seed_count}
        )
        for condition in comparison.conditions
        for metric in metrics
        for x_metric in X_AXIS_LABELS
        if (band := compute_band(condition.finished_runs, metric, x_metric))
    ]
    return pd.concat(frames) if frames else pd.DataFrame(columns=["metric", "against", "x", "mean", "margin", "seeds"])


def format_overview(comparison: RunComparison) -> str:
    """Return a plain-text table with the score and the run counts of each condition."""
    rows = [
        condition.levels
        | {
            "score": format_score(condition),
            "runs": str(len(condition.runs)),
            "": format_unfinished_counts(condition.runs),
        }
        for condition in comparison.conditions
    ]
    return pd.DataFrame(rows).to_string(index=False, max_rows=60, max_colwidth=40)


def format_score(condition: Condition) -> str:
    """Return the mean final score and its margin. One seed has no margin, and no score gives an empty string."""
    mean, margin = compute_final_interval(condition.finished_runs, "score")
    if math.isnan(margin):
        return "" if math.isnan(mean) else f"{mean:.4g}"
    return f"{mean:.4g} \N{PLUS-MINUS SIGN} {margin:.2g}"


def to_csv(frame: pd.DataFrame) -> bytes:
    """Encode `frame` as CSV with escaped formulas, and with the byte order mark by which Excel detects UTF-8."""
    text_columns = frame.select_dtypes(exclude="number")
    escaped = frame.assign(**{name: column.map(_escape_formula) for name, column in text_columns.items()})  # type: ignore[arg-type]
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Signed numbers are unchanged."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES):
        try:
            float(cell)
        except ValueError:
            return f"'{cell}"
    return cell
