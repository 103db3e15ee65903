"""Sweeps: grid parsing, validation, and the reuse of finished runs."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import squall
from commands import invoke_cli
from run_without_report import run_without_report
from simulation import simulate
from squall.sweeps import grid
from squall.sweeps.metric_validation import run_with_metric_validation
from squall.sweeps.planning import plan_sweep
from squall.sweeps.runner import run_sweep

FAULTY_TASK_SOURCE = """
import os
from squall_envs.average import AveragingTask, AverageSettings
import scaling

class FaultyTask(AveragingTask):
    def score(self, world_metrics, agent_arrays):
        if self.mode == "raises":
            raise RuntimeError("injected failure")
        if self.mode == "crashes":
            os._exit(9)
        return scaling.FACTOR * self.size

class Settings(AverageSettings):
    mode: str = "succeeds"

    def open(self, agent_count, seed, base_directory):
        task = FaultyTask(2, self.size, seed)
        task.mode = self.mode
        return task
"""


def write_project(directory, factor=1):
    """Write an experiment whose score is `factor` times `task.size`, and return the path of its file."""
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "faulty_task.py").write_text(FAULTY_TASK_SOURCE)
    Path(directory, "scaling.py").write_text(f"FACTOR = {factor}")
    Path(directory, "input.yaml").write_text('task: {kind: "faulty_task:Settings"}\nstop: {rounds: 5}')
    return f"{directory}/input.yaml"


def get_summary_mtimes(sweep_directory):
    """Return the modification time of each run's summary.json, by the name of the run directory."""
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(sweep_directory).glob("*/summary.json")}


def test_sweep_row_matches_the_standalone_run():
    frame = squall.sweep("average", {"network.loss": ["0%", "60%"], "stop.rounds": 12}, seeds=2)
    assert sorted(zip(frame["network.loss"], frame["seed"], strict=True)) == [
        ("0%", 1),
        ("0%", 2),
        ("60%", 1),
        ("60%", 2),
    ]
    assert frame["score"].nunique() == 4
    last_row = frame.iloc[-1]
    expected = simulate("average", "network.loss=60%", "stop.rounds=12", "seed=2").summary
    assert (last_row["score"], last_row["messages.dropped"]) == (expected["score"], expected["messages"]["dropped"])
    assert Path(frame.attrs["report"]) == Path("runs/sweep-average/report.html")


def test_sweep_continues_after_failures_and_reruns_only_failed_or_outdated_runs():
    experiment_path = write_project("project")
    all_modes = {"task.mode": ["raises", "crashes", "succeeds"]}

    def run_grid(axes):
        run_sweep([experiment_path], axes, None, "sim", Path("out"), worker_count=2, progress=False)
        entries = json.loads(Path("out/sweep.json").read_text())["runs"]
        return [squall.Result.open(Path("out", entry["folder"])) for entry in entries]

    raised, crashed, succeeded = run_grid(all_modes)
    assert (raised.status, crashed.status, succeeded.status, succeeded.score) == ("failed", "failed", "finished", 10)
    assert "injected failure" in raised.summary["reason"]
    assert "exit code 9" in crashed.summary["reason"]

    assert Path(squall.compare(crashed.folder).attrs["report"]).exists()

    initial_mtimes = get_summary_mtimes("out")
    Path("project/plots.py").write_text("# No run imports this module.")
    run_grid(all_modes)
    reused_names = [name for name, mtime in get_summary_mtimes("out").items() if mtime == initial_mtimes[name]]
    assert reused_names == [succeeded.folder.name]

    Path("project/scaling.py").write_text("FACTOR = 100")
    assert [result.score for result in run_grid({"task.mode": "succeeds", "task.size": [10, 2]})] == [1000, 200]
    assert squall.Result.open(f"out/earlier/{succeeded.folder.name}-1").score == 10


@pytest.mark.slow
def test_same_named_modules_of_two_experiments_are_isolated():
    frame = squall.sweep([write_project("old", factor=1), write_project("new", factor=3)])
    assert dict(zip(frame["experiment"], frame["score"], strict=True)) == {"old/input.yaml": 10, "new/input.yaml": 30}


def test_invalid_last_grid_point_is_rejected_before_any_run():
    process = invoke_cli("sweep", "average", "network.loss=0%,10%,120%", "--seeds", 2)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: average: network.loss: '120%' is out of range")
    assert len(process.stderr.splitlines()) == 1
    assert not Path("runs").exists()


def test_unknown_metric_stops_the_sweep_after_the_first_seed(caplog):
    axes = {"exchange.kind": ["push-sum", "rounds"], "stop.rounds": 2}
    metrics = ["server.rounds", "scor"]  # `server.rounds` is valid, although only the second condition records it.
    with pytest.raises(squall.BadInput, match=r"no run recorded 'scor'\. Did you mean 'score'"):
        run_sweep(["average"], axes, 3, "sim", Path("out"), worker_count=1, progress=False, metrics=metrics)
    assert [name.split("-")[1] for name in get_summary_mtimes("out")] == ["seed1", "seed1"]
    assert "after the first run" in caplog.text


def test_null_metric_passes_validation():
    result = run_without_report("average", "stop.rounds=2")
    assert result.summary["energy"] is None
    jobs = [SimpleNamespace(output_directory=result.folder), SimpleNamespace(output_directory=Path("pending"))]
    assert list(run_with_metric_validation(iter, jobs, ["energy"], [result.folder])) == jobs


@pytest.mark.parametrize(
    ("argument", "expected_values"),
    [
        ("a=0%, 10%,0%", ["0%", "10%"]),
        ("a=0ms..20ms,1e-3,500_000,", ["0ms..20ms", "0.001", "500000"]),
        ("a={kind: rounds, phi: 1},[1, 2]", ["{kind: rounds, phi: 1}", "[1, 2]"]),
        ("a='x,y',null", ["'x,y'", "null"]),
        ("a=100,200", ["100", "200"]),
    ],
)
def test_grid_values_are_split_at_top_level_commas(argument, expected_values):
    assert grid.expand_grid(grid.parse_grid([argument]), 1) == [{"a": value} for value in expected_values]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stop.steps=10,000"], r"not digit groups\. Write 1000 or 1_000"),
        (["a=1", "A=2"], "given twice"),
        (["a="], "expected a key and at least one value"),
        ([f"{key}={','.join(map(str, range(1, 100)))}" for key in "abc"], "the limit is 100,000"),
    ],
    ids=["digit-groups", "duplicate-key", "no-values", "too-many-runs"],
)
def test_invalid_grid_is_rejected(arguments, message):
    with pytest.raises(squall.BadInput, match=message):
        grid.expand_grid(grid.parse_grid(arguments), 1)


def test_preset_does_not_override_a_swept_key_of_its_section():
    runs = plan_sweep(["average"], {"network.delay": ["1ms", "1s"], "network.preset": "wifi"}, None, "sim", 1).runs
    assert [run.settings["network"]["delay"] for run in runs] == ["1ms", "1s"]


def test_sweep_does_not_overwrite_user_files():
    Path("runs.csv").write_text("user data")
    with pytest.raises(squall.BadInput, match=r"contains runs\.csv"):
        squall.sweep("average", out=".")
    assert Path("runs.csv").read_text() == "user data"
