"""Convergence on Gymnasium environments, and use of the trained policies."""

import re

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from PIL import Image

import gymnasium_envs
import squall
from commands import invoke_cli
from learner_experiments import build_bandit_experiment, limit_torch_threads, run_without_report
from simulation import simulate

slow = pytest.mark.slow
GOSSIP_OVERRIDES = ["exchange.kind=push-sum", "network.loss=20%", "network.delay=0ms..20ms"]


@pytest.mark.parametrize(
    ("learner", "observation_space", "action_space", "reward_scale"),
    [
        ("ppo", "box", "box", 1e4),
        ("ppo", "nested", "multi", 1e-4),
        ("actor-critic", "discrete", "binary", 1),
        pytest.param("actor-critic", "multi", "box", 1, marks=slow),
        pytest.param("ppo", "image", "discrete", 1, marks=slow),
    ],
)
def test_training_and_prediction_support_every_space_type(learner, observation_space, action_space, reward_scale):
    experiment = build_bandit_experiment(
        learner, observation_kind=observation_space, action_kind=action_space, reward_scale=reward_scale
    )
    result = run_without_report(experiment)
    assert result.score >= 3.6 * reward_scale

    space, encode_context = gymnasium_envs.OBSERVATIONS[observation_space]
    _, compute_reward = gymnasium_envs.ACTIONS[action_space]
    (result.folder / "experiment.yaml").unlink()  # The model needs neither the experiment nor the environment.
    model = squall.load(result.folder)
    batch = concatenate(space, [encode_context(0), encode_context(1)], create_empty_array(space, 2))
    actions, module = model.predict(batch), model.module()
    assert all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules())
    network = model.get_predictor(0)._network
    expected = network(network.normalize(torch.tensor(network.encoder.encode(batch))))[0]
    torch.testing.assert_close(module(model.encode(batch)), expected, atol=0.01, rtol=0.01)
    assert min(compute_reward(actions[0], 0), compute_reward(actions[1], 1)) > 0.9


def assert_reaches_score(env_id, target_score, *overrides):
    """Assert that training on `env_id` reaches `target_score` within 3 million steps."""
    stop = f"stop={{score: {target_score}, steps: 3e6}}"
    summary = simulate({"task": {"kind": "gymnasium", "env": env_id}}, stop, *overrides).summary
    print(f"{env_id} {overrides}: {summary['score']:.1f} after {summary['steps']:,} steps")
    assert summary["score"] >= target_score


@slow
@pytest.mark.parametrize("overrides", [["exchange.uplink=over-the-air"], GOSSIP_OVERRIDES, ["network.loss=30%"]])
def test_cartpole_is_solved_over_an_unreliable_network(overrides):
    assert_reaches_score("CartPole-v1", 475, *overrides)


@slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("uplink", ["digital", "over-the-air"])
@pytest.mark.parametrize(("env_id", "target_score"), [("CartPole-v1", 475), ("LunarLander-v3", 200)])
def test_defaults_reach_the_target_score_with_either_uplink(env_id, target_score, uplink, seed):
    assert_reaches_score(env_id, target_score, f"seed={seed}", f"exchange.uplink={uplink}")


@slow
@pytest.mark.parametrize(
    ("env_id", "target_score", "overrides"),
    [
        ("Pendulum-v1", -250, []),
        ("Acrobot-v1", -100, []),
        ("FrozenLake-v1", 0.7, []),
        ("CartPole-v1", 475, ["learner=actor-critic"]),
        ("CartPole-v1", 475, ["learner=actor-critic", *GOSSIP_OVERRIDES]),
        ("CartPole-v1", 475, ["exchange.server_optimizer=momentum", "exchange.participation=50%"]),
        ("CartPole-v1", 475, ["exchange.server_optimizer=adam", "exchange.local_steps=2"]),
    ],
)
def test_defaults_reach_the_target_score_with_other_environments_and_algorithms(env_id, target_score, overrides):
    assert_reaches_score(env_id, target_score, *overrides)


@pytest.mark.parametrize("override", ["exchange.air.silence=100%", "network.radio.power=1e-12W"])
def test_score_does_not_improve_if_the_analog_uplink_carries_no_signal(override):
    assert simulate("ota", override, "stop.steps=100000").summary["score"] < 100


def test_gossip_bounds_parameter_disagreement():
    def measure_disagreement(*overrides):
        weights = simulate("cartpole", "stop={steps: 40000}", *overrides).model["policy.2.weight"]
        return np.linalg.norm(weights[0] - weights[1])

    assert measure_disagreement(*GOSSIP_OVERRIDES) < 0.5 * measure_disagreement("exchange=none")


@pytest.fixture(scope="module")
def cartpole_result(tmp_path_factory):
    return run_without_report("cartpole", output_directory=tmp_path_factory.mktemp("cartpole"))


@limit_torch_threads()
def test_loaded_policy_solves_cartpole_outside_squall(cartpole_result):
    model, env = squall.load(cartpole_result.folder), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(500):
        observation, _, terminated, _, _ = env.step(model.predict([observation])[0])
        assert not terminated
    assert cartpole_result.score >= 475
    with pytest.raises(squall.BadInput, match="stacked along the first axis"):
        model.predict(observation)


def test_exported_module_accepts_unnormalized_observations(cartpole_result):
    model = squall.load(cartpole_result.folder)
    batch = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)) / 10
    logits, values = model.module()(batch), model.module(head="value")(batch)
    assert logits.argmax(1).tolist() == model.predict(batch.numpy()).tolist()
    assert values.shape == (64, 1)


@limit_torch_threads()
def test_eval_prints_a_confidence_interval_and_records_a_gif(cartpole_result):
    stdout = invoke_cli("eval", cartpole_result.folder, "--episodes", 20).stdout
    assert float(re.match(r"CartPole-v1: ([\d.]+) \(95% interval .* 20 episodes", stdout)[1]) > 450
    assert Image.open(stdout.split("GIF: ")[1].strip()).n_frames > 20
