"""Seeded random number generators, one per purpose, so that changing one part of a run does not perturb the rest."""

import hashlib
import json
from collections.abc import Callable
from itertools import chain

import numpy as np

from squall_core.arrays import Array, Floats, Ints

_SAMPLE_BATCH_SIZE = 64


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a new generator seeded from `seed` and the labels in `purpose`, as in `stream(seed, "noise", agent)`.

    Equal arguments give the same sequence in every process, and different arguments give independent sequences.
    """
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))


def create_uniform_sampler(generator: np.random.Generator) -> Callable[[], float]:
    """Return a function that gives the same values as `generator.random`, but samples in batches for speed."""
    return chain.from_iterable(iter(lambda: generator.random(_SAMPLE_BATCH_SIZE).data, None)).__next__


def serialize_generator(generator: np.random.Generator) -> Array:
    """Return the state of `generator` as a uint8 array, for a checkpoint."""
    return np.frombuffer(json.dumps(generator.bit_generator.state).encode(), np.uint8)


def restore_generator(generator: np.random.Generator, state: Array) -> None:
    """Load a `state` from `serialize_generator` into `generator`."""
    generator.bit_generator.state = json.loads(state.tobytes())


def sample_categorical(cdf: Floats, generator: np.random.Generator) -> Ints:
    """Sample category indices [n], one from each row of `cdf` [n, categories], a result of `compute_cdf`."""
    return (generator.random((len(cdf), 1)) < cdf).argmax(1)


def compute_cdf(probabilities: Floats) -> Floats:
    """Return the cumulative sums of `probabilities` along the last axis, normalized to end at exactly 1."""
    sums = probabilities.cumsum(-1)
    return sums / sums[..., -1:]
