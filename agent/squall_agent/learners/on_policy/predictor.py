"""The predictor that selects greedy actions with a saved model of `ppo`, `actor-critic` or `a3c`."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from squall_agent.networks.actor_critic import load_network
from squall_agent.networks.settings import NeuralSettings
from squall_agent.rl.predictor import SpacePredictor
from squall_core.arrays import Array, Bools
from squall_core.interfaces.predictor import SavedModel


class ActorCriticPredictor(SpacePredictor):
    def __init__(self, settings: NeuralSettings, model: SavedModel) -> None:
        model.require_trained()
        self._network, self.requires_agent = load_network(model.arrays, settings), model.has_groups
        super().__init__(self._network.encoder, self._network.decoder)

    def select_actions(self, observations: Array, action_mask: Bools | None) -> Array:
        logit_mask = 0.0 if action_mask is None or not action_mask.size else np.where(action_mask, 0, -np.inf)
        return self._network.select_actions(observations.astype(self._encoder.dtype), logit_mask)

    def export_module(self, head: str) -> nn.Module:
        return self._network.export_module(head)

    def encode_inputs(self, batch: Any) -> Tensor:
        return self._network.to_module_input(self._encoder.validate_and_encode(batch))
