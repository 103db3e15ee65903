"""Learned job forwarding in the `clusters` task, against fixed routing rules."""

import pytest

import squall
from simulation import simulate


@pytest.mark.parametrize(
    "overrides",
    [
        ["stop.steps=150000"],
        *(pytest.param([f"seed={seed}"], marks=pytest.mark.slow) for seed in range(1, 4)),
        pytest.param(["learner=independent-q"], marks=pytest.mark.slow),
        pytest.param(["task.graph=random", "task.job_size=8", "task.hops=1"], marks=pytest.mark.slow),
    ],
    ids=",".join,
)
def test_learned_forwarding_halves_the_wait_and_outperforms_random_forwarding(overrides):
    summary = simulate("clusters", *overrides).summary
    no_forwarding_wait, random_wait, dispatcher_wait = summary["clusters"]["baselines"].values()
    assert dispatcher_wait < summary["score"] < min(no_forwarding_wait / 2, 0.7 * random_wait)


def test_learned_forwarding_is_evaluated_on_new_jobs_and_reported():
    result = squall.run({"task": {"kind": "clusters", "loads": [1.2, 0.1]}, "stop": {"steps": 100_000}})
    assert squall.evaluate(result.folder).score == pytest.approx(result.score, rel=0.25)
    assert squall.load(result.folder).predict([0, 8], agent=0).tolist() == [0, 1]
    assert "keeping every job unbounded" in str(result)
    assert "Waiting times" in result.report.read_text()
