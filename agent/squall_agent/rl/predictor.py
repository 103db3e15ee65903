"""The base class of predictors whose inputs and outputs are described by Gymnasium spaces."""

from abc import abstractmethod
from typing import Any

import numpy as np

from squall_core.arrays import Array, Bools
from squall_core.errors import BadInput
from squall_core.interfaces.predictor import Predictor
from squall_envs.spaces import ActionDecoder, ObservationEncoder


class SpacePredictor(Predictor):
    """Encodes raw observations for `select_actions`, and decodes its result into the action space."""

    def __init__(self, encoder: ObservationEncoder, decoder: ActionDecoder) -> None:
        self._encoder, self._decoder = encoder, decoder

    def predict(self, batch: Any, action_mask: Any) -> Array:
        """Return greedy actions. Without an `action_mask`, use the masks inside the observations, if any."""
        observations = self._encoder.validate_and_encode(batch)
        if action_mask is None:
            action_mask = self._decoder.extract_action_masks(self._encoder.space, batch)
        action_mask = np.asarray(action_mask, bool)
        if action_mask.shape != (expected_shape := (len(observations), sum(self._decoder.counts))):
            raise BadInput(f"allowed: the action masks have shape {action_mask.shape}; expected {expected_shape}.")
        return self._decoder.decode_batch(self.select_actions(observations, action_mask))

    @abstractmethod
    def select_actions(self, observations: Array, action_mask: Bools | None) -> Array: ...
