"""NumPy type aliases, and the encoding of arrays in messages. A payload is the raw bulk data of a message."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from squall_protos import wire_pb2 as wire

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
NamedArrays = dict[str, Array]
Precision = Literal["float32", "bfloat16"]

ACTION_DTYPE = np.dtype(np.uint16)
_REAL_DTYPE_NAMES = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_CACHE_BLOCK_SIZE = 1 << 15


def as_payload(array: Array) -> memoryview:
    """Return a read-only view of the bytes of `array`. It is not a copy, so do not modify `array` afterward."""
    return array.data.cast("B").toreadonly()


def pack_vector(vector: Floats, precision: Precision | None) -> memoryview:
    """Return `vector` as a payload in `precision`, where None means float32."""
    vector = vector.astype(np.float32, copy=False)
    if precision != "bfloat16":
        return as_payload(vector)
    # A bfloat16 is the upper 16 bits of a float32. Adding 0x8000 rounds to the nearest.
    upper_bits = np.empty(len(vector), np.uint16)
    for block in list_cache_blocks(len(vector)):
        upper_bits[block] = (vector[block].view(np.uint32) + 0x8000) >> 16
    return as_payload(upper_bits)


def unpack_vector(payload: bytes | memoryview, precision: Precision | None, size: int) -> Floats | None:
    """Decode `pack_vector` into float32 [size]. Return None if `payload` has the wrong length."""
    if len(payload) != size * (2 if precision == "bfloat16" else 4):
        return None
    if precision != "bfloat16":
        return np.frombuffer(payload, np.float32)
    return np.left_shift(np.frombuffer(payload, np.uint16), 16, dtype=np.uint32).view(np.float32)


def list_cache_blocks(size: int) -> list[slice]:
    """Return slices that cover a vector [size], each small enough to stay in the CPU cache between operations."""
    return [slice(start, start + _CACHE_BLOCK_SIZE) for start in range(0, size, _CACHE_BLOCK_SIZE)]


def is_finite(vector: Floats) -> bool:
    """Return False if `vector` has a NaN or an infinity, or is so large that its squared norm overflows."""
    return math.isfinite(np.vdot(vector, vector))


@cache
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Return `str(dtype)`. It is cached because it takes microseconds, and every array of every report needs it."""
    return str(dtype)


def encode_arrays(arrays: Mapping[str, Array]) -> dict[str, wire.Array]:
    return {
        name: wire.Array(dtype=get_dtype_name(array.dtype), shape=array.shape, data=array.tobytes())
        for name, array in arrays.items()
    }


def decode_arrays(arrays: Mapping[str, wire.Array]) -> NamedArrays:
    """Invert `encode_arrays`. Raise ValueError if a dtype is not bool, integer or float, or a shape is wrong."""
    if invalid_dtypes := {array.dtype for array in arrays.values()} - _REAL_DTYPE_NAMES:
        raise ValueError(f"unsupported dtypes {sorted(invalid_dtypes)}; expected bool, integer or float.")
    # Sorted, because the iteration order of a protobuf map is undefined.
    return {
        name: np.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
        for name, array in sorted(arrays.items())
    }


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> NamedArrays:
    """Return `arrays` with each name replaced by "PREFIX.name"."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, Array]) -> NamedArrays:
    """Invert `add_prefix`: return the arrays whose names start with "PREFIX.", with that part removed."""
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
