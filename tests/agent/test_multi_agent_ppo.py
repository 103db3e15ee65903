"""PPO on PettingZoo environments: the steps that agents receive, their returns, and validation of groups."""

from pathlib import Path

import numpy as np
import pytest

import squall
from learner_experiments import build_multi_agent_ppo_experiment, build_two_team_experiment
from pettingzoo_envs import TwoTeamEnv
from simulation import simulate
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_agent.rl.advantages import compute_gae
from squall_core.node.base import Message, RunJob, SetTimer
from squall_protos.wire_pb2 import Step


def collect_steps(plan, tick_count):
    """Advance the world node of `plan` while no agent replies, and return its Step messages by agent index."""
    world, steps_by_agent = build_node(plan, "world"), {name: [] for name in plan.topology.agents}
    effects = world.on_start(0)
    for _ in range(tick_count + 1):
        for effect in effects:
            if type(effect) is Message and type(effect.body) is Step:
                steps_by_agent[effect.receiver].append(effect.body)
        token = next(effect.token for effect in effects if type(effect) is SetTimer)
        # Without replies, the world may need a second timer event before it steps the environment.
        run_job = next(effect for _ in range(2) for effect in world.on_timer(0, token) if type(effect) is RunJob)
        effects = world.on_job_done(0, run_job.job())
    return list(steps_by_agent.values())


@pytest.mark.parametrize(
    ("agent", "timesteps", "expected_returns"),
    [(0, [0, 1], [1 + 0.5, 1]), (1, [0, 1, 2], [1.75 + 30 / 8, 1.5 + 30 / 4, 1 + 30 / 2])],
    ids=["terminated", "truncated"],
)
def test_return_bootstraps_on_truncation_but_not_on_termination(agent, timesteps, expected_returns):
    """The discount is 1/2, and the value of an observation is 10 times its timestep."""
    plan = load_plan(build_multi_agent_ppo_experiment("VariableLifetimeEnv", 100, copies=2))
    collector = plan.experiment.learner.build(plan.task, agent, 0)._step_collector
    steps = collect_steps(plan, 8)[agent]
    collector.add(steps)
    assert not any(step.state or step.rewards for step in steps)

    rollout = collector.pop_rollout(0)
    values = 10 * rollout.observations[..., 0]
    returns = compute_gae(rollout.rewards, values, rollout.terminated, rollout.done, 0.5, 1) + values[:-1]
    assert rollout.observations[:-1][rollout.valid].ravel().tolist() == timesteps * 4
    assert returns[rollout.valid].tolist() == expected_returns * 4
    assert [episode_return for _, episode_return in collector.episodes] == [len(timesteps)] * 4


def test_continuous_masked_and_late_joining_agents_train_in_one_environment():
    summary = simulate(build_multi_agent_ppo_experiment("VariableLifetimeEnv", 640)).summary
    assert summary["scores"] == {"dies": 2, "times_out": 3, "joins": 3}, summary["reason"]
    assert summary["agents"]["return"] == [2, 3, 3]


def test_history_stacks_the_latest_observations_of_the_current_episode():
    plan = load_plan(build_multi_agent_ppo_experiment("VariableLifetimeEnv", 100, copies=1, history=3))
    steps = collect_steps(plan, 5)[2]
    histories = [np.frombuffer(step.observation, np.float32).tolist() for step in steps]
    assert histories == [[0, 0, 0], [1, 1, 1], [1, 1, 2], [1, 2, 3], [0, 0, 0], [1, 1, 1]]
    assert np.frombuffer(steps[4].final_observation, np.float32).tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.groups={red: red_*}", "task.groups: blue_0 is in no group"),
        ("task.groups={a: '*', b: 1}", "task.groups.b: blue_0 is already in the group 'a'"),
        ("task.groups={a: rde_0}", "'rde_0' matches no agent. Did you mean 'red_0'"),
        ("exchange.edges=[[0, 2], [2, 0], [0, 1]]", r"exchange.edges: edge \[0, 1\] joins two groups"),
        ("exchange.edges=[[0, 2], [2, 0], [1, 3]]", "agent 3 cannot reach agent 1"),
        (
            "task={kind: pettingzoo, env: 'pettingzoo_envs:HeterogeneousSpacesEnv', groups: {a: '*'}}",
            "differ in their spaces",
        ),
        ("task.acting=own-events", "Remove `task.acting`"),
        ("learner=a3c", "use 'ppo'"),
    ],
)
def test_invalid_multi_agent_settings_are_rejected(override, message):
    with pytest.raises(squall.BadInput, match=message):
        load_plan(build_two_team_experiment({"kind": "push-sum"}), [override])


def test_networked_actor_critic_rejects_continuous_actions_and_suggests_ppo():
    with pytest.raises(squall.BadInput, match=r"needs Discrete actions.*`learner: ppo`"):
        load_plan("continuous-spread", ["learner=networked-actor-critic"])


def test_environment_instance_is_copied_in_the_simulator_and_rejected_by_other_runtimes():
    env = TwoTeamEnv()
    initial_attributes = set(vars(env))
    experiment = build_two_team_experiment("rounds", 64) | {"task": {"kind": "pettingzoo", "env": env}}
    assert simulate(experiment).summary["status"] == "finished"
    assert set(vars(env)) == initial_attributes  # `reset` would add attributes.
    with pytest.raises(squall.BadInput, match=r"task: contains an object defined in this script.*Move it to a module"):
        squall.run(experiment, on="local")
    assert not Path("runs").exists()
