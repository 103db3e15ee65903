"""`squall.evaluate` and `squall.load` on the policies of short runs."""

import numpy as np
import pytest
from scipy import stats

import squall
from learner_experiments import build_bandit_experiment, limit_torch_threads, run_without_report
from squall.planning.loader import load_plan


@limit_torch_threads()
def test_confidence_interval_matches_student_t():
    evaluation = squall.evaluate(run_without_report("cartpole", "stop={rounds: 2}").folder, episodes=60)
    scores = evaluation.scores["CartPole-v1"]
    assert len(scores) == 60
    assert evaluation.interval == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())


@limit_torch_threads()
def test_evaluation_supports_finite_mdps_and_pettingzoo_environments():
    microgrid_directory = run_without_report("microgrid", "stop.steps=60000").folder
    greedy_policy = np.eye(2)[squall.load(microgrid_directory).arrays["policy"].argmax(-1)]
    expected_gain = load_plan("microgrid").task.mdp.compute_gain(greedy_policy)
    assert squall.evaluate(microgrid_directory).score == pytest.approx(expected_gain, abs=0.005)

    evaluation = squall.evaluate(run_without_report("simple-spread", "stop.steps=640").folder, episodes=4, gif=True)
    assert -100 < evaluation.score < -5
    assert evaluation.gif.exists()


def test_failed_run_keeps_the_models_of_the_other_agents():
    overrides = ["exchange=push-sum", "speeds=[1,0.3]", "stop={steps: 1e6}"]
    with pytest.raises(squall.RunFailed) as error_info:
        squall.run(build_bandit_experiment(fail_at=300), overrides=overrides)
    model = squall.load(error_info.value.result.folder)
    assert len(model.predict([0], agent=1)) == 1
    with pytest.raises(squall.BadInput, match="failed before it saved a model"):
        model.predict([0], agent=0)
