"""The state that `squall.resume` restores from the checkpoints of a simulated run."""

import errno
import os
from pathlib import Path

import pytest

import squall
from run_outputs import load_checkpoint_arrays
from squall.planning.loader import load_plan
from squall.runner import RunOptions, execute_plan


def run_without_report(example, *overrides):
    """Run `example` in the directory `run`, and return the result."""
    result = execute_plan(load_plan(example, overrides), "sim", Path("run"), RunOptions(report=False))
    assert result.status == "finished"
    return result


def test_finished_run_continues_only_with_a_larger_budget():
    initial = run_without_report("microgrid", "stop.steps=96000")
    initial_metrics = Path("run/metrics.jsonl").read_bytes()
    assert squall.resume("run").summary == initial.summary
    extended = squall.resume("run", overrides=["stop.steps=128000"])
    rows = extended.metrics()
    assert Path("run/metrics.jsonl").read_bytes().startswith(initial_metrics)
    assert (extended.steps, extended.summary["clock_seconds"]) == (128_000, pytest.approx(20, abs=0.1))
    assert min(row["score"] for row in rows[len(initial_metrics.splitlines()) :]) > initial.score - 0.01
    assert [row["steps"] for row in rows] == sorted(row["steps"] for row in rows)
    with pytest.raises(squall.BadInput, match="only `stop` can be overridden"):
        squall.resume("run", overrides=["network.loss=5%"])


def test_resume_restores_optimizer_state_normalizers_and_score():
    initial = run_without_report("cartpole", "stop={steps: 50000}")
    initial_adam_steps = load_checkpoint_arrays("run", "agent-1")["learner.adam.steps"]
    initial_row_count = len(initial.metrics())
    extended = squall.resume("run", overrides=["stop.steps=62000"])
    adam_steps = load_checkpoint_arrays("run", "agent-1")["learner.adam.steps"]
    round_count = int(extended.summary["server"]["rounds"])
    assert min(row["score"] for row in extended.metrics()[initial_row_count:]) >= initial.score > 100
    assert adam_steps > initial_adam_steps > adam_steps / 2
    assert load_checkpoint_arrays("run", "server")["shared"][-11] == pytest.approx(extended.steps / 4, rel=0.01)
    assert [row["round"] for row in extended.rounds()] == list(range(1, round_count + 1))


def test_resume_restores_the_score_of_a_shared_environment():
    initial = run_without_report("simple-spread", "task.copies=4", "stop={steps: 200}")
    assert squall.resume("run", overrides=["stop.steps=220"]).score == initial.score < 0


def test_enospc_fails_the_run_with_a_resume_hint_and_keeps_the_last_checkpoint(monkeypatch):
    run_without_report("microgrid", "stop.steps=6400")

    def raise_enospc(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        Path("run/experiment.yaml").write_text(Path("run/experiment.yaml").read_text().replace("6400", "12800"))
        Path("run/summary.json").unlink()
        patch.setattr(os, "fsync", raise_enospc)
        with pytest.raises(squall.RunFailed, match=r"^run/checkpoints/.*No space left on device.*squall resume`\.$"):
            squall.resume("run")
    assert load_checkpoint_arrays("run", "world")["counts"][0] == 100
    assert not list(Path("run").rglob("*.partial"))
    assert squall.resume("run").steps == 12_800
