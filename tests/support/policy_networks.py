"""Custom actor-critic networks for `learner.model`, both valid and invalid."""

import torch
from gymnasium.spaces import flatdim
from torch import nn


class SmallPolicy(nn.Module):
    """Has frozen parameters, unused parameters, buffers and dropout, which a flat parameter vector could mishandle."""

    def __init__(self, observation_space, action_space, width=32):
        super().__init__()
        self.frozen = nn.Parameter(torch.rand(width), requires_grad=False)
        self.unused = nn.Linear(2, 2)
        layers = (nn.Linear(flatdim(observation_space), width), nn.BatchNorm1d(width), nn.Dropout(0.9), nn.Tanh())
        self.body = nn.Sequential(nn.Flatten(), *layers)
        self.policy, self.value = nn.Linear(width, flatdim(action_space)), nn.Linear(width, 1)
        nn.init.zeros_(self.policy.weight)

    def forward(self, observations):
        features = self.body(observations) + self.frozen
        return self.policy(features), self.value(features)


class ConvPolicy(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.encoder = nn.Conv2d(observation_space.shape[0], 1 + action_space.n, 8, 8)

    def forward(self, images):
        assert images.dtype == torch.float32
        assert images.max() <= 1
        outputs = self.encoder(images).mean((2, 3))
        return outputs[:, 1:], outputs[:, 0]


class NoValuePolicy(SmallPolicy):
    def forward(self, observations):
        return super().forward(observations)[0]


class SqueezedPolicy(SmallPolicy):
    def forward(self, observations):
        return tuple(output.squeeze() for output in super().forward(observations))


def build_too_wide_policy(observation_space, action_space):
    network = SmallPolicy(observation_space, action_space)
    network.policy = nn.Linear(32, 7)
    return network


def build_mismatched_policy(observation_space, action_space):
    return SmallPolicy(action_space, action_space)


def build_without_arguments():
    return nn.Linear(1, 1)


def build_frozen_policy(*spaces):
    return SmallPolicy(*spaces).requires_grad_(False)
