"""The `a3c` learner: its network, its gradient and its stop criterion on several tasks."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import squall
from learner_experiments import SMALL_PONG_EXPERIMENT, build_learner, limit_torch_threads
from simulation import simulate
from squall.planning.loader import load_plan
from squall_core.interfaces.learner import Shared


def test_default_network_has_the_layer_shapes_of_the_thesis():
    network = build_learner({"task": "pong"})._network
    shapes = [tuple(parameter.shape) for parameter in network.parameters() if parameter.ndim > 1]
    assert shapes == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (3, 512), (512, 3136), (1, 512)]


@pytest.mark.parametrize("networks", ["separate", "merged"])
@limit_torch_threads()
def test_gradient_matches_reference_loss_on_dense_layers(networks, monkeypatch):
    learner_keys = {
        "gae_lambda": 1,
        "standardize": False,
        "discount": 0.9,
        "entropy": 0.2,
        "value_weight": 1,
        "horizon": 12,
        "filters": [4, 4, 4],
        "hidden": [8],
        "networks": networks,
    }
    learner = build_learner(SMALL_PONG_EXPERIMENT | {"learner": learner_keys})
    rollouts, collect_rollout = [], learner._collect_rollout

    def record_rollout(now):
        rollouts.append(collect_rollout(now))
        return rollouts[-1]

    monkeypatch.setattr(learner, "_collect_rollout", record_rollout)
    parameters = learner.initial() + np.random.default_rng(0).normal(0, 0.05, learner.layout.size).astype(np.float32)

    negative_gradient = learner.compute_gradient_update(Shared(parameters, 0.0), []).change

    (rollout,), network = rollouts, learner._network
    features = nn.Sequential(*network.trunk)(torch.from_numpy(rollout.observations).flatten(0, 1) / 255)
    policy = torch.distributions.Categorical(logits=network.policy(features).view(13, 4, 3)[:-1])
    values = network.value(features).view(13, 4)
    returns = [values[-1].detach()]
    for rewards in torch.tensor(rollout.rewards).float().flip(0):
        returns.insert(0, rewards + 0.9 * returns[0])
    advantages = torch.stack(returns[:-1]) - values[:-1]
    policy_objective = policy.log_prob(torch.from_numpy(rollout.actions[..., 0])) * advantages.detach()
    objective = (policy_objective + 0.2 * policy.entropy() - advantages**2).mean()
    expected = nn.utils.parameters_to_vector(torch.autograd.grad(objective, list(network.parameters())))
    assert rollout.rewards.any()
    np.testing.assert_allclose(negative_gradient, expected, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
def test_gpu_gradient_matches_cpu_gradient():
    learners = [build_learner(SMALL_PONG_EXPERIMENT, f"learner.device={device}") for device in ("cpu", "auto")]
    cpu_gradient, gpu_gradient = (
        learner.compute_gradient_update(Shared(learner.initial(), 0.0), []).change for learner in learners
    )
    assert next(learners[1]._network.parameters()).is_cuda
    np.testing.assert_allclose(gpu_gradient, cpu_gradient, atol=0.02 * np.abs(cpu_gradient).max())


def test_stop_score_must_be_reached_on_every_task():
    env_ids = ["gymnasium_envs:Counting-v0", "gymnasium_envs:UnitRewardCounting-v0"]
    experiment = {"task": {"kind": "gymnasium", "env": env_ids}, "learner": "a3c", "exchange": "asynchronous"}
    missed, reached = (simulate(experiment, f"stop={{score: {score}, steps: 20000}}").summary for score in (4, 3))
    assert missed["scores"] == reached["scores"] == dict(zip(env_ids, (6, 3), strict=True))
    assert missed["score"] > 4
    assert reached["steps"] < 10_000 < 20_000 <= missed["steps"]


def test_size_limit_counts_the_features_after_the_convolutions():
    class AtariSizedEnv(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (210, 160, 3), np.uint8)
        action_space = gymnasium.spaces.Discrete(4)

    experiment = {"task": {"kind": "gymnasium", "env": AtariSizedEnv}, "learner": "a3c"}
    assert load_plan(experiment).experiment.learner.hidden == [512]
    with pytest.raises(squall.BadInput, match=r"learner\.hidden"):
        load_plan(experiment, ["learner.hidden=[4096]"])
