"""The (s, a, s') records that Practice trains on. Under shared sampling, they are a TransitionBatch's payload."""

import numpy as np
import torch

from squall_agent.networks.actor_critic import ActorCriticNetwork
from squall_agent.rl.rollout import Rollout
from squall_core.arrays import Array, Ints


def build_transition_records(network: ActorCriticNetwork, rollout: Rollout, indices: Ints) -> Array:
    """Return the records of the transitions at `indices` of the flattened [T, B] `rollout`. All must be valid."""
    _, env_count, observation_size = rollout.observations.shape
    observations = rollout.observations.reshape(-1, observation_size)
    actions = rollout.actions.reshape(-1, rollout.actions.shape[2])[indices]
    records = np.zeros(len(indices), build_record_dtype(network))
    records["observation"] = observations[indices]
    records["next_frame"] = extract_last_channel(network, observations[indices + env_count])
    if action_counts := network.decoder.counts:
        np.put_along_axis(records["action"], actions + np.cumsum([0, *action_counts[:-1]]), 1, axis=1)
    else:
        records["action"] = actions.clip(-1, 1)
    return records


def build_record_dtype(network: ActorCriticNetwork) -> np.dtype[np.void]:
    """Return the dtype of one record: the flat image s, the action (one-hot if discrete), and the last frame of s'."""
    observation_size = network.encoder.size
    frame_size = extract_last_channel(network, np.zeros((1, observation_size), np.uint8)).size
    return np.dtype(
        [
            ("observation", "u1", observation_size),
            ("action", "<f4", (network.decoder.size,)),
            ("next_frame", "u1", frame_size),
        ]
    )


def extract_last_channel(network: ActorCriticNetwork, observations: Array) -> Array:
    """Return the last channel [n, height * width] of flat images.

    In a frame stack this is the newest frame. The other channels of s' are copies from s, with nothing to predict.
    """
    return network.trunk[0](torch.from_numpy(observations))[:, -1].flatten(1).numpy()
