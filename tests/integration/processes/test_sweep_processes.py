"""Sweeps that are started as commands or scripts."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import squall
from commands import has_started, run_command, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_interrupted_sweep_resumes_its_unfinished_run(start_command, stop_signal):
    arguments = ("sweep", "microgrid", "stop.steps=800000", "--seeds", 2, "--workers", 1, "--out", "out")
    first_sweep = start_command(*arguments)
    wait_until(lambda: sum(map(has_started, Path("out").glob("*-seed*"))) == 2)
    assert "another sweep is still in progress" in run_command(*arguments).stderr
    first_sweep.send_signal(stop_signal)
    first_sweep.communicate(timeout=30)  # The pipes close only after every worker has exited.
    first_run, second_run = (squall.Result.open(path) for path in sorted(Path("out").glob("*-seed*")))
    assert (first_run.status, second_run.status) == ("finished", "interrupted")
    second_sweep = run_command(*arguments)
    assert second_sweep.returncode == 0
    assert "of which 1 are pending" in second_sweep.stderr
    assert [event["event"] for event in second_run.events()] == ["started", "resumed"]


@pytest.mark.slow
def test_script_without_main_guard_runs_a_sweep_on_local_processes():
    Path("study.py").write_text(
        "import squall\nprint(*squall.sweep('average', {'agents': [2, 3], 'stop.rounds': 20}, on='local').status)"
    )
    assert subprocess.check_output([sys.executable, "study.py"], text=True) == "finished finished\n"


@pytest.mark.slow
def test_finished_neural_run_is_skipped_until_its_data_file_changes():
    def run_sweep_command():
        return run_command("sweep", "cartpole", "stop.rounds=1", "data=notes.txt", "--out", "out")

    Path("notes.txt").write_text("first")
    assert "1 are pending" in run_sweep_command().stderr
    assert "0 are pending" in run_sweep_command().stderr
    Path("notes.txt").write_text("second")
    assert "1 are pending" in run_sweep_command().stderr
