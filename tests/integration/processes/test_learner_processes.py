"""The simulator with its learners in forked processes."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from commands import has_started, wait_until
from simulation import simulate

CARTPOLE = {"agents": 3, "task": {"kind": "gymnasium", "env": "CartPole-v1", "copies": 2}, "stop": {"rounds": 6}}
PONG = {"task": {"kind": "pong", "copies": 2}, "learner": {"practice": {"initial": 128, "every": 3, "steps": 64}}}


@pytest.mark.parametrize(
    ("experiment", "overrides"),
    [
        pytest.param(CARTPOLE, ["network.loss=20%", "faults=[{at: 0.1s, for: 0.1s, crash: 1}]"], id="faults"),
        pytest.param(CARTPOLE, ["exchange.kind=none"], marks=pytest.mark.slow, id="no-exchange"),
        pytest.param("ota", ["stop={score: 60}"], marks=pytest.mark.slow, id="over-the-air"),
        pytest.param(PONG, ["stop.rounds=12"], marks=pytest.mark.slow, id="practice"),
    ],
)
def test_results_on_one_and_two_cores_are_bit_identical(experiment, overrides):
    serial_run, child_cpu_seconds = simulate(experiment, *overrides), os.times().children_user
    parallel_run = simulate(experiment, *overrides, cores=2)
    assert os.times().children_user > child_cpu_seconds
    assert (serial_run.summary["status"], serial_run.rows) == ("finished", parallel_run.rows)
    assert {name: array.tobytes() for name, array in serial_run.model.items()} == {
        name: array.tobytes() for name, array in parallel_run.model.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(("target", "expected_exit_code"), [("parent", -signal.SIGKILL), ("learner", 1)])
def test_all_processes_exit_when_one_is_killed(start_command, target, expected_exit_code):
    parent = start_command("run", "cartpole", "stop={steps: 100000000}", "--cores", 2, "--out", "out")
    wait_until(lambda: has_started(Path("out")))
    learner_processes = psutil.Process(parent.pid).children()
    assert len(learner_processes) == 2
    (parent if target == "parent" else learner_processes[0]).kill()
    _, stderr = parent.communicate(timeout=30)  # The pipes close only after every learner process has exited.
    assert parent.returncode == expected_exit_code
    assert ("the learner process exited unexpectedly" in stderr) == (target == "learner")
