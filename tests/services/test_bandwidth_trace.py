"""Parsing and replay of Mahimahi bandwidth traces."""

import math
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from squall_core.errors import BadSetting
from squall_services.proxy.bandwidth_trace import TraceRateLimiter, read_trace


@pytest.mark.parametrize(
    ("messages", "expected_departures_ms"),
    [([(0, 4000), (0, 500), (0, 1)], [4, 4, 10]), ([(0, 7000)], [11]), ([(5, 3000)], [11])],
    ids=["shared-opportunity", "wraparound", "late-message"],
)
def test_replay_counts_bytes_and_uses_only_opportunities_after_enqueue(messages, expected_departures_ms):
    limiter = TraceRateLimiter([1, 1, 4, 10])
    departures_ms = [1000 * limiter(enqueued_ms / 1000, 0, size) for enqueued_ms, size in messages]
    assert departures_ms == pytest.approx(expected_departures_ms)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parsing_is_independent_of_encoding_and_whitespace(encoding):
    (path := Path("link.trace")).write_bytes("0\r\n 1 \r\n\r\n1\r\n10\r\n\r\n".encode(encoding))
    assert list(read_trace(path)) == [0, 1, 1, 10]


@given(st.binary(max_size=60) | st.text("0123456789 \n\r-.e,\N{SUPERSCRIPT TWO}\0", max_size=60).map(str.encode))
def test_arbitrary_file_is_replayable_or_rejected_with_its_path(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_bytes(content)
    try:
        limiter = TraceRateLimiter(read_trace(path))
    except BadSetting as error:
        message = str(error)
        assert str(path) in message
    else:
        assert 0.5 < limiter(0.5, 0, 2000) <= limiter(0.5, 0, 1) < math.inf
