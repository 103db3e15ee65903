"""The experiment keys of 0.1.0 are read under their current names."""

from pathlib import Path

import pytest

import squall
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings
from squall.sweeps.runner import run_sweep

MICROGRID = {"agents": 2, "task": "microgrid", "stop": {"steps": 640}}
PONG = {"task": "pong", "learner": {"practice": "global"}}
PLUGIN_SOURCE = """
import squall
from squall_agent.learners.constant import ConstantLearnerSettings


class WithStep(ConstantLearnerSettings):
    step: float = 0.1
    learning_rate: float = 0.2


class WithLearningRate(ConstantLearnerSettings):
    learning_rate: float = 0.2


class PlainRounds(squall.Rounds):
    pass


class RedefiningRounds(squall.Rounds):
    server_step: float = 0.5
"""


def read_setting(experiment, overrides, dotted_key):
    value = dump_settings(load_plan(experiment, overrides, check_data=False))
    for name in dotted_key.split("."):
        value = value[name]
    return value


@pytest.mark.parametrize(
    ("experiment", "old_key", "new_key", "value"),
    [
        (PONG, "learner.step", "learner.learning_rate", 0.25),
        (PONG, "learner.practice.step", "learner.practice.learning_rate", 0.25),
        (PONG, "learner.trace_decay", "learner.gae_lambda", 0.25),
        (PONG, "learner.standardise", "learner.standardize", False),
        (PONG, "exchange.server_step", "exchange.server_learning_rate", 0.25),
        (PONG, "exchange.server_optimiser", "exchange.server_optimizer", "momentum"),
        (PONG, "exchange.decay", "exchange.learning_rate_decay_updates", 7),
        (PONG, "exchange.analyse_every", "exchange.analyze_every", 7),
        (MICROGRID, "learner.critic_step", "learner.critic_learning_rate", 0.25),
        (MICROGRID, "learner.Actor-Step", "learner.actor_learning_rate", 0.25),
    ],
)
def test_old_key_sets_the_new_key(experiment, old_key, new_key, value):
    assert read_setting(experiment, [], new_key) != value
    assert read_setting(experiment, [f"{old_key}={value}"], new_key) == value


@pytest.mark.parametrize("file_key", ["critic_step", "critic_learning_rate"])
@pytest.mark.parametrize("override_key", ["critic_step", "critic_learning_rate"])
def test_override_replaces_the_file_value_in_either_spelling(file_key, override_key):
    experiment = MICROGRID | {"learner": {file_key: 3}}
    assert read_setting(experiment, [f"learner.{override_key}=5"], "learner.critic_learning_rate") == 5


def test_both_spellings_in_one_file_are_rejected():
    with pytest.raises(squall.BadInput, match=r"learner\.critic_learning_rate"):
        load_plan(MICROGRID | {"learner": {"critic_step": 3, "critic_learning_rate": 5}})


def test_changing_the_kind_drops_an_old_key_of_the_previous_kind():
    experiment = MICROGRID | {"exchange": {"kind": "rounds", "server_step": 0.5}}
    assert read_setting(experiment, ["exchange.kind=push-sum"], "exchange.kind") == "push-sum"


def test_significance_decay_is_not_renamed():
    experiment = MICROGRID | {"exchange": "rounds"}
    assert read_setting(experiment, ["exchange.significance.decay=root"], "exchange.significance.decay") == "root"


def test_only_keys_that_a_plugin_inherits_are_migrated():
    Path("migration_plugins.py").write_text(PLUGIN_SOURCE)
    experiment = {"task": "average", "learner": {"kind": "migration_plugins:WithStep", "learning_rate": 0.7}}
    learner = read_setting(experiment, ["learner.step=0.4"], "learner")
    assert (learner["step"], learner["learning_rate"]) == (0.4, 0.7)
    with pytest.raises(squall.BadInput, match=r"learner\.step"):
        load_plan({"task": "average", "learner": {"kind": "migration_plugins:WithLearningRate", "step": 0.4}})

    experiment = {"task": "average", "exchange": {"kind": "migration_plugins:PlainRounds", "server_step": 0.5}}
    assert read_setting(experiment, [], "exchange.server_learning_rate") == 0.5
    assert squall.Rounds(server_step=0.5).server_learning_rate == 0.5
    with pytest.raises(squall.BadInput, match=r"server_step.*server_learning_rate"):
        load_plan({"task": "average", "exchange": "migration_plugins:RedefiningRounds"})


def test_sweeps_over_the_old_and_the_new_key_compare_as_the_same_conditions():
    old_runs = squall.sweep(MICROGRID, {"learner.critic_step": [0.5, 2]}, out="old", workers=1)
    new_grid = {"learner.critic_learning_rate": [0.5, 2]}
    run_sweep([MICROGRID | {"seed": 1}], new_grid, None, "sim", Path("new"), worker_count=1, progress=False)
    assert list(old_runs["learner.critic_step"]) == ["0.5", "2"]
    runs = squall.compare(["old", "new"], out="comparison")
    assert list(runs["learner.critic_step"]) == ["0.5", "2", "0.5", "2"]
    assert "learner.critic_learning_rate" not in runs


@pytest.mark.parametrize(
    ("foreign_key", "suggestion"),
    [
        ("learner.lr", "'learning_rate'"),
        ("exchange.lr", "'server_learning_rate'"),
        ("learner.gamma", "'discount'"),
        ("learner.batch_size", "'minibatch'"),
        ("learner.ent_coef", "'entropy'"),
        ("task.num_envs", "'copies'"),
        ("learner.num_envs", r"'task\.copies'"),
    ],
)
def test_key_of_another_library_gets_a_suggestion(foreign_key, suggestion):
    with pytest.raises(squall.BadInput, match=f"{foreign_key}: .*{suggestion}"):
        load_plan("cartpole", [f"{foreign_key}=1"])
