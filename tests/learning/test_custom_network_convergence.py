"""Convergence of the neural learners with a custom `learner.model`."""

import pytest

import squall
from learner_experiments import SOCIAL_DILEMMA_TASK, build_neural_experiment, run_without_report
from simulation import simulate

SMALL_POLICY = "policy_networks:SmallPolicy"


@pytest.mark.slow
@pytest.mark.parametrize("network_keys", [{"hidden": [32]}, {"model": SMALL_POLICY, "actor_learning_rate": 5}])
def test_networked_actor_critic_converges_and_its_run_initializes_another(network_keys):
    def build_experiment(steps, **learner_keys):
        kind = "networked-actor-critic"
        return build_neural_experiment(kind, steps, SOCIAL_DILEMMA_TASK, **network_keys, **learner_keys)

    run_directory = run_without_report(build_experiment(25_000)).folder
    assert squall.load(run_directory).predict([0, 1, 2], agent=1).tolist() == [1, 2, 3]
    assert squall.evaluate(run_directory, episodes=5).score == 25
    warm_started_run = simulate(build_experiment(6000, init=str(run_directory)))
    assert min(row["score"] for row in warm_started_run.rows if row["score"] is not None) > 20


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "exchange"), [("ppo", "push-sum"), ("a3c", "asynchronous")])
def test_custom_network_learns_cartpole(kind, exchange):
    experiment = build_neural_experiment(kind, 300_000, model=SMALL_POLICY, scale_observations=True)
    assert simulate(experiment, f"exchange={exchange}", "stop.score=200").summary["score"] >= 200
