"""The built-in learners with one process or container per node."""

import numpy as np
import pytest

import squall
from doc_runner import write_files
from learner_experiments import (
    ASYMMETRIC_PAYOFFS,
    CUSTOM_ENVIRONMENTS_PAGE,
    MEMORYLESS_REGATTA_RETURN,
    OPTIMAL_TEAM_ACTIONS,
    OVER_THE_AIR_EXCHANGE,
    build_bandit_experiment,
    build_game_experiment,
    build_two_team_experiment,
    compute_random_spread_return,
    predict_team_actions,
)
from simulation import simulate

slow = pytest.mark.slow


@slow
def test_split_model_learns_the_cameras_example():
    overrides = ["agents=2", "speeds=null", "exchange.sources=1", "stop.rounds=300"]
    result = squall.run("cameras", on="local", overrides=overrides)
    assert result.score > 0.8
    assert squall.load(result.folder).predict(np.full((1, 1, 32, 32), 60, np.uint8)).tolist() == ["nothing"]


@slow
def test_regatta_requires_an_observation_history_and_is_learned_in_processes():
    write_files(CUSTOM_ENVIRONMENTS_PAGE)
    assert simulate("regatta.yaml", "task.history=1").summary["score"] < 0.8 * MEMORYLESS_REGATTA_RETURN
    assert squall.run("regatta.yaml", on="local").score > MEMORYLESS_REGATTA_RETURN / 2


@slow
def test_groups_learn_separate_policies_over_an_analog_uplink():
    result = squall.run(build_two_team_experiment(OVER_THE_AIR_EXCHANGE, 6400), on="local")
    assert predict_team_actions(result.folder) == OPTIMAL_TEAM_ACTIONS


@slow
def test_simple_spread_beats_a_random_policy_by_20_percent():
    assert squall.run("simple-spread", on="local").score > 0.8 * compute_random_spread_return(500)


@pytest.mark.parametrize(
    "runtime", [pytest.param("local", marks=slow), pytest.param("docker", marks=[slow, pytest.mark.docker])]
)
def test_game_learners_find_the_equilibrium(runtime, request):
    if runtime == "docker":
        request.getfixturevalue("engine")
    experiment = build_game_experiment([ASYMMETRIC_PAYOFFS, -ASYMMETRIC_PAYOFFS], ["minimax-q", "nash-q"], 20_000)
    arrays = squall.load(squall.run(experiment, on=runtime).folder).arrays
    np.testing.assert_allclose(arrays["policy"], [[3 / 7, 4 / 7], [2 / 7, 5 / 7]])
    np.testing.assert_allclose(arrays["value"], [1 / 7, -1 / 7])


@slow
def test_step_longer_than_the_keepalive_timeouts_is_awaited_in_a_round_and_at_shutdown():
    experiment, overrides = build_bandit_experiment(stall_at=150), ["task.copies=1", "network.loss=10%"]
    result = squall.run(experiment, on="local", overrides=[*overrides, "stop={rounds: 3}"])
    assert [row["updates"] for row in result.rounds()] == [2, 2, 2]
    result = squall.run(experiment, on="local", overrides=[*overrides, "stop={time: 5s}"])
    assert (result.status, result.summary["agents"]["rounds"]) == ("finished", [2, 2])


@pytest.mark.parametrize("runtime", ["sim", "local"])
def test_environment_exception_fails_the_run_with_the_agent_name_and_traceback(runtime):
    with pytest.raises(squall.RunFailed, match=r"(?s)agent-\d: Traceback.*gymnasium_envs.*injected step failure"):
        squall.run(build_bandit_experiment(fail_at=300), on=runtime)
