"""The file format of checkpoints and models, and the checkpoint schedule.

A file is in safetensors format. Its metadata key "squall" holds a JSON object with the format version and a CRC-32.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from squall_core.arrays import NamedArrays, get_dtype_name

FORMAT_VERSION = 1
"""The format version of all files that a run stores."""
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _ELAPSED_TIME_FRACTION = 0.1, 10.0, 0.1
_MAX_BYTES_PER_SECOND = 4e6


class CorruptCheckpointError(ValueError):
    """A checkpoint cannot be parsed, or fails its checksum."""


class UnsupportedFormatError(CorruptCheckpointError):
    """A checkpoint's format version is newer than FORMAT_VERSION."""


class Checkpoint(NamedTuple):
    clock_seconds: float
    """The run's time when the checkpoint was taken."""
    arrays: NamedArrays


def compute_checkpoint_interval(now: float, size_bytes: int) -> float:
    """Return the seconds until the next checkpoint, given the size of the previous one.

    The interval is a tenth of the elapsed time `now`, which bounds the work that a crash loses. It is extended to
    keep the write rate within 4 MB/s, and then clipped to [0.1, 10] seconds.
    """
    interval = max(_MIN_INTERVAL_SECONDS, _ELAPSED_TIME_FRACTION * now, size_bytes / _MAX_BYTES_PER_SECOND)
    return min(interval, _MAX_INTERVAL_SECONDS)


def serialize_arrays(arrays: NamedArrays, **metadata: Any) -> bytes:
    """Return a safetensors file with `arrays`, the JSON-serializable `metadata`, the format version and a checksum."""
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": FORMAT_VERSION, **metadata}
    metadata["crc32"] = _compute_checksum(contiguous_arrays, metadata)
    # A single key keeps the output deterministic: safetensors writes several keys in arbitrary order.
    return safetensors.numpy.save(contiguous_arrays, {"squall": json.dumps(metadata)})


def parse_checkpoint(data: bytes | memoryview) -> Checkpoint:
    """Parse and verify a checkpoint. Raise CorruptCheckpointError, or UnsupportedFormatError for a newer format."""
    try:
        arrays = safetensors.numpy.load(bytes(data))
        # safetensors reads metadata only from a path. A file starts with its JSON header's length as a uint64.
        header = json.loads(bytes(data[8 : 8 + int.from_bytes(data[:8], "little")]))
        metadata = dict(json.loads(header["__metadata__"]["squall"]))
        version, checksum, clock = int(metadata["format"]), metadata.pop("crc32"), float(metadata["clock_seconds"])
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(f"cannot parse the checkpoint: {error}") from None
    if checksum != _compute_checksum(arrays, metadata):
        raise CorruptCheckpointError("the CRC-32 checksum does not match the contents")
    if version > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"format {version} is newer than the supported format {FORMAT_VERSION}. Upgrade squall"
        )
    return Checkpoint(clock, arrays)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return squall's metadata of the safetensors file at `path`, or {} if another program wrote the file."""
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads((file.metadata() or {}).get("squall", "{}"))


def is_run_model(metadata: dict[str, Any]) -> bool:
    """Return whether `metadata` belongs to a run's final model, whose arrays have a leading agent axis."""
    return bool(metadata) and "node" not in metadata


def _compute_checksum(arrays: NamedArrays, metadata: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(metadata).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{get_dtype_name(array.dtype)}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().data, checksum)
    return checksum
