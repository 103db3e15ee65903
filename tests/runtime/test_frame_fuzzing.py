"""The frame parser on arbitrary bytes."""

import contextlib

from google.protobuf.message import DecodeError
from hypothesis import given, strategies as st

from squall_core.node.base import Message
from squall_runtime.rpc.framing import Reassembler


@given(st.lists(st.binary(max_size=40), max_size=4))
def test_arbitrary_bytes_parse_as_messages_or_raise_a_decoding_error(frames):
    reassembler = Reassembler()
    with contextlib.suppress(ValueError, DecodeError):
        for frame in frames:
            assert all(isinstance(message, Message) for message in reassembler.parse_frame(frame))
