"""Comparison of runs: conditions, confidence intervals, tables and figures."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import squall
from squall.report import intervals, tables
from squall.report.panels import conditions
from squall.report.run_comparison import RunComparison


def write_run(directory, seed, scores, status="finished", reason="", **settings):
    """Write a minimal run directory with one row of metrics per entry of `scores`, 100 steps apart."""
    (directory := Path(directory)).mkdir(parents=True)
    (directory / "experiment.yaml").write_text(json.dumps({"name": "study", "seed": seed} | settings))
    rows = [{"format": 1, "steps": 100 * index, "score": score} for index, score in enumerate(scores)]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "summary.json").write_text(json.dumps(rows[-1] | {"status": status, "reason": reason}))


def load_comparison(*directories):
    return RunComparison.from_directories(map(Path, directories))


def collect_figure_texts(panel):
    return {text.get_text() for text in panel.figure.findobj(lambda artist: hasattr(artist, "get_text"))}


def test_confidence_band_is_students_t_interval_and_includes_runs_that_end_early():
    for seed, scores in enumerate([[0, 4], [0, 1, 2], [0, 3, 9]]):
        write_run(f"runs/{seed}", seed, scores)
    write_run("runs/duplicate", 2, [0, 3, 9])
    (condition,) = load_comparison("runs", "runs/0").conditions
    band = intervals.compute_band(condition.runs, "score", "steps")
    expected = stats.t.interval(0.95, 2, 5, stats.sem([4, 2, 9]))
    assert (band.x[-1], band.seed_count, len(condition.runs)) == (200, 3, 4)
    assert band.mean[-1] + np.array([-1, 1]) * band.margin[-1] == pytest.approx(expected)
    assert intervals.compute_final_interval(condition.runs, "score") == pytest.approx((5, expected[1] - 5))


def test_keys_determined_by_a_kind_differ_but_are_not_factors():
    exchanges = {"kind": "push-sum", "graph": "ring"}, {"kind": "rounds", "phi": 1}
    for index, (exchange, delay) in enumerate(itertools.product(exchanges, ["1s", "20ms", "0s"])):
        write_run(f"runs/{index}", 0, [0, index], network={"delay": delay, "loss": "1%"}, exchange=exchange)
    comparison = load_comparison("runs")
    assert comparison.factors == ["exchange.kind", "network.delay"]
    assert set(comparison.differing_keys) == {*comparison.factors, "exchange.graph", "exchange.phi"}
    (panel,) = conditions.plot_against_factor(comparison, "score", "network.delay")
    assert panel.figure.axes[0].lines[0].get_xydata().tolist() == [[0, 2], [0.02, 1], [1, 0]]


def test_failed_and_diverged_runs_are_counted_on_every_plot_and_excluded_from_means():
    write_run("runs/a", 0, [0, 1], learning_rate=1)
    write_run("runs/b", 0, [0, 2], learning_rate=2)
    write_run("runs/c", 1, [0, 7, None], learning_rate=2)
    write_run("runs/d", 2, [0, 1e200], learning_rate=2)
    write_run("runs/e", 3, [0, 50], "failed", "injected failure", learning_rate=2)
    comparison = load_comparison("runs")
    statuses = list(tables.build_runs_table(comparison)["status"])
    assert statuses == ["finished", "finished", "diverged", "diverged", "failed"]
    assert list(tables.build_conditions_table(comparison)["score mean"]) == [1, 2]
    (factor_panel,) = conditions.plot_against_factor(comparison, "score", "learning_rate")
    (curve_panel,) = conditions.plot_curves(comparison, "score", "steps")
    heading = "Of 5 runs, not in the means: 2 diverged, 1 failed"
    assert {heading, "\N{MULTIPLICATION SIGN}3"} <= collect_figure_texts(factor_panel)
    assert {heading, "2 (2 diverged, 1 failed)"} <= collect_figure_texts(curve_panel)
    assert curve_panel.figure.axes[0].get_ylim()[1] < 3


def test_experiment_names_are_escaped_in_html_figures_and_csv():
    names = ["=cmd|'/c calc'!A0", "<script>alert(1)</script>", "$\\broken{$", "_-5"]
    for index, name in enumerate(names):
        write_run(f"runs/{index}", 0, [0, -index], name=name)
    frame = squall.compare("runs", out="out", figures=["PDF,svg", "png"])
    assert list(frame["experiment"]) == names
    assert not re.search("<script|https?:", Path("out/report.html").read_text())
    with Path("out/runs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["experiment"] for row in rows] == [f"'{names[0]}", *names[1:]]
    assert rows[1]["score"] == "-1"
    for suffix, magic_bytes in {"pdf": b"%PDF", "png": b"\x89PNG", "svg": b"<?xm"}.items():
        assert Path(f"out/figures/score-against-steps.{suffix}").read_bytes()[:4] == magic_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"directories": "missing"}, "missing: no run was found here"),
        ({"metrics": ["scor"]}, "Did you mean 'score'"),
        ({"figures": ["jpg"]}, "'jpg' is not a format"),
        ({"out": "runs/a"}, "already contains a run"),
    ],
    ids=["directories", "metrics", "figures", "out"],
)
def test_invalid_argument_is_rejected_before_any_file_is_written(arguments, message):
    write_run("runs/a", 0, [0, 1])
    write_run("runs/b", 1, [0, 1])
    initial_paths = set(Path().rglob("*"))
    with pytest.raises(squall.BadInput, match=message):
        squall.compare(**{"directories": "runs"} | arguments)
    assert set(Path().rglob("*")) == initial_paths


def test_runs_with_identical_settings_and_seed_are_separate_conditions():
    write_run("simulated", 0, [0, 1])
    write_run("real", 0, [0, 2])
    assert [condition.levels for condition in load_comparison("simulated", "real").conditions] == [
        {"run directory": "simulated"},
        {"run directory": "real"},
    ]
