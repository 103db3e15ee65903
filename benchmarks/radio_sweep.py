"""Sweep the threshold and the power of the analog uplink, and write the plots of docs/over-the-air.md.

radio_sweep.py error       the `average` task at the paper's scale (a few minutes)
radio_sweep.py learning    LunarLander with the paper's learner at a smaller scale (about half an hour)
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from matplotlib.figure import Figure

import squall

PLOTS_DIRECTORY = Path(__file__).parent.parent / "docs/plots"
UPLINK_FORMS = "orthogonal", "superposition"
OVERRIDE_TEMPLATES = {"threshold": "exchange.air.threshold={}", "power": "network.radio.power={}W"}
AXIS_LABELS = {"threshold": "threshold on |h|, at 5.5 W", "power": "power in W, at a threshold of 1e-6"}
PAPER_RANGES = {"threshold": (1e-9, 1e-4), "power": (4, 5.5)}

Grid = dict[str, list[float]]
"""The values of each swept parameter."""
Curves = dict[tuple[str, str], list[float]]
"""For each (swept parameter, series name), the metric at each value of the parameter."""


def run_wireless_example(overrides: list[str]) -> dict[str, Any]:
    """Return the summary of a run of the `wireless` example."""
    with tempfile.TemporaryDirectory() as run_directory:
        return squall.run("wireless", out=run_directory, overrides=overrides).summary


def run_sweep(
    grid: Grid, overrides_by_series: dict[str, list[str]], get_metric: Callable[[dict[str, Any]], float]
) -> Curves:
    """Vary one parameter of `grid` at a time for each series, and apply `get_metric` to each run's summary."""
    jobs = {
        (parameter, series): [[*overrides, OVERRIDE_TEMPLATES[parameter].format(value)] for value in values]
        for parameter, values in grid.items()
        for series, overrides in overrides_by_series.items()
    }
    curves = {}
    with ProcessPoolExecutor() as executor:
        pending = {key: executor.map(run_wireless_example, overrides) for key, overrides in jobs.items()}
        for (parameter, series), summaries in pending.items():
            curves[parameter, series] = [get_metric(summary) for summary in summaries]
            points = zip(grid[parameter], curves[parameter, series], strict=True)
            print(parameter, series, *(f"{x:g}: {y:.3g}," for x, y in points), flush=True)
    return curves


def save_plot(name: str, grid: Grid, curves: Curves, **axes_properties: str) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    axes_by_parameter = dict(zip(grid, figure.subplots(1, 2, sharey=True), strict=True))
    for (parameter, series), values in curves.items():
        axes_by_parameter[parameter].plot(grid[parameter], values, "o-", markersize=4, label=series)
    for parameter, axes in axes_by_parameter.items():
        axes.axvspan(*PAPER_RANGES[parameter], color="#dddddd", label="the paper's range")
        axes.set(xscale="log", xlabel=AXIS_LABELS[parameter], **axes_properties)
        axes.label_outer()
    axes.legend(frameon=False)
    PLOTS_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(PLOTS_DIRECTORY / f"{name}.png", dpi=100)


def plot_aggregation_error() -> None:
    grid = {
        "threshold": [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 2e-2, 3e-2, 5e-2],
        "power": [*np.logspace(-10, 0, 11), 4, 5.5],
    }
    base_overrides = ["task={kind: average, size: 3589}", "learner=idle", "stop.rounds=20"]
    overrides_by_series = {form: [*base_overrides, f"exchange.air.form={form}"] for form in UPLINK_FORMS}
    curves = run_sweep(grid, overrides_by_series, lambda summary: summary["air"]["error"])
    save_plot("error", grid, curves, yscale="log", ylabel="aggregation error")


def plot_final_return() -> None:
    grid = {"threshold": [1e-9, 1e-6, 1e-4, 1e-2, 3e-2, 5e-2], "power": [1e-8, 1e-6, 1e-5, 1e-3, 4, 5.5]}
    overrides_by_series = {f"seed {seed}": [f"seed={seed}", "agents=10", "stop={rounds: 150}"] for seed in (0, 1)}
    curves = run_sweep(grid, overrides_by_series, lambda summary: summary["score"])
    save_plot("learning", grid, curves, ylabel="mean return at the end")


if __name__ == "__main__":
    studies = {"error": plot_aggregation_error, "learning": plot_final_return}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    studies[parser.parse_args().study]()
