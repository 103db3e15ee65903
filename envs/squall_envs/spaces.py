"""Conversion between Gymnasium spaces and the flat inputs and outputs of a policy network."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from squall_core.arrays import Array, Bools
from squall_core.errors import BadInput, BadSetting
from squall_core.interfaces.task_protocols import EnvTask, MultiAgentTask

MAX_OBSERVATION_SIZE, MAX_ACTION_SIZE = 1_000_000, 100_000
_MIN_IMAGE_SIDE, _MAX_IMAGE_CHANNELS = 36, 16


def serialize_space(space: Space[Any]) -> dict[str, Any]:
    """Return `space` as JSON, so that a saved model loads without its environment.

    Raise BadSetting for an unsupported space, such as one without a fixed size.
    """
    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, serialize_space(subspace)] for key, subspace in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [serialize_space(subspace) for subspace in space]}
    if isinstance(space, spaces.Box):
        # A bound that is the same for all entries is stored as a scalar.
        low, high = (bound.flat[0] if np.unique(bound).size == 1 else bound for bound in (space.low, space.high))
        return {"Box": [low.tolist(), high.tolist(), space.shape, str(space.dtype)]}
    optional_dtype = [] if space.dtype == np.int64 else [str(space.dtype)]
    if isinstance(space, spaces.Discrete):
        return {"Discrete": [int(space.n), int(space.start), *optional_dtype]}
    if isinstance(space, spaces.MultiDiscrete):
        return {"MultiDiscrete": [space.nvec.tolist(), space.start.tolist(), *optional_dtype]}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": space.n}
    raise BadSetting(
        "env",
        f"unsupported observation space {type(space).__name__}; expected Box, Discrete, MultiDiscrete, MultiBinary, "
        "or a Dict or Tuple of them. Wrap the environment to convert its observations.",
    )


def deserialize_space(document: dict[str, Any]) -> Space[Any]:
    """Rebuild a space from the result of `serialize_space`."""
    ((kind, fields),) = document.items()
    if kind == "Dict":
        return spaces.Dict([(key, deserialize_space(subspace)) for key, subspace in fields])
    if kind == "Tuple":
        return spaces.Tuple(map(deserialize_space, fields))
    if kind == "Box":
        low, high, shape, dtype = fields
        return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(fields)
    counts, *options = fields
    space_class = spaces.Discrete if kind == "Discrete" else spaces.MultiDiscrete
    return space_class(counts, **dict(zip(("start", "dtype"), options, strict=False)))


def stack_space(space: Space[Any], length: int) -> Space[Any]:
    """Return the space of `length` stacked observations: a Box with a new first axis, or a Tuple for other spaces."""
    if length == 1:
        return space
    return batch_space(space, length) if isinstance(space, spaces.Box) else spaces.Tuple([space] * length)


class ObservationEncoder:
    """Encodes observations as vectors of length `size`. A Box is flattened, and discrete values are one-hot encoded."""

    def __init__(self, space: Space[Any]) -> None:
        serialize_space(space)  # Rejects unsupported spaces.
        self.space, self.size = space, int(spaces.flatdim(space))
        if not 0 < self.size <= MAX_OBSERVATION_SIZE:
            raise BadSetting(
                "env",
                f"an observation has {self.size:,} values; expected 1 to {MAX_OBSERVATION_SIZE:,}. "
                "Wrap the environment to resize its observations.",
            )
        shape = space.shape or ()
        self.is_image = (
            isinstance(space, spaces.Box)
            and space.dtype == np.uint8
            and len(shape) in (2, 3)
            and sorted(shape)[-2] >= _MIN_IMAGE_SIDE
            and (len(shape) == 2 or min(shape[0], shape[2]) <= _MAX_IMAGE_CHANNELS)
        )
        self.shape = shape if isinstance(space, spaces.Box) else (self.size,)
        """The shape in which a custom network receives one observation."""
        self.dtype = np.uint8 if self.is_image else np.float32
        self.initial_scale = 1 / 255 if self.is_image else self.size**0.5 if isinstance(space, spaces.Discrete) else 1
        """The initial factor on network inputs. It gives a one-hot vector the L2 norm of a standardized vector."""

    @property
    def signature(self) -> Any:
        """A value that is equal for spaces that can share a network.

        It omits the bounds of a Box, because inputs are normalized with statistics of the observed values.
        """
        return (self.space.shape, self.space.dtype) if isinstance(self.space, spaces.Box) else self.space

    def get_scaling_mask(self) -> Bools:
        """Return a mask [size] of the entries to normalize: all except pixels and entries with the bounds 0 and 1."""
        flat_space = spaces.flatten_space(self.space)
        assert isinstance(flat_space, spaces.Box)
        return ((flat_space.low != 0) | (flat_space.high != 1)) & (not self.is_image)

    def encode(self, batch: Any) -> Array:
        """Encode n observations, batched as by a vector environment, to shape [n, size]."""
        if not isinstance(self.space, spaces.Box):
            batch = [spaces.flatten(self.space, observation) for observation in iterate(self._batched_space, batch)]
        return np.asarray(batch, self.dtype).reshape(-1, self.size)

    def validate_and_encode(self, batch: Any) -> Array:
        """Encode a `batch` that comes from the user. Raise BadInput if it does not match the space."""
        try:
            if isinstance(self.space, spaces.Box) and np.shape(batch)[1:] != self.space.shape:
                raise ValueError(f"got shape {np.shape(batch)}")
            return self.encode(batch)
        except (ValueError, TypeError, IndexError, KeyError) as error:
            raise BadInput(
                f"batch: expected observations from {self.space}, stacked along the first axis: {error}"
            ) from None

    @cached_property
    def _batched_space(self) -> Space[Any]:
        return batch_space(self.space)


class ActionDecoder:
    """Converts a policy's raw actions to actions of the environment's space.

    A discrete raw action has one zero-based index per component, where component i has `counts[i]` options. A
    continuous one has `size` values, where -1 and 1 map to the bounds of the Box, and `counts` is empty.
    An action mask has sum(counts) entries, which are true for the legal options.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space, self.counts = space, []
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            # If a bound is infinite, [-1, 1] maps to the legal interval of width 2 that is closest to 0.
            is_bounded = (space.low > -1e30) & (space.high < 1e30)
            low = np.where(is_bounded, space.low, np.clip(-1.0, space.low, space.high - 2))
            high = np.where(is_bounded, space.high, low + 2)
            self._offset, self._scale = (low + high) / 2, (high - low) / 2
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            self._offset = np.asarray(space.start)
        elif isinstance(space, spaces.MultiBinary):
            self.counts, self._offset = [2] * math.prod(space.shape), np.zeros(space.shape, int)
        else:
            raise BadSetting(
                "env",
                f"unsupported action space {space}; expected Discrete, MultiDiscrete, MultiBinary or a Box of floats. "
                "Wrap the environment to convert its actions.",
            )
        self.size: int = sum(self.counts) or self._offset.size
        """The number of policy outputs: logits, or means of continuous actions."""
        if not 0 < self.size <= MAX_ACTION_SIZE:
            raise BadSetting(
                "env",
                f"the action space needs {self.size:,} policy outputs; expected 1 to {MAX_ACTION_SIZE:,}. "
                "Wrap the environment to resize it.",
            )
        self.width: int = self._offset.size
        """The number of values in one action."""
        self._component_starts = np.cumsum([0, *self.counts])[:-1]
        self._all_actions_mask = np.ones(sum(self.counts), bool)
        self.first_action_mask = np.isin(np.arange(sum(self.counts)), self._component_starts)
        """Allows only the first option of each component, which makes the policy gradient zero."""

    def find_action_mask(self, *sources: Any) -> Bools:
        """Return the first "action_mask" in `sources`, or a mask that allows every action if there is none.

        PettingZoo puts the mask in the observation or in the info. If it masks all options of a component, the
        result allows the first of them.
        """
        candidates = (source.get("action_mask") for source in sources if isinstance(source, Mapping))
        if not self.counts or (raw_mask := next((mask for mask in candidates if mask is not None), None)) is None:
            return self._all_actions_mask
        is_per_component = isinstance(raw_mask, tuple) and np.ndim(raw_mask[0])
        mask = np.array(np.concatenate(raw_mask) if is_per_component else raw_mask, bool).ravel()
        if mask.shape != self._all_actions_mask.shape:
            raise ValueError(f"action_mask has {mask.size} entries; expected {self.size} for {self.space}")
        has_legal_option = np.logical_or.reduceat(mask, self._component_starts)
        return mask | (self.first_action_mask & ~np.repeat(has_legal_option, self.counts))

    def extract_action_masks(self, observation_space: Space[Any], batch: Any) -> Bools:
        """Return the masks [n, sum(counts)] in a `batch` of n observations. Stacked observations use their newest."""
        if isinstance(observation_space, spaces.Box):
            return np.ones((len(batch), len(self._all_actions_mask)), bool)
        masks = [
            self.find_action_mask(observation[-1] if isinstance(observation, tuple) else observation)
            for observation in iterate(batch_space(observation_space), batch)
        ]
        return np.array(masks, bool).reshape(len(masks), len(self._all_actions_mask))

    def replace_masked_actions(self, raw_actions: Array, action_masks: Bools) -> Array:
        """Replace each masked index in `raw_actions` [n, width] with the first legal index of its component.

        An agent that misses a deadline has its previous action repeated, and that action may have become illegal.
        """
        if not self.counts:
            return raw_actions
        indices = np.clip(raw_actions, 0, np.subtract(self.counts, 1)).astype(int)
        fallback = np.column_stack([mask.argmax(1) for mask in np.split(action_masks, self._component_starts[1:], 1)])
        return np.where(np.take_along_axis(action_masks, indices + self._component_starts, 1), indices, fallback)

    def decode_to_list(self, raw_actions: Array) -> list[Any]:
        """Decode `raw_actions` [n, width] to one action for each of n single environments."""
        actions = self.decode_batch(raw_actions)
        return actions.tolist() if isinstance(self.space, spaces.Discrete) else list(actions)

    def decode_batch(self, raw_actions: Array) -> Array:
        """Decode `raw_actions` [n, width] to a vector environment's batch. Continuous actions are clipped."""
        actions = raw_actions.reshape(len(raw_actions), *self._offset.shape)
        if isinstance(self.space, spaces.Box):
            actions = np.minimum(np.maximum(self._offset + self._scale * actions, self.space.low), self.space.high)
        else:
            actions = self._offset + actions
        return actions.astype(self.space.dtype, copy=False)


def build_space_codecs(task: EnvTask | MultiAgentTask, agent: int) -> tuple[ObservationEncoder, ActionDecoder]:
    """Return the observation encoder and action decoder of `agent`. Raise BadSetting for an unsupported space."""
    if isinstance(task, MultiAgentTask):
        return ObservationEncoder(task.observation_spaces[agent]), ActionDecoder(task.action_spaces[agent])
    return ObservationEncoder(task.observation_space), ActionDecoder(task.action_space)
