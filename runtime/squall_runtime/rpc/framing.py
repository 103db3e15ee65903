"""Converts messages to and from wire frames, without I/O. Small messages share a frame, and a large one is chunked."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from squall_core.node.base import Message
from squall_protos.wire_pb2 import ChunkedMessageHeader, Envelope, Frame

CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 4 << 30
MAX_QUEUED_BYTES, MAX_QUEUED_MESSAGES = 256 << 20, 8192
_MESSAGE_OVERHEAD_BYTES = 512
# A frame with one full chunk is this prefix followed by the chunk. Handling it directly avoids protobuf's copies.
_CHUNK_PREFIX = Frame(chunk=bytes(CHUNK_BYTES)).SerializeToString()[:-CHUNK_BYTES]
_FIELD_BY_BODY_TYPE = {
    field.message_type.name: field.name for field in Envelope.DESCRIPTOR.fields if field.message_type
}


class SendQueue:
    """A bounded queue of the messages for one peer. On overflow it drops the oldest, but never the newest two."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Message, int]] = deque()
        """Each message with its size in bytes, including the overhead."""
        self._queued_bytes = self.dropped_count = 0

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, message: Message) -> None:
        size = message.size + _MESSAGE_OVERHEAD_BYTES
        self._entries.append((message, size))
        self._queued_bytes += size
        while (index := self._find_entry_to_drop()) is not None:
            self._queued_bytes -= self._entries[index][1]
            del self._entries[index]
            self.dropped_count += 1

    def discard_type(self, body_type: type) -> None:
        """Remove all messages whose body is a `body_type`."""
        self._entries = deque((message, size) for message, size in self._entries if type(message.body) is not body_type)
        self._queued_bytes = sum(size for _, size in self._entries)

    def drain_frames(self) -> Iterator[bytes]:
        """Yield serialized frames until the queue is empty. Messages that are added meanwhile are included."""
        while self._entries:
            if self._entries[0][1] > CHUNK_BYTES:
                yield from _serialize_chunks(self._pop_message())
                continue
            frame, free_bytes = Frame(), CHUNK_BYTES
            while self._entries and (free_bytes := free_bytes - self._entries[0][1]) >= 0:
                message = self._pop_message()
                frame.envelopes.add(**_build_envelope_fields(message), payload=bytes(message.payload))
            yield frame.SerializeToString()

    def _find_entry_to_drop(self) -> int | None:
        """Return an index to drop, or None. The byte limit spares small messages, or a checkpoint could evict logs."""
        if len(self._entries) > MAX_QUEUED_MESSAGES:
            return 0
        if self._queued_bytes <= MAX_QUEUED_BYTES:
            return None
        candidates, small_bytes = islice(self._entries, max(0, len(self) - 2)), MAX_QUEUED_BYTES / MAX_QUEUED_MESSAGES
        return next((index for index, (_, size) in enumerate(candidates) if size > small_bytes), None)

    def _pop_message(self) -> Message:
        message, size = self._entries.popleft()
        self._queued_bytes -= size
        return message


def _build_envelope_fields(message: Message) -> dict[str, Any]:
    body_field = _FIELD_BY_BODY_TYPE[message.body.DESCRIPTOR.name]
    return {"sender": message.sender, "receiver": message.receiver, body_field: message.body}


def _serialize_chunks(message: Message) -> Iterator[bytes]:
    """Yield the frames of a large message: a header, the chunks of its payload, and the chunks of its Envelope."""
    envelope = Envelope(**_build_envelope_fields(message)).SerializeToString()
    yield Frame(
        chunked_header=ChunkedMessageHeader(payload_bytes=len(message.payload), envelope_bytes=len(envelope))
    ).SerializeToString()
    for data in (message.payload, envelope):
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            yield _CHUNK_PREFIX + chunk if len(chunk) == CHUNK_BYTES else Frame(chunk=bytes(chunk)).SerializeToString()


class Reassembler:
    """Parses the frames of one stream. If the stream ends inside a chunked message, the whole message is lost."""

    def __init__(self) -> None:
        self._buffer = memoryview(b"")
        self._received_bytes = self._payload_bytes = self._expected_bytes = 0
        self.received_close = self.may_reconnect = False

    @property
    def is_reassembling(self) -> bool:
        """True between the header of a chunked message and its last chunk."""
        return self._received_bytes < self._expected_bytes

    def parse_frame(self, data: bytes) -> list[Message]:
        """Return the messages that the serialized frame `data` contains or completes.

        Raise ValueError for an oversized message, and DecodeError for a malformed frame.
        """
        is_full_chunk = len(data) == len(_CHUNK_PREFIX) + CHUNK_BYTES and data.startswith(_CHUNK_PREFIX)
        frame = Frame() if is_full_chunk else Frame.FromString(data)
        self.received_close |= frame.close
        self.may_reconnect |= frame.may_reconnect
        completed = [(envelope, envelope.payload) for envelope in frame.envelopes]
        if frame.HasField("chunked_header"):
            self._received_bytes, self._payload_bytes = 0, frame.chunked_header.payload_bytes
            self._expected_bytes = self._payload_bytes + frame.chunked_header.envelope_bytes
            if self._expected_bytes > MAX_MESSAGE_BYTES:
                raise ValueError(
                    f"a message of {self._expected_bytes:,} bytes exceeds the limit of {MAX_MESSAGE_BYTES:,}"
                )
        if chunk := memoryview(data)[-CHUNK_BYTES:] if is_full_chunk else frame.chunk:
            start, self._received_bytes = self._received_bytes, self._received_bytes + len(chunk)
            if self._received_bytes > self._expected_bytes:
                raise ValueError(f"received {self._received_bytes:,} chunk bytes; expected {self._expected_bytes:,}")
            if not start:  # Allocate at the first chunk, so that a stream that is not yet read holds no buffer.
                self._buffer = np.empty(self._expected_bytes, np.uint8).data
            self._buffer[start : self._received_bytes] = chunk
            if not self.is_reassembling:
                buffer, self._buffer = self._buffer.toreadonly(), memoryview(b"")
                envelope = Envelope.FromString(bytes(buffer[self._payload_bytes :]))
                completed.append((envelope, buffer[: self._payload_bytes]))  # type: ignore[arg-type]
        return [
            Message(envelope.sender, envelope.receiver, getattr(envelope, body_field), payload)
            for envelope, payload in completed
            if (body_field := envelope.WhichOneof("body"))
        ]
