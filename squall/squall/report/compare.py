"""`squall report` and `squall.compare`: write the HTML page, CSV files and figure files for one or more runs."""

import itertools
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from squall.report import rendering, run_page, tables
from squall.report.formats import parse_figure_formats
from squall.report.panels import Panel
from squall.report.run_comparison import RunComparison, is_run
from squall.run_directory import COMPARISON_FILES, REPORT_FILE, SUMMARY_FILE, SWEEP_FILE
from squall.run_directory.allocation import reserve_directory, to_slug
from squall.run_directory.atomic_io import write_atomically
from squall.run_directory.metrics import extract_scalars, require_recorded
from squall.run_directory.results import Result
from squall_core.errors import BadInput

_PathArgument = str | PathLike[str]


def compare(
    directories: _PathArgument | Sequence[_PathArgument],
    *,
    out: _PathArgument | None = None,
    metrics: Sequence[str] = (),
    figures: Sequence[str] = (),
) -> pd.DataFrame:
    """Write a report, and return a data frame with a row for each run and the page's path in `attrs["report"]`.

    Args:
        directories: Run directories, sweep directories, or directories that contain them.
        out: The output directory. By default, that of the run or sweep if only one is given, or a new one in ./runs.
        metrics: The metrics to plot instead of the score, such as "messages.lost".
        figures: The formats in which each figure is also saved: "pdf", "svg" or "png".
    """
    paths = [Path(directories)] if isinstance(directories, str | PathLike) else list(map(Path, directories))
    figure_formats = parse_figure_formats(figures)
    comparison = RunComparison.from_directories(paths)
    metrics = [metrics] if isinstance(metrics, str) else metrics
    require_recorded(metrics, comparison.metric_names)
    output_directory = _resolve_output_directory(paths, None if out is None else Path(out))
    runs_table = tables.build_runs_table(comparison)
    if len(paths) == 1 and is_run(paths[0]) and (paths[0] / SUMMARY_FILE).exists():
        run = run_page.load_run_data(result := Result.open(paths[0]))
        html = run_page.render_run_page(result, panels := run_page.build_panels(run, metrics))
        csv_tables = {"metrics": pd.DataFrame(map(extract_scalars, run.metrics))}
    else:
        from squall.report import comparison_page

        html, panels = comparison_page.render_comparison(comparison, paths, metrics)
        csv_tables = {
            "runs": runs_table,
            "conditions": tables.build_conditions_table(comparison),
            "curves": tables.build_curves_table(comparison, metrics or ["score"]),
        }
    write_atomically(output_directory / REPORT_FILE, html.encode())
    for name, table in csv_tables.items():
        write_atomically(output_directory / f"{name}.csv", tables.to_csv(table))
    overview, figure_directory = tables.format_overview(comparison), output_directory / "figures"
    if figure_formats:
        _save_figures(panels, figure_formats, figure_directory)
    elif figure_directory.exists():
        overview += f"\n{figure_directory} is from an earlier report. Add --figures to regenerate it."
    runs_table.attrs |= {"report": str(output_directory / REPORT_FILE), "table": overview}
    return runs_table


def _resolve_output_directory(paths: list[Path], out: Path | None) -> Path:
    """Return the directory for the report on `paths`. An earlier report is the only thing that may be overwritten."""
    is_single_source = len(paths) == 1 and (is_run(paths[0]) or (paths[0] / SWEEP_FILE).is_file())
    if is_single_source and (out is None or out.resolve() == paths[0].resolve()):
        return paths[0]
    if out and (out / SWEEP_FILE).exists():
        raise BadInput(f"{out}: this directory contains a sweep and its report. Specify a different --out.")
    existing_files = [name for name in COMPARISON_FILES if out and (out / name).exists()]
    if out and len(existing_files) == len(COMPARISON_FILES):  # An earlier comparison.
        return out
    directory = reserve_directory(out, "report")
    if existing_files:
        raise BadInput(f"{out}: the report would overwrite {existing_files[0]}. Specify a different --out.")
    return directory


def _save_figures(panels: list[Panel], figure_formats: list[str], directory: Path) -> None:
    """Name each file after its panel's title and subtitle, with a numeric suffix if that name is repeated."""
    used_names = set()
    for panel in panels:
        directory.mkdir(exist_ok=True)
        slug = to_slug(f"{panel.title} {panel.subtitle}").lower()
        candidates = (slug if number == 1 else f"{slug}-{number}" for number in itertools.count(1))
        used_names.add(name := next(name for name in candidates if name not in used_names))
        for extension in figure_formats:
            write_atomically(directory / f"{name}.{extension}", rendering.render_figure(panel.figure, extension))
