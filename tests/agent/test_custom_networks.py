"""`learner.model` and `learner.init` for the neural learners, and Python objects in an experiment."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch

import squall
from learner_experiments import SOCIAL_DILEMMA_TASK, build_learner, build_neural_experiment, run_without_report
from policy_networks import SmallPolicy
from simulation import simulate
from squall.planning.loader import load_plan

SMALL_POLICY = "policy_networks:SmallPolicy"
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype(np.float32)


def train_network(*args, **kwargs):
    """Run `build_neural_experiment(*args, **kwargs)`, and return its run directory."""
    return run_without_report(build_neural_experiment(*args, **kwargs)).folder


def compute_initial_logits(**learner_keys):
    """Return the logits for OBSERVATIONS of a PPO learner with `learner_keys`, before any update."""
    learner = build_learner(build_neural_experiment("ppo", 1, **learner_keys), seed=5)
    learner.model(learner.initial())
    network = learner._network
    return network.compute_policy_outputs(network.normalize(torch.tensor(OBSERVATIONS))).detach()


@pytest.mark.parametrize("kind", ["ppo", "actor-critic", "a3c"])
def test_loaded_model_is_the_custom_module_and_only_trainable_parameters_changed(kind):
    run_directory = train_network(kind, 4500 if kind == "ppo" else 1000, model=SMALL_POLICY, kwargs={"width": 8})
    model = squall.load(run_directory)
    module = model.module()
    assert type(module) is SmallPolicy
    assert model.predict(OBSERVATIONS).tolist() == module(torch.tensor(OBSERVATIONS))[0].argmax(1).tolist()

    initial_state = build_learner(run_directory / "experiment.yaml", agent=1)._network.own.module.state_dict()
    changed_names = {name for name, tensor in module.state_dict().items() if not tensor.equal(initial_state[name])}
    trainable_layers = "body.1", "body.2", "policy", "value"
    assert changed_names == {f"{layer}.{name}" for layer in trainable_layers for name in ("weight", "bias")}
    assert squall.evaluate(run_directory, episodes=2).score > 5


@pytest.mark.parametrize(
    "network_keys", [{}, {"model": SMALL_POLICY}, {"model": SMALL_POLICY, "scale_observations": True}]
)
def test_init_from_a_run_restores_its_policy_and_observation_normalization(network_keys):
    run_directory = train_network("ppo", 600, horizon=8, **network_keys)
    outputs = squall.load(run_directory).module()(torch.tensor(OBSERVATIONS))
    saved_logits = outputs[0] if network_keys else outputs
    assert not torch.allclose(compute_initial_logits(**network_keys), saved_logits, atol=1e-3)
    assert torch.allclose(compute_initial_logits(init=str(run_directory), **network_keys), saved_logits, atol=1e-5)


def test_init_from_a_file_applies_at_the_start_but_not_on_resume():
    env = gymnasium.make("CartPole-v1")
    initial = SmallPolicy(env.observation_space, env.action_space).eval()
    torch.nn.init.normal_(initial.policy.weight)
    safetensors.torch.save_file(initial.state_dict(), "initial.safetensors")
    learner_keys = {"model": SMALL_POLICY, "init": "initial.safetensors", "horizon": 8}
    assert compute_initial_logits(**learner_keys).equal(initial(torch.tensor(OBSERVATIONS))[0])

    run_directory = train_network("ppo", 1500, **learner_keys)
    trained = squall.load(run_directory).module()
    squall.resume(run_directory, overrides=["stop.steps=1600"])
    Path("initial.safetensors").unlink()
    resumed = squall.load(run_directory).module()

    assert resumed.frozen.equal(initial.frozen)
    distance_to_trained = (resumed.value.weight - trained.value.weight).norm()
    distance_to_initial = (resumed.value.weight - initial.value.weight).norm()
    assert 0 < distance_to_trained < distance_to_initial / 3
    assert squall.evaluate(run_directory, episodes=2).score > 5


def test_custom_module_receives_unflattened_images_scaled_to_the_unit_interval():
    """ConvPolicy asserts the dtype and the range of its input."""
    task = {"kind": "pong", "variants": ["original"], "copies": 2}
    run = simulate(build_neural_experiment("a3c", 200, task, model="policy_networks:ConvPolicy"))
    assert run.summary["status"] == "finished", run.summary["reason"]


def test_torch_learner_accepts_arrays_a_module_instance_and_init_from_a_run():
    features = np.random.default_rng(0).normal(size=(400, 3))
    labels = features[:, 0] > 0
    task, module = {"kind": "dataset", "source": (features, labels)}, torch.nn.Linear(3, 2)
    run_directory = train_network("torch", 100, task, model=module, learning_rate=1)
    model = squall.load(run_directory)
    assert (model.predict(features) == labels).mean() > 0.9

    run = simulate(build_neural_experiment("torch", 2, task, model=module, init=str(run_directory), learning_rate=1e-9))
    np.testing.assert_allclose(run.model["module.weight"], model.arrays["module.weight"], atol=1e-6)


def test_gymnasium_environment_can_be_a_factory_or_an_instance():
    def make_frame_stacked_env():
        return gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)

    for env in make_frame_stacked_env, make_frame_stacked_env():
        run_directory = train_network("ppo", 100, {"kind": "gymnasium", "env": env}, horizon=4)
        assert squall.load(run_directory).predict(np.zeros((5, 3, 4))).shape == (5,)


@pytest.mark.parametrize(
    ("factory_name", "message"),
    [
        (
            "build_too_wide_policy",
            r"returned \[1, 7\] and \[1, 1\] for a batch of n = 1.*a pair: logits \[n, 2\] and values \[n\]",
        ),
        ("NoValuePolicy", r"returned \[1, 2\] for a batch of n = 1"),
        ("SqueezedPolicy", r"returned \[2\] and \[\] for a batch of n = 1"),
        ("build_mismatched_policy", r"fails on float32 observations of shape \[1, 4\].*policy_networks.py:\d+"),
        ("build_without_arguments", r"It must take \(observation_space, action_space\)"),
        ("build_frozen_policy", "Unfreeze some parameters"),
        ("undefined_name", "has no attribute 'undefined_name'"),
    ],
)
def test_invalid_network_is_rejected_before_the_run(factory_name, message):
    with pytest.raises(squall.BadInput, match=f"^the experiment: learner.model: .*{message}"):
        squall.run(build_neural_experiment("ppo", 1, model=f"policy_networks:{factory_name}"))
    assert not Path("runs").exists()


def test_incompatible_initial_weights_are_rejected():
    run_directory = str(train_network("ppo", 100, horizon=4))
    Path("text.safetensors").write_text("no weights")
    acrobot_task = {"kind": "gymnasium", "env": "Acrobot-v1"}
    for message, experiment in {
        "the saved network has a different architecture": build_neural_experiment(
            "ppo", 1, init=run_directory, hidden=[32, 32]
        ),
        "array 'mean' has shape": build_neural_experiment("ppo", 1, acrobot_task, init=run_directory),
        "array 'actor.mean' is missing": build_neural_experiment(
            "networked-actor-critic", 1, SOCIAL_DILEMMA_TASK, init=run_directory
        ),
        "text.safetensors: ": build_neural_experiment("ppo", 1, init="text.safetensors"),
        "No such file": build_neural_experiment("ppo", 1, init="missing"),
        "needs no network": {"task": "microgrid", "learner": {"init": run_directory}},
    }.items():
        with pytest.raises(squall.BadInput, match=f"learner.init: .*{message}"):
            load_plan(experiment)
