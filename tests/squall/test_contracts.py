"""Learners depend on protocols, load their predictors, and leave the plan unchanged."""

import dataclasses
import json

import gymnasium
import numpy as np
import pytest
import safetensors
from gymnasium.spaces import Box, Discrete

import squall
from simulation import simulate
from squall.config.registry import LEARNERS
from squall.planning.loader import load_plan
from squall.planning.schema_negotiation import negotiate_locally


class SignEnv(gymnasium.Env):
    """A contextual bandit that rewards action 1 for a positive observation, and action 0 for a negative one."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.choice(np.float32([-1, 1]), 1)
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == (self.observation[0] > 0)), True, False, {}


class SignTask(squall.Task):
    """An EnvTask that derives from no built-in task."""

    agents, copies, env_names = 2, 4, ("sign",)
    observation_space, action_space = SignEnv.observation_space, SignEnv.action_space

    def name_for(self, agent):
        return "sign"

    def single(self, name, **kwargs):
        return SignEnv()

    def vector(self, name, env_count):
        return gymnasium.vector.SyncVectorEnv([SignEnv] * env_count)

    def score(self, world_metrics, agent_arrays):
        return None


class SignSettings(squall.TaskSettings):
    def open(self, agent_count, seed, base_directory):
        return SignTask()


class SharedSignEnvironment(squall.Environment):
    def __init__(self, env_count, generator):
        self.env_count, self.generator = env_count, generator

    def reset(self):
        self.observations = self.generator.choice(np.float32([-1, 1]), (2, self.env_count, 1))
        all_true = np.ones((2, self.env_count, 2), bool)
        return squall.View(list(self.observations), list(all_true), list(all_true[..., 0]))

    def step(self, actions):
        observations, done = self.observations, np.ones(self.env_count, bool)
        state, rewards = observations[..., 0].T.copy(), ((observations[..., 0] > 0) == actions.T).astype(float)
        episodes = {"terminated": done, "ended": done, "final_state": state}
        per_agent = {"retired": [done, done], "final_observation": observations}
        return squall.Outcome(state, rewards, self.reset(), episodes, per_agent)

    def metrics(self):
        return {}


class SharedSignTask(squall.SharedTask):
    """A MultiAgentTask that derives from no built-in task."""

    agents, agent_names, action_counts, state_size, holds_actions = 2, ("left", "right"), (2, 2), 2, False
    observation_spaces, action_spaces = [SignEnv.observation_space] * 2, [SignEnv.action_space] * 2

    def __init__(self, env_count):
        self.copies = env_count

    def environment(self, env_count, generator):
        return SharedSignEnvironment(env_count, generator)


class SharedSignSettings(squall.SharedTaskSettings):
    def open(self, agent_count, seed, base_directory):
        return SharedSignTask(self.copies)


@pytest.mark.parametrize(
    ("task", "learner", "step_count"),
    [
        (SignSettings, "ppo", 2000),
        (SharedSignSettings, "ppo", 8000),
        (SharedSignSettings, "networked-actor-critic", 12_000),
    ],
)
def test_built_in_learner_solves_a_task_that_only_implements_its_protocol(task, learner, step_count):
    learner_section = {"kind": learner, "hidden": [16]}
    result = squall.run({"task": task, "learner": learner_section, "stop": {"steps": step_count}})
    assert squall.load(result.folder).predict(np.float32([[-1], [1]]), agent=1).tolist() == [0, 1]
    assert squall.evaluate(result.folder, episodes=20).score == 1


class DoublingLearner(squall.Learner):
    layout = squall.Layout({"factor": squall.Segment((1,))})

    def initial(self):
        return np.zeros(1)

    def improve(self, shared, steps):
        return squall.Update(2 - shared.values)


class DoublingSettings(squall.LearnerSettings):
    def build(self, task, agent, seed):
        return DoublingLearner()

    def predict(self, arrays, batch):
        return arrays["factor"] * np.asarray(batch)


def test_one_registry_entry_makes_a_learner_train_and_load(monkeypatch):
    monkeypatch.setitem(LEARNERS, "doubling", f"{__name__}:DoublingSettings")
    result = squall.run({"task": "average", "learner": "doubling", "exchange": "rounds", "stop": {"rounds": 2}})
    assert squall.load(result.folder).predict([1.0, 4.0]).tolist() == [2, 8]

    with safetensors.safe_open(result.folder / "model.safetensors", "numpy") as model_file:
        assert json.loads(model_file.metadata()["squall"])["learner"] == "doubling"
    (result.folder / "experiment.yaml").unlink()
    assert squall.load(result.folder).predict([3.0]).tolist() == [6]


def test_negotiation_returns_a_new_plan():
    plan = load_plan("sites", check_data=False)
    attributes = dict(vars(plan.task))
    negotiated = negotiate_locally(plan)
    assert (plan.shared_metadata, vars(plan.task)) == (b"", attributes)
    assert negotiated.task.score_name == "R squared" != plan.task.score_name
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.shared_metadata = negotiated.shared_metadata


@pytest.mark.parametrize(
    ("example", "overrides"), [("sites", []), ("cameras", ["exchange.mode=score"]), ("continuous-spread", [])]
)
def test_planning_does_not_modify_the_opened_task(example, overrides, monkeypatch):
    settings_class, opened_tasks = type(load_plan(example, check_data=False).experiment.task), []
    open_task = settings_class.open

    def open_and_record(self, *arguments):
        task = open_task(self, *arguments)
        opened_tasks.append((task, dict(vars(task))))
        return task

    monkeypatch.setattr(settings_class, "open", open_and_record)
    plan = load_plan(example, overrides)
    ((task, attributes),) = opened_tasks
    assert plan.task is not task
    assert vars(task) == attributes


@pytest.mark.parametrize(("step_duration", "expected_seconds"), [("instant", 1.0), ("period", 2.0)])
def test_step_duration_sets_when_a_local_update_ends(step_duration, expected_seconds):
    exchange = {"kind": "none", "period": "1s", "jitter": "0%"}
    run = simulate({"task": "average", "exchange": exchange, "step_duration": step_duration, "stop": {"rounds": 1}})
    assert run.summary["clock_seconds"] == expected_seconds


def test_multi_agent_environment_without_episode_fields_is_rejected_before_the_run(monkeypatch):
    step = SharedSignEnvironment.step
    monkeypatch.setattr(SharedSignEnvironment, "step", lambda *arguments: dataclasses.replace(step(*arguments), own={}))
    with pytest.raises(squall.BadInput, match=r"task\.kind: .*'final_observation', 'retired'"):
        load_plan({"task": SharedSignSettings, "learner": "ppo"})
