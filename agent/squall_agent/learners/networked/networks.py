"""The networks of the neural networked actor-critic: two MLPs, or two instances of the user's module."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor, nn

from squall_agent.networks import weight_loading
from squall_agent.networks.custom_module import CustomModuleAdapter
from squall_agent.networks.flat_parameters import FlatParameters, build_mlp
from squall_core.arrays import Floats, NamedArrays
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_envs.spaces import ActionDecoder, ObservationEncoder, build_space_codecs

if TYPE_CHECKING:
    from squall_agent.learners.networked.settings import NetworkedSettings


class _Adapter(nn.Module):
    """Wraps the user's module, which returns (logits, values)."""

    def __init__(self, network: CustomModuleAdapter) -> None:
        super().__init__()
        self.network = network  # `network` is a prefix of array names in saved models.


class _ActorAdapter(_Adapter):
    def forward(self, observations: Tensor) -> Tensor:
        return self.network(observations)[0]


class _CriticAdapter(_Adapter):
    """The module's logits serve as the action effects."""

    def forward(self, states: Tensor) -> Tensor:
        action_effects, values = self.network(states)
        return torch.column_stack((values, action_effects))


def build_actor(
    settings: "NetworkedSettings", task: MultiAgentTask, agent: int, generator: np.random.Generator
) -> FlatParameters[nn.Module]:
    """Build the network that maps the observations of `agent` to its logits."""
    encoder, decoder = build_space_codecs(task, agent)
    if not settings.model:
        return FlatParameters(build_mlp([encoder.size, *settings.hidden, task.action_counts[agent]]), generator)
    adapter = CustomModuleAdapter(settings, encoder, decoder, generator)
    return FlatParameters(_ActorAdapter(adapter), generator, gain=None)


def build_critic(
    settings: "NetworkedSettings", task: MultiAgentTask, generator: np.random.Generator
) -> FlatParameters[nn.Module]:
    """Build the network that maps a global state s to V(s), followed by u_j(s, b) for each agent j and action b."""
    if not settings.model:
        return FlatParameters(build_mlp([task.state_size, *settings.hidden, 1 + sum(task.action_counts)]), generator)
    encoder = ObservationEncoder(Box(-np.inf, np.inf, (task.state_size,)))
    adapter = CustomModuleAdapter(settings, encoder, ActionDecoder(MultiDiscrete(list(task.action_counts))), generator)
    return FlatParameters(_CriticAdapter(adapter), generator, gain=None)


def load_actor(settings: "NetworkedSettings", task: MultiAgentTask, agent: int, arrays: NamedArrays) -> nn.Module:
    actor = build_actor(settings, task, agent, np.random.default_rng(0)).module
    weight_loading.load_weights(actor, arrays)
    return actor


def compute_logits(actor: nn.Module, observations: Floats) -> Floats:
    with torch.no_grad():
        return actor(torch.tensor(observations)).numpy()
