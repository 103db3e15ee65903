"""Convergence of PPO in custom PettingZoo environments, including those of docs/own-environments.md."""

import re
from pathlib import Path

import numpy as np
import pytest
from mpe2 import simple_adversary_v3, simple_spread_v4

import squall
from commands import run_command
from doc_runner import build_script, run_script, write_files
from learner_experiments import (
    CUSTOM_ENVIRONMENTS_PAGE,
    MEMORYLESS_REGATTA_RETURN,
    OPTIMAL_TEAM_ACTIONS,
    OVER_THE_AIR_EXCHANGE,
    build_multi_agent_ppo_experiment,
    build_two_team_experiment,
    predict_team_actions,
    run_without_report,
)
from simulation import simulate


@pytest.mark.parametrize(
    "exchange", ["push-sum", "rounds", "asynchronous", pytest.param(OVER_THE_AIR_EXCHANGE, id="over-the-air")]
)
def test_inactive_agent_learns_its_team_policy_through_parameter_sharing(exchange):
    result = run_without_report(build_two_team_experiment(exchange))
    assert result.summary["groups"] == {"red": [0, 2], "blue": [1, 3]}
    assert predict_team_actions(result.folder) == OPTIMAL_TEAM_ACTIONS
    assert min(result.summary["scores"].values()) > 0.45
    assert result.summary["connected"]
    links = [(link["from"], link["to"]) for link in result.summary["links"]]
    assert all("server" in link or link[0] % 2 == link[1] % 2 for link in links)


def test_inactive_agents_need_an_exchange_and_teams_need_separate_groups():
    output_biases = simulate(build_two_team_experiment("none")).model["policy.2.bias"]
    assert output_biases[:2].any()
    assert not output_biases[2:].any()
    # One shared policy is optimal for only one of the two active agents: the mean return is 1/4 instead of 1/2.
    assert simulate(build_two_team_experiment("rounds"), "task.groups={all: '*'}").summary["score"] < 3 / 8


def test_run_with_groups_recovers_from_a_server_crash_and_resumes():
    faults = [{"at": "0.2s", "for": "50ms", "crash": "server"}]
    initial = run_without_report(build_two_team_experiment("rounds", 500) | {"faults": faults})
    run_directory, initial_round_count = initial.folder, len(initial.rounds())

    resumed = squall.resume(run_directory, overrides=["stop.steps=2000"])

    assert predict_team_actions(run_directory) == OPTIMAL_TEAM_ACTIONS
    assert {row["group"] for row in resumed.rounds()[initial_round_count:]} == {"red", "blue"}
    assert re.search(r"\nred: 0.5 .*\nblue: 0.5 ", str(squall.evaluate(run_directory, episodes=4)))
    with pytest.raises(squall.BadInput, match="agent=None"):
        squall.load(run_directory).predict([0])


def test_ppo_learns_with_action_masks_heterogeneous_spaces_and_early_termination():
    result = run_without_report(build_multi_agent_ppo_experiment("HeterogeneousSpacesEnv", 4000))
    assert result.summary["scores"] == pytest.approx({"masked": 11, "short_lived": 2}, rel=0.05)
    assert "no parameters are shared" in result.summary["notes"][0]
    model = squall.load(result.folder)
    batch = {"observation": np.float32([[0], [3]]), "action_mask": np.int8([[0, 1, 1, 1], [1, 1, 1, 0]])}
    assert list(model.predict(batch, agent=0)) == [3, 2]
    assert list(model.predict(batch, agent=0, allowed=[[1, 0, 0, 0]] * 2)) == [0, 0]
    assert list(model.predict(np.zeros((2, 2, 3)), agent=1)) == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["push-sum", "rounds", "asynchronous", "{kind: rounds, air: {}}"])
def test_regatta_is_learned_with_every_exchange(exchange):
    write_files(CUSTOM_ENVIRONMENTS_PAGE)
    assert simulate("regatta.yaml", f"exchange={exchange}").summary["score"] > MEMORYLESS_REGATTA_RETURN / 2


def compute_mean_returns(env, model, trained_prefix, episode_count=200):
    """Step `env` directly, and return the mean return by agent name.

    Agents whose names start with `trained_prefix` follow `model`. The others act randomly, as all do if it is None.
    """
    mean_returns = dict.fromkeys(env.possible_agents, 0.0)
    for episode in range(episode_count):
        observations, _ = env.reset(seed=episode)
        for index, name in enumerate(env.agents):
            env.action_space(name).seed(10 * episode + index)
        while env.agents:
            actions = {
                name: model.predict(observations[name][None], agent=index)[0]
                if trained_prefix and name.startswith(trained_prefix)
                else env.action_space(name).sample()
                for index, name in enumerate(env.agents)
            }
            observations, rewards, *_ = env.step(actions)
            for name in mean_returns:
                mean_returns[name] += rewards[name] / episode_count
    return mean_returns


@pytest.mark.slow
def test_continuous_simple_spread_beats_a_random_policy_by_20_percent():
    model = squall.load(squall.run("continuous-spread").folder)
    env = simple_spread_v4.parallel_env(continuous_actions=True)
    trained_return, random_return = (
        np.mean(list(compute_mean_returns(env, model, prefix).values())) for prefix in ("agent", None)
    )
    print(trained_return, random_return)
    assert trained_return > 0.8 * random_return


@pytest.mark.slow
def test_documented_examples_run_and_converge():
    stdout = run_script(build_script(CUSTOM_ENVIRONMENTS_PAGE))
    assert squall.Result.open("runs/regatta").score > MEMORYLESS_REGATTA_RETURN / 2
    assert squall.Result.open("runs/more").score > MEMORYLESS_REGATTA_RETURN / 2
    assert float(re.search(r"\[\[(.*)\]\] Linear", stdout)[1]) == pytest.approx(0.5, abs=0.15)

    (notebook_run_directory,) = Path("runs").glob("experiment-*")
    process = run_command("eval", notebook_run_directory)
    assert process.returncode == 2
    assert "It was defined in another process" in process.stderr

    model, env = squall.load("runs/teams"), simple_adversary_v3.parallel_env()
    random_returns, team_returns, adversary_returns = (
        compute_mean_returns(env, model, prefix) for prefix in (None, "agent", "adversary")
    )
    print(random_returns, team_returns, adversary_returns)
    assert team_returns["agent_0"] > random_returns["agent_0"] + 8
    assert adversary_returns["adversary_0"] > random_returns["adversary_0"] + 8
