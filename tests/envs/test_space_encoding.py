"""Serialization of Gymnasium spaces, and decoding of network outputs into actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import gymnasium_envs
from squall_envs.spaces import ActionDecoder, deserialize_space, serialize_space


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(5, np.inf, 6), (-np.inf, -5, -6), (-np.inf, np.inf, 0), (2, 8, 5)]
)
def test_zero_output_decodes_to_an_action_inside_any_box(low, high, expected):
    assert ActionDecoder(Box(low, high, (1,))).decode_batch(np.zeros((1, 1))) == expected


@pytest.mark.parametrize("name", sorted(set(gymnasium_envs.OBSERVATIONS) - {"text"}))
def test_space_serialization_round_trips(name):
    space = gymnasium_envs.OBSERVATIONS[name][0]
    assert deserialize_space(serialize_space(space)) == space


@pytest.mark.parametrize("space", [Discrete(3, start=1, dtype=np.int32), MultiDiscrete([2, 3], np.int8)])
def test_deserialized_space_decodes_actions_with_the_original_dtype(space):
    decoder = ActionDecoder(deserialize_space(serialize_space(space)))
    assert space.contains(decoder.decode_batch(np.zeros((1, decoder.width), int))[0])
