"""Convergence of the linear networked actor-critic, against exact solutions."""

from pathlib import Path

import numpy as np
import pytest

import reference_mdps
from simulation import simulate

slow = pytest.mark.slow


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=slow) for seed in (0, 2, 3, 4))])
def test_microgrid_closes_95_percent_of_the_optimality_gap(seed):
    summary = simulate("microgrid", f"seed={seed}").summary
    assert summary["gap_closed"] >= 0.95
    assert summary["messages"]["dropped"] > 0.02 * summary["messages"]["sent"]


def test_microgrid_ends_below_the_uniform_policy_without_an_exchange():
    assert simulate("microgrid", "exchange.kind=none").summary["gap_closed"] < 0


def test_microgrid_does_not_improve_at_100_percent_loss():
    assert simulate("microgrid", "network.loss=100%", "stop.steps=64000").summary["gap_closed"] < 0.05


@pytest.mark.parametrize(
    "overrides",
    [
        ["task.acting=own-events", "speeds=[1,1,1,1,0.5,0.25]"],
        pytest.param(["learner.features=joint", "stop.steps=600000"], marks=slow),
        pytest.param(["exchange.form=synchronous"], marks=slow),
        pytest.param(["agents=10", "network.loss=30%"], marks=slow),
        pytest.param(["task.copies=4"], marks=slow),
    ],
)
def test_microgrid_closes_85_percent_of_the_optimality_gap_with_other_settings(overrides):
    assert simulate("microgrid", *overrides).summary["gap_closed"] >= 0.85


@pytest.mark.parametrize(
    ("build_mdp", "state_count", "action_counts", "reward_scale", "steps"),
    [
        (reference_mdps.build_commons_mdp, 4, (3, 2, 4), 1e3, 300_000),
        (reference_mdps.build_ladder_mdp, 5, (3, 2), 1e-3, 300_000),
        *(
            pytest.param(*case, 2_000_000, marks=slow)
            for case in [
                (reference_mdps.build_dense_mdp, 30, (3, 3), 1),
                (reference_mdps.build_dense_mdp, 7, (4, 2, 3), 1e-3),
                (reference_mdps.build_sparse_mdp, 50, (2, 2, 2), 1e3),
                (reference_mdps.build_commons_mdp, 6, (3,) * 5, 1),
                (reference_mdps.build_ladder_mdp, 12, (2, 2, 2), 1),
                (reference_mdps.build_lock_mdp, 4, (2, 2), 1e3),
            ]
        ),
    ],
)
def test_defaults_reach_90_percent_of_exact_gradient_ascent(build_mdp, state_count, action_counts, reward_scale, steps):
    transitions, rewards = build_mdp(np.random.default_rng(state_count), state_count, action_counts)
    rewards = reward_scale * rewards
    task = reference_mdps.save_mdp(Path("mdp.npz"), transitions, rewards)
    run = simulate({"task": task, "network": {"delay": "0ms..20ms", "loss": "10%"}, "stop": {"steps": steps}})

    # The saved policies are padded to the largest action count.
    learned_policy = [table[:, :count] for table, count in zip(run.model["policy"], action_counts, strict=True)]
    learned_gain, uniform_gain = (
        reference_mdps.evaluate_policy(transitions, rewards, policy)[0]
        for policy in (learned_policy, reference_mdps.build_uniform_policy(transitions))
    )
    reference_gain = reference_mdps.compute_gradient_ascent_gain(transitions, rewards)
    improvement_fraction = (learned_gain - uniform_gain) / (reference_gain - uniform_gain)
    print(f"{improvement_fraction:.1%} of exact gradient ascent")
    assert improvement_fraction >= 0.9


@slow
@pytest.mark.parametrize("example", ["paper", "synchronous"])
def test_twenty_critics_reach_consensus_in_the_experiment_of_the_paper(example):
    run = simulate(example)
    q_ranges = [np.ptp(row["agents"]["q"]) for row in run.rows if "q" in row["agents"]]
    assert len(run.summary["agents"]["q"]) == 20
    assert q_ranges[-1] < 0.1 * max(q_ranges)
    assert run.summary["score"] == pytest.approx(2, abs=0.05)
