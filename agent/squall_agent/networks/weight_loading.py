"""Loads saved weights into a torch module, from a run's model file or from a plain safetensors state dict.

A run's model file stacks each array over the agents, and zero-pads it to the largest shape that any agent has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from squall_core.arrays import Array, NamedArrays
from squall_core.errors import BadSetting
from squall_core.node.checkpoints import is_run_model, read_metadata

SAVED_NORMALIZER_SAMPLE_COUNT = 1_000_000
"""The sample count assigned to loaded normalization statistics, so that new samples shift the inputs only slowly."""


@contextmanager
def open_weights(path: Path, agent: int) -> Iterator[tuple[NamedArrays, bool]]:
    """Yield the arrays of `agent` in `path`, and whether `path` is a run's model file.

    A read error, or a ValueError in the `with` block, becomes a BadSetting for the key `init`.
    """
    try:
        arrays = {
            name: (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            for name, tensor in safetensors.torch.load_file(path).items()
        }
        if is_from_run := is_run_model(read_metadata(path)):
            arrays = {name: array[agent % len(array)] for name, array in arrays.items()}
            if not any(array.any() for array in arrays.values()):
                raise ValueError(f"agent {agent} of that run failed and left no model")
        yield arrays, is_from_run
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise BadSetting(
            "init",
            f"{path}: {' '.join(str(error).split())[:300]}. "
            "Use a run with the same learner and network, or a safetensors file with the module's state dict.",
        ) from None


def load_weights(module: nn.Module, arrays: NamedArrays, *, strict: bool = False) -> None:
    """Load `arrays` into `module`. Raise ValueError for a missing or misshapen array, or an extra one if `strict`."""
    state_dict = module.state_dict()
    if strict and (unexpected_names := sorted(arrays.keys() - state_dict.keys())):
        raise ValueError(f"array '{unexpected_names[0]}' is not in the network's state dict")
    module.load_state_dict(
        {name: torch.tensor(remove_padding(arrays, name, tensor.shape)) for name, tensor in state_dict.items()}
    )


def remove_padding(arrays: NamedArrays, name: str, shape: tuple[int, ...]) -> Array:
    """Return `arrays[name]` cropped to `shape`. Raise ValueError if it is missing, too small or not zero-padded."""
    if name not in arrays:
        raise ValueError(f"array '{name}' is missing")
    array = arrays[name]
    if array.ndim >= len(shape):
        index: Any = (*map(slice, shape), *[0] * (array.ndim - len(shape)), ...)
        cropped = array[index]
        if cropped.shape == shape and (cropped != 0).sum() == (array != 0).sum():
            return cropped
    raise ValueError(f"array '{name}' has shape {array.shape}; expected {tuple(shape)}")
