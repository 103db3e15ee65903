"""The encodings of arrays in messages and checkpoints."""

import numpy as np
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as numpy_strategies

from squall_core.arrays import decode_arrays, encode_arrays, pack_vector, unpack_vector
from squall_core.node.checkpoints import parse_checkpoint, serialize_arrays
from squall_protos.wire_pb2 import StatusReport

DTYPES = st.sampled_from(["float32", "float64", "int64", "uint8", "bool"])


@given(numpy_strategies.arrays(DTYPES, numpy_strategies.array_shapes(min_dims=0, min_side=0)))
def test_shape_dtype_and_values_round_trip_through_messages_and_checkpoints(array):
    transposed = array.T  # Not C-contiguous.
    report = StatusReport.FromString(StatusReport(arrays=encode_arrays({"a": transposed})).SerializeToString())
    np.testing.assert_array_equal(decode_arrays(report.arrays)["a"], transposed, strict=True)
    checkpoint = parse_checkpoint(serialize_arrays({"a": transposed}, clock_seconds=0))
    np.testing.assert_array_equal(checkpoint.arrays["a"], transposed, strict=True)


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1))
def test_bfloat16_rounding_error_matches_torch(values):
    vector = np.float32(values)
    actual = unpack_vector(pack_vector(vector, "bfloat16"), "bfloat16", len(vector))
    expected = torch.tensor(vector).bfloat16().float().numpy()
    np.testing.assert_array_equal(np.abs(actual - vector), np.abs(expected - vector))
