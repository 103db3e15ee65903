"""Independent PPO (IPPO): each agent of a multi-agent task trains on its local observations and rewards.

The environment runs on a separate node, the world, which sends each agent one Step message per tick.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from squall_agent.learners.on_policy.base import evaluate_rollout
from squall_agent.learners.on_policy.ppo import Ppo
from squall_agent.networks import weight_loading
from squall_agent.networks.actor_critic import ActorCriticNetwork
from squall_agent.rl.rollout import Rollout
from squall_agent.rl.step_collector import MaskedRollout, StepCollector
from squall_core.arrays import Array, Floats, NamedArrays, add_prefix, select_prefix
from squall_core.interfaces.learner import Policy, Shared, Update
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import PpoSettings


class MultiAgentPpo(Ppo):
    """Acts with a behavior network, a copy made after each update, because the world keeps stepping during training.

    Other agents change the shared weights in the meantime, so pi_old in PPO's ratio is the behavior network.
    """

    def __init__(self, settings: "PpoSettings", task: MultiAgentTask, agent: int, seed: int) -> None:
        super().__init__(settings, task, agent, seed)
        self._episode_statistics = self._step_collector = StepCollector(task, agent, settings.discount)
        self._load_shared_vector(self.initial())
        self._behavior_network = copy.deepcopy(self._network)

    def policy(self) -> Policy:
        return partial(_sample_actions, self._behavior_network)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        self._step_collector.add(steps)
        # Calls are `horizon` ticks apart only on average. An early one keeps its ticks for the next.
        if len(self._step_collector) < max(1, self._settings.horizon // 2):
            return Update()
        update = super().improve(shared, steps)
        self._behavior_network = copy.deepcopy(self._network)
        update.policy = self.policy()
        return update

    def state(self) -> NamedArrays:
        return super().state() | add_prefix("actor", self._behavior_network.to_arrays())

    def restore(self, state: NamedArrays) -> None:
        super().restore(state)
        weight_loading.load_weights(self._behavior_network, select_prefix("actor", state))

    def _collect_rollout(self, now: float) -> Rollout:
        return self._step_collector.pop_rollout(now)

    def _evaluate_rollout(self, rollout: Rollout) -> tuple[Floats, Floats]:
        return evaluate_rollout(self._behavior_network, rollout)[0], evaluate_rollout(self._network, rollout)[1]

    def _get_logit_masks(self, rollout: Rollout) -> list[torch.Tensor]:
        assert isinstance(rollout, MaskedRollout)
        return [torch.from_numpy(rollout.logit_mask[rollout.valid])] if rollout.logit_mask.any() else []


def _sample_actions(network: ActorCriticNetwork, step: Step, generator: np.random.Generator) -> Array:
    """Sample a legal action for each environment copy in `step`."""
    encoder = network.encoder
    observations = np.frombuffer(step.observation, np.float32).reshape(-1, encoder.size).astype(encoder.dtype)
    noise = network.sample_noise((len(observations),), generator)
    if step.allowed:
        noise = np.where(np.frombuffer(step.allowed, bool).reshape(noise.shape), noise, -np.inf)
    return network.select_actions(observations, noise)
