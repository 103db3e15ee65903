"""The `pettingzoo` task: environment references, cleanup and exceptions."""

import pytest

import squall
from learner_experiments import build_networked_experiment
from pettingzoo_envs import SocialDilemmaEnv
from simulation import simulate
from squall.planning.loader import load_plan


def test_every_stepped_environment_copy_is_closed(monkeypatch):
    stepped_envs, closed_envs, step_env = set(), set(), SocialDilemmaEnv.step

    def record_step(env, actions):
        stepped_envs.add(env)
        return step_env(env, actions)

    monkeypatch.setattr(SocialDilemmaEnv, "step", record_step)
    monkeypatch.setattr(SocialDilemmaEnv, "close", lambda env: closed_envs.add(env))
    simulate(build_networked_experiment("SocialDilemmaEnv", 12), "task.copies=3")
    assert len(stepped_envs & closed_envs) == 3


def test_environment_exception_fails_the_run_with_its_traceback():
    message = r"(?s)world: Traceback.*pettingzoo_envs.*injected step failure"
    with pytest.raises(squall.RunFailed, match=message) as error_info:
        squall.run(build_networked_experiment("SocialDilemmaEnv", 10**9, fail_at=7))
    assert "injected step failure" in error_info.value.result.report.read_text()


@pytest.mark.parametrize(
    "reference", ["mpe2.simple_spread_v4", "mpe/simple_spread_v4", "mpe2.simple_spread_v4:parallel_env"]
)
def test_every_form_of_environment_reference_resolves(reference):
    task = load_plan({"task": {"kind": "pettingzoo", "env": reference, "kwargs": {"N": 4}}}).task
    assert (task.agents, task.action_counts) == (4, (5,) * 4)
