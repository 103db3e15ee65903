"""Batching, chunking and reassembly of messages, and the limit of a send queue."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from squall_core.arrays import encode_arrays
from squall_core.node.base import Message
from squall_protos import wire_pb2 as wire
from squall_runtime.rpc import framing


def build_message(sequence, payload_bytes):
    return Message("agent-0", "agent-1", wire.Share(sequence=sequence), bytes([sequence % 256]) * payload_bytes)


def drain_and_reassemble(queue):
    """Return the messages that a receiver decodes from `queue`, and the number of frames."""
    reassembler, frames = framing.Reassembler(), list(queue.drain_frames())
    assert all(wire.Frame.FromString(frame).ByteSize() == len(frame) <= framing.CHUNK_BYTES + 64 for frame in frames)
    return [message for frame in frames for message in reassembler.parse_frame(frame)], len(frames)


@given(st.lists(st.sampled_from([0, 100, 400_000, framing.CHUNK_BYTES, 2_500_000]), max_size=6))
def test_messages_of_any_size_are_reassembled_in_order(sizes):
    queue, messages = framing.SendQueue(), [build_message(sequence, size) for sequence, size in enumerate(sizes)]
    for message in messages:
        queue.put(message)
    assert drain_and_reassemble(queue)[0] == messages


def test_full_queue_keeps_the_newest_messages_and_batches_them_in_one_frame(monkeypatch):
    monkeypatch.setattr(framing, "MAX_QUEUED_BYTES", 100_000)
    queue = framing.SendQueue()
    for sequence in range(2000):
        queue.put(build_message(sequence, 1000))
    messages, frame_count = drain_and_reassemble(queue)
    assert (messages[-1].body.sequence, frame_count) == (1999, 1)
    assert 50 < len(messages) == 2000 - queue.dropped_count < 100


def test_large_messages_evict_only_other_large_messages(monkeypatch):
    monkeypatch.setattr(framing, "MAX_QUEUED_BYTES", 8 << 20)
    queue = framing.SendQueue()
    for sequence, size in enumerate([100, 5 << 20, 100, 5 << 20, 5 << 20]):
        queue.put(build_message(sequence, size))
    assert [message.body.sequence for message in drain_and_reassemble(queue)[0]] == [0, 2, 3, 4]


def test_large_protobuf_body_is_chunked():
    queue = framing.SendQueue()
    message = Message("server", "monitor", wire.StatusReport(arrays=encode_arrays({"a": np.arange(300_000)})))
    queue.put(message)
    assert drain_and_reassemble(queue)[0] == [message]


def test_message_above_the_size_limit_or_its_declared_size_is_rejected():
    oversized = wire.Frame(chunked_header=wire.ChunkedMessageHeader(payload_bytes=2**40))
    with pytest.raises(ValueError, match="exceeds the limit"):
        framing.Reassembler().parse_frame(oversized.SerializeToString())
    overflowing = wire.Frame(chunked_header=wire.ChunkedMessageHeader(payload_bytes=10), chunk=bytes(11))
    with pytest.raises(ValueError, match="received 11 chunk bytes; expected 10"):
        framing.Reassembler().parse_frame(overflowing.SerializeToString())
