"""Gaia's significance filter (Hsieh et al., 2017), which sparsifies updates, and the encoding of sparse vectors.

A sender accumulates its updates in a residual, and sends only the entries that are large relative to the parameter.
"""

import math
from typing import Literal

import numpy as np

from squall_core.arrays import Bools, Floats, Ints
from squall_core.config.settings import Settings
from squall_core.config.units import Probability


class SignificanceFilterSettings(Settings):
    """The `exchange.significance` section."""

    threshold: Probability = "20%"  # type: ignore[assignment]
    """An entry is sent once its accumulated update exceeds this fraction of the parameter's magnitude."""
    decay: Literal["none", "root"] = "none"
    """With `root`, `threshold` is divided by the square root of the number of updates so far."""

    def select_significant(self, residual: Floats, parameters: Floats, update_count: int) -> Bools:
        """Return the mask [D] of the entries to send: |residual| > threshold * |parameters|, for inputs [D]."""
        threshold = self.threshold / math.sqrt(update_count) if self.decay == "root" else self.threshold
        return np.abs(residual) > threshold * np.abs(parameters)


def pack_sparse(vector: Floats, mask: Bools) -> bytes:
    """Encode the entries of `vector` where `mask` is true, as a format byte, their indices and their float32 values.

    The indices are a uint32 list (format 0) or a bitmap (format 1), whichever is shorter.
    """
    uses_bitmap = 32 * int(np.count_nonzero(mask)) > len(mask)
    encoded_indices = np.packbits(mask) if uses_bitmap else np.flatnonzero(mask).astype(np.uint32)
    return bytes([uses_bitmap]) + encoded_indices.tobytes() + vector[mask].astype(np.float32).tobytes()


def unpack_sparse(payload: bytes | memoryview, size: int) -> tuple[Ints, Floats] | None:
    """Decode `pack_sparse` of a vector [size] into (indices, values). Return None if `payload` is malformed."""
    body = payload[1:]
    if payload[:1] == b"\1" and len(body) >= (values_offset := math.ceil(size / 8)):
        indices = np.flatnonzero(np.unpackbits(np.frombuffer(body[:values_offset], np.uint8), count=size))
    elif payload[:1] == b"\0" and len(body) % 8 == 0:
        indices = np.frombuffer(body[: (values_offset := len(body) // 2)], np.uint32).astype(np.intp)
    else:
        return None
    if len(body) - values_offset != 4 * len(indices) or (indices >= size).any():
        return None
    return indices, np.frombuffer(bytes(body[values_offset:]), np.float32)
