"""With a frozen actor, every agent's critic converges to the exact TD fixed point under network faults."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import reference_mdps
from simulation import simulate

STRAGGLER_OVERRIDE = "speeds=[1,1,1,0.0625]"
NETWORK_CONDITIONS = {
    "paper": ["network.delay=0ms..20ms"],
    "loss": ["network.loss=30%"],
    "straggler": [STRAGGLER_OVERRIDE],
    "all": ["network.delay=0ms..20ms", "network.loss=30%", STRAGGLER_OVERRIDE],
}
PUBLISHED_FORM_OVERRIDES = ["learner.form=printed", "exchange.form=printed", "learner.critic_learning_rate=3"]


def train_critics(*overrides, seed=0, feature_scale=1.0):
    """Train the critics of 4 agents on a random MDP, under the uniform policy.

    The result has every agent's relative `critic_errors`, the relative `gain_error` of the agents' mean estimate of the
    average reward, and the final `policy`.
    """
    rng = np.random.default_rng(seed)
    transitions, rewards = reference_mdps.build_dense_mdp(rng, 6, (2, 2, 2, 2))
    features = rng.random((6, 2, 2, 2, 2, 5))
    # Every agent's reward weights the features differently, so no agent can learn the team's critic from local data.
    rewards += np.einsum("...k,nk->n...", features, rng.normal(1, 2, (4, 5)))
    features *= feature_scale
    task = reference_mdps.save_mdp(Path("table.npz"), transitions, rewards, features=features)
    experiment = {"seed": seed, "task": task, "learner": {"actor_learning_rate": 0}, "stop": {"steps": 400_000}}
    run = simulate(experiment, *overrides)

    fixed_point = reference_mdps.solve_critic_fixed_point(transitions, rewards, features) * feature_scale
    gain = reference_mdps.evaluate_policy(transitions, rewards, reference_mdps.build_uniform_policy(transitions))[0]
    with np.errstate(all="ignore"):  # A diverged critic overflows.
        distances = np.linalg.norm(run.model["critic"] * feature_scale - fixed_point, axis=1)
        critic_errors = distances / np.linalg.norm(fixed_point)
    gain_error = abs(np.mean(run.summary["agents"]["mean_reward"]) / gain - 1)
    return SimpleNamespace(critic_errors=critic_errors, gain_error=gain_error, policy=run.model["policy"])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.parametrize("condition", NETWORK_CONDITIONS)
def test_every_critic_is_within_5_percent_of_the_fixed_point(condition, seed):
    result = train_critics(*NETWORK_CONDITIONS[condition], seed=seed)
    print(f"critic {result.critic_errors.max():.2%}, gain {result.gain_error:.2%}")
    assert result.critic_errors.max() < 0.05
    assert result.gain_error < 0.01
    assert (result.policy == 0.5).all()


def test_convergence_is_invariant_to_feature_scale():
    result = train_critics(*NETWORK_CONDITIONS["all"], feature_scale=np.array([1e-4, 1, 1e3, 1, 50]))
    assert result.critic_errors.max() < 0.05


def test_critics_miss_the_fixed_point_without_an_exchange():
    assert train_critics("exchange.kind=none").critic_errors.min() > 0.2


def test_published_form_converges_on_the_network_of_the_paper():
    assert train_critics(*PUBLISHED_FORM_OVERRIDES, *NETWORK_CONDITIONS["paper"]).critic_errors.max() < 0.05


@pytest.mark.parametrize("condition", ["loss", "straggler"])
def test_published_form_diverges_under_loss_or_with_a_straggler(condition):
    max_error = train_critics(*PUBLISHED_FORM_OVERRIDES, *NETWORK_CONDITIONS[condition]).critic_errors.max()
    print(f"critic {max_error:.3g}")
    assert not max_error < 0.2  # The error can be NaN.
