"""Recovery of a run whose node processes are killed, paused and restarted."""

import shutil
import time
from pathlib import Path

import psutil
import pytest

import squall
from commands import has_started, wait_until
from process_trees import find_child, is_alive
from project_paths import SUPPORT_DIRECTORY
from run_outputs import read_events
from squall.run_directory.jsonl import read_lines

COUNTING_EXPERIMENT = {
    "agents": 3,
    "task": "average",
    "learner": "fake_learners:CountingLearnerSettings",
    "exchange": {"kind": "rounds", "period": "500ms", "jitter": 0, "deadline": "2s"},
    "stop": {"rounds": 6},
}


def launch_counting_run(start_command, *overrides):
    shutil.copy(SUPPORT_DIRECTORY / "fake_learners.py", ".")
    Path("counting.yaml").write_text(str(COUNTING_EXPERIMENT))
    return start_command("run", "counting.yaml", *overrides, "--on=local", "--out=run")


def wait_for_round_start(round_number):
    wait_until(lambda: len(read_lines(Path("run/rounds.jsonl"))) >= round_number - 1)


def read_events_after_start(result):
    return read_events(result.folder)[1:]


def test_server_killed_in_round_3_is_restarted_and_applies_every_round_exactly_once(start_command):
    launcher = launch_counting_run(start_command)
    wait_for_round_start(3)
    find_child(launcher, "squall server").kill()
    assert launcher.wait(60) == 0
    result = squall.Result.open("run")
    assert [(row["round"], row["updates"]) for row in result.rounds()] == [(number, 3) for number in range(1, 7)]
    assert squall.load("run").arrays["values"].tolist() == [[6]] * 3
    assert read_events_after_start(result) == [("server", "lost"), ("server", "back")]
    assert result.summary["agents"]["threads"] == [1] * 3


@pytest.mark.parametrize("method_name", ["kill", pytest.param("terminate", marks=pytest.mark.slow)])
def test_run_finishes_without_a_worker_that_is_killed_in_round_2(start_command, method_name):
    launcher = launch_counting_run(start_command)
    wait_for_round_start(2)
    getattr(find_child(launcher, "--id 1"), method_name)()
    assert launcher.wait(60) == 0
    result = squall.Result.open("run")
    assert (result.rounds()[-1]["missing"], result.summary["lost"]) == ([1], ["agent-1"])
    assert "Nodes still lost at the end: agent-1" in launcher.stdout.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected_events"),
    [
        ("crash: 1", ["back"]),
        ("crash: proxy", ["back"]),
        ("crash: monitor", ["resumed"]),
        ("crash: world", ["back"]),
        ("pause: [1, proxy]", []),
    ],
    ids=["agent-crash", "proxy-crash", "monitor-crash", "world-crash", "pause"],
)
def test_microgrid_converges_after_a_fault_of_any_node_role(fault, expected_events):
    overrides = ["agents=3", "stop={time: 16s}", f"faults=[{{at: 3s, for: 3s, {fault}}}]"]
    result = squall.run("microgrid", on="local", overrides=overrides)
    assert result.summary["gap_closed"] > 0.9
    assert result.summary["lost"] == []
    assert [event for _, event in read_events_after_start(result) if event in ("back", "resumed")] == expected_events


@pytest.mark.slow
def test_nodes_that_finish_while_the_monitor_is_down_wait_for_its_restart():
    result = squall.run("average", on="local", overrides=["agents=3", "faults=[{at: 1s, for: 4s, crash: monitor}]"])
    assert (result.summary["agents"]["rounds"], result.summary["lost"]) == ([200] * 3, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    ["{at: 1s, for: 35s, pause: monitor}", "{at: 0.3s, crash: 1}, {at: 1s, for: 1s, crash: [0, monitor]}"],
    ids=["paused", "restarted"],
)
def test_final_report_reaches_a_monitor_that_was_paused_or_restarted_without_running_peers(faults):
    result = squall.run("average", on="local", overrides=["agents=2", "network={}", f"faults=[{faults}]"])
    assert result.summary["agents"]["rounds"][0] == 200


@pytest.mark.slow
def test_update_longer_than_the_keepalive_timeout_does_not_mark_the_agent_lost():
    overrides = ["learner.first_update_seconds=30", "exchange.deadline=1min", "stop.rounds=2"]
    result = squall.run(COUNTING_EXPERIMENT, on="local", overrides=overrides)
    assert [row["updates"] for row in result.rounds()] == [3, 3]
    assert read_events_after_start(result) == []


@pytest.mark.slow
def test_all_processes_exit_within_30_seconds_if_the_final_server_message_is_dropped():
    started_at, faults = time.monotonic(), "faults=[{at: 2.7s, cut: {from: server}}]"
    result = squall.run(COUNTING_EXPERIMENT, on="local", overrides=["exchange.period=1s", "stop.rounds=3", faults])
    assert result.status == "finished"
    assert result.summary["messages"]["dropped"] > 0
    assert time.monotonic() - started_at < 30


@pytest.mark.slow
def test_paused_process_exits_when_the_launcher_is_killed(start_command):
    launcher = launch_counting_run(start_command, "stop.rounds=1000", "faults=[{at: 0.5s, pause: 1}]")
    wait_until(lambda: has_started(Path("run")) and find_child(launcher, "--id 1").status() == psutil.STATUS_STOPPED)
    children = psutil.Process(launcher.pid).children()
    launcher.kill()
    wait_until(lambda: not any(map(is_alive, children)), timeout_seconds=12)


@pytest.mark.slow
def test_model_of_500_mb_arrives_intact():
    experiment = {"agents": 1, "task": {"kind": "average", "size": 125_000_000}, "exchange": "rounds"}
    result = squall.run(experiment | {"stop": {"rounds": 1}}, on="local")
    model = squall.load(result.folder)
    assert (model.arrays["values"][0] == model.task.vector(0)).all()
    assert result.rounds()[0]["updates"] == 1
    assert result.summary["messages"]["bytes"] > 1e9
