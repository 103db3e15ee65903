"""MLP inference in NumPy. A copy of the weights can act without torch, or while torch trains the original."""

from collections.abc import Mapping

import numpy as np

from squall_core.arrays import Array, Floats

MAX_NORMALIZED_INPUT = 10.0
"""Standardized inputs are clipped to this many standard deviations from the mean."""


def normalize_inputs(arrays: Mapping[str, Array], inputs: Floats) -> Floats:
    """Standardize and clip `inputs` [n, d] with the "mean" and "scale" (1 / std) in `arrays`."""
    return np.clip((inputs - arrays["mean"]) * arrays["scale"], -MAX_NORMALIZED_INPUT, MAX_NORMALIZED_INPUT)


def run_mlp(arrays: Mapping[str, Array], inputs: Floats) -> Floats:
    """Return the outputs of a `build_mlp` network for unnormalized `inputs` [n, d].

    `arrays` holds "mean" and "scale", and the state dict: "0.weight", "0.bias", "2.weight" and so on.
    """
    layer_indices = sorted(int(name.partition(".")[0]) for name in arrays if name.endswith(".weight"))
    outputs = normalize_inputs(arrays, inputs)
    for index in layer_indices:
        outputs = (np.maximum(outputs, 0) if index else outputs) @ arrays[f"{index}.weight"].T + arrays[f"{index}.bias"]
    return outputs
