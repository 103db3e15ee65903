"""The predictor that selects greedy actions with a saved actor network of `networked-actor-critic`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from squall_agent.networks.numpy_mlp import run_mlp
from squall_agent.rl.predictor import SpacePredictor
from squall_core.arrays import Array, Bools, Floats, NamedArrays, select_prefix
from squall_core.interfaces.predictor import SavedModel
from squall_envs.spaces import build_space_codecs

if TYPE_CHECKING:
    from squall_agent.learners.networked.settings import NetworkedSettings


class NetworkedActorPredictor(SpacePredictor):
    """Runs the built-in MLP in NumPy, and imports torch only for the user's module."""

    requires_agent = True

    def __init__(self, settings: "NetworkedSettings", model: SavedModel) -> None:
        model.require_trained()
        task, arrays = model.open_task(), select_prefix("actor", model.arrays)
        super().__init__(*build_space_codecs(task, model.agent))
        self._compute_logits = partial(_run_padded_mlp, arrays)
        if settings.model:
            from squall_agent.learners.networked.networks import compute_logits, load_actor

            self._compute_logits = partial(compute_logits, load_actor(settings, task, model.agent, arrays))

    def select_actions(self, observations: Array, action_mask: Bools | None) -> Array:
        assert action_mask is not None
        logits = self._compute_logits(observations.astype(np.float32, copy=False))
        return np.where(action_mask, logits[:, : action_mask.shape[1]], -np.inf).argmax(1)


def _run_padded_mlp(arrays: NamedArrays, observations: Floats) -> Floats:
    """Run the MLP on zero-padded `observations`, since the model file pads each agent's network to the largest."""
    return run_mlp(arrays, np.pad(observations, ((0, 0), (0, len(arrays["mean"]) - observations.shape[1]))))
