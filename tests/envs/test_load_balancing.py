"""The queues of the `clusters` task, against queueing theory."""

import numpy as np
import pytest

import squall
from squall.planning.loader import load_plan


def load_task(**settings):
    return load_plan({"task": {"kind": "clusters", **settings}}).task


def build_constant_policies(task, actions):
    """Return a policy [S, A] per cluster that selects its entry of `actions` in every state."""
    return [
        np.eye(count)[[action] * task.state_count] for count, action in zip(task.action_counts, actions, strict=True)
    ]


def measure_mean_wait(task, policies):
    return task.evaluate_policies(policies, 500, np.random.default_rng(0))[task.score_name].mean()


def test_wait_without_forwarding_matches_queueing_theory():
    task = load_task(loads=[0.7, 0.3, 0])
    mean_wait = measure_mean_wait(task, build_constant_policies(task, [0, 0, 0]))
    assert mean_wait == pytest.approx(task.compute_wait_without_forwarding(), rel=0.05)
    assert load_task(loads=[1.2, 0.1]).compute_wait_without_forwarding() is None


def test_wait_of_long_jobs_approaches_that_of_an_m_m_1_queue():
    assert load_task(loads=[0.5, 0.5], job_size=20).compute_wait_without_forwarding() == pytest.approx(20, rel=0.03)


def test_every_cluster_on_the_route_of_a_job_is_charged_its_remaining_wait():
    path_graph = {"edges": [[0, 1], [1, 2], [2, 3]], "loads": [1, 0, 0, 0], "job_size": 1, "transfer": 0.25}
    for max_hops, expected_rewards in ((3, [-0.5, -0.25, 0, 0]), (1, [-0.25, 0, 0, 0])):
        env = load_task(**path_graph, hops=max_hops).environment(1, np.random.default_rng(0))
        outcome = env.step(np.array([[1, 2, 0, 0]]))
        np.testing.assert_allclose(outcome.rewards[:, 0], expected_rewards)
        assert env.metrics()["score"] == -expected_rewards[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loads": [3, 0]}, r"task\.loads: the largest load is 3"),
        ({"loads": [0, 0]}, r"task\.loads: the largest load is 0; expected a value from 1e-6"),
        ({"edges": [[0, 9]]}, r"task\.edges: \[0, 9\] is out of range"),
    ],
    ids=["excessive-load", "zero-load", "edge-out-of-range"],
)
def test_invalid_cluster_settings_are_rejected(settings, message):
    with pytest.raises(squall.BadInput, match=message):
        load_task(**settings)
