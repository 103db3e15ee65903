"""Detection of corrupt checkpoint data."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from squall_core.node.checkpoints import CorruptCheckpointError, parse_checkpoint, serialize_arrays

CHECKPOINT = serialize_arrays({"a": np.arange(5.0), "b": np.array(True)}, clock_seconds=1.5)


@given(st.integers(0, len(CHECKPOINT) - 1), st.integers(0, 7))
def test_truncation_or_bit_flip_never_yields_different_values(byte_index, bit_index):
    with pytest.raises(CorruptCheckpointError):
        parse_checkpoint(CHECKPOINT[:byte_index])
    corrupted = bytearray(CHECKPOINT)
    corrupted[byte_index] ^= 1 << bit_index
    try:
        clock_seconds, arrays = parse_checkpoint(bytes(corrupted))
    except CorruptCheckpointError:
        return
    np.testing.assert_equal((clock_seconds, arrays), tuple(parse_checkpoint(CHECKPOINT)))
