"""`squall resume` after a process is killed or fills its disk, and while another process holds the run's lock."""

import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import squall
from commands import SQUALL_COMMAND, has_started, run_command, wait_until
from process_trees import kill_process_tree
from run_outputs import load_checkpoint_arrays, read_events
from squall.run_directory.jsonl import read_lines
from squall_core.node.checkpoints import parse_checkpoint

STEPS_PER_TICK = 64
"""In the `microgrid` example."""


def load_first_counter(node):
    """Return the checkpointed tick count of the world, or round count of an agent."""
    return int(load_checkpoint_arrays("run", node)["counts"][0])


def test_corrupt_checkpoint_falls_back_to_the_previous_one_with_a_warning_on_stderr():
    squall.run("microgrid", out="run", overrides=["stop.steps=32000"])
    squall.resume("run", overrides=["stop.steps=64000"])
    previous, latest = sorted(Path("run/checkpoints").glob("world.*"))
    latest.write_bytes(latest.read_bytes()[:-1] + b"?")
    with Path("run/metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('\0\0\n{"format": 1, "wall_sec')
    process = run_command("resume", "run", "stop.steps=70400")
    cause = "the CRC-32 checksum does not match the contents"
    assert f"{latest.name} is corrupt ({cause}). Resuming from {previous.name}." in process.stderr
    result = squall.Result.open("run")
    assert (process.returncode, result.steps) == (0, 70_400)
    assert "is corrupt" in result.report.read_text()
    assert len(list(Path("run/checkpoints").glob("world.*.safetensors"))) == 2


def test_run_in_progress_cannot_be_resumed(start_command, monkeypatch):
    start_command("run", "microgrid", "stop.steps=1e9", "--out=run")
    wait_until(lambda: has_started(Path("run")))
    monkeypatch.setattr("squall.run_directory.writer._LOCK_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(squall.BadInput, match="still in progress"):
        squall.resume("run")


@pytest.mark.parametrize(("kill_count", "local_fraction"), [(2, 0.5), pytest.param(100, 0.25, marks=pytest.mark.slow)])
def test_sigkill_at_random_times_loses_no_checkpointed_progress(start_command, kill_count, local_fraction):
    rng, arguments = np.random.default_rng(0), ["run", "microgrid", "agents=2", "stop.steps=1e9", "--out=run"]
    metrics_prefix, tick_count, round_counts = b"", 0, []
    for kill_index in range(kill_count):
        is_local, event_count = kill_index % round(1 / local_fraction) == 1, len(read_events("run"))
        launcher = start_command(*arguments, f"--on={'local' if is_local else 'sim'}")
        if kill_index % 10 == 9:  # This kill may occur during startup.
            time.sleep(rng.uniform(0, 1.5))
        else:
            wait_until(lambda event_count=event_count: len(read_events("run")) > event_count)
            start_event = read_lines(Path("run/events.jsonl"))[event_count]
            assert start_event["clock_seconds"] >= tick_count / 100 - 0.1
            time.sleep(rng.uniform(0.6 * (kill_index < 2), 1.4))
        assert launcher.poll() is None
        kill_process_tree(launcher)
        assert Path("run/metrics.jsonl").read_bytes().startswith(metrics_prefix)
        metrics_prefix = Path("run/metrics.jsonl").read_bytes().rpartition(b"\n")[0]
        for path in Path("run/checkpoints").glob("*.safetensors"):
            parse_checkpoint(path.read_bytes())
        previous_tick_count, tick_count = tick_count, load_first_counter("world")
        assert tick_count >= previous_tick_count
        round_counts.append(load_first_counter("agent-0"))
        arguments = ["resume", "run"]
    assert round_counts == sorted(round_counts)
    step_budget = STEPS_PER_TICK * (tick_count + 1000)
    result = squall.resume("run", overrides=[f"stop.steps={step_budget}"])
    assert result.steps == step_budget
    assert result.summary["gap_closed"] > 0.9
    assert result.summary["agents"]["rounds"][0] - round_counts[-1] == pytest.approx(1000, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["sim", "local"])
def test_full_file_system_fails_the_run_without_a_traceback_and_leaves_it_resumable(runtime):
    Path("small").mkdir()
    mount_script = 'mount -t tmpfs -o size=600k tmpfs small && "$@"; code=$?; cp -r small/run run; exit $code'
    fill_script = '(sleep 8; head -c 1M /dev/zero >small/filler 2>/dev/null) & "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount_script, "-", "sh", "-c", fill_script, "-"]
    command += [*SQUALL_COMMAND, "run", "microgrid", "agents=2", "stop={time: 1000s}", "task.tick=1ms"]
    command += ["--out=small/run", f"--on={runtime}"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode == 1
    assert "No space left on device" in process.stderr
    assert "Traceback" not in process.stderr
    step_budget = STEPS_PER_TICK * (load_first_counter("world") + 10)
    assert squall.resume("run", overrides=[f"stop={{steps: {step_budget}}}"]).steps == step_budget > 640
