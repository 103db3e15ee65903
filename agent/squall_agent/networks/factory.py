"""Builds the actor-critic network of an on-policy learner from its settings, and selects its device."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from squall_agent.networks.actor_critic import ActorCriticNetwork, CustomActorCriticNetwork
from squall_agent.networks.custom_module import CustomModuleAdapter
from squall_agent.networks.flat_parameters import FlatParameters
from squall_core.interfaces.task_protocols import EnvTask, MultiAgentTask
from squall_core.randomness import stream
from squall_envs.spaces import build_space_codecs

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import OnPolicySettings

_MAX_GRADIENT_NORM = 0.5


def build_network(
    settings: "OnPolicySettings", task: EnvTask | MultiAgentTask, seed: int, agent: int = 0
) -> FlatParameters[ActorCriticNetwork]:
    """Build the network of `agent`. Its initial weights depend only on `seed` and the agent's group, if any."""
    codecs = build_space_codecs(task, agent)
    generator = stream(seed, "network", *(name for name, members in task.groups.items() if agent in members))
    if settings.model:
        adapter = CustomModuleAdapter(settings, *codecs, generator)
        network = CustomActorCriticNetwork(*codecs, {"scale_observations": settings.scale_observations}, adapter)
        return FlatParameters[ActorCriticNetwork](network, generator, _MAX_GRADIENT_NORM, gain=None)
    architecture = settings.model_dump(include={"filters", "hidden", "activation", "networks"})
    return FlatParameters(ActorCriticNetwork(*codecs, architecture), generator, _MAX_GRADIENT_NORM, settings.gain)


def select_device(settings: "OnPolicySettings", network: ActorCriticNetwork) -> str:
    """Return "cuda" for the built-in CNN if it is allowed and available, else "cpu". MLPs are too small for a GPU."""
    prefers_gpu = settings.device == "auto" and network.encoder.is_image and not settings.model
    if not (prefers_gpu and torch.cuda.is_available()):
        return "cpu"
    torch.backends.cudnn.deterministic = True
    return "cuda"


def find_encoder_slice(flat_parameters: FlatParameters[Any], cnn: nn.Sequential) -> slice:
    """Return the slice of `flat_parameters` that holds the first two convolutions of `cnn`."""
    conv1_weight, _, _, conv2_bias, *_ = cnn.parameters()
    return flat_parameters.find_slice(conv1_weight, conv2_bias)
