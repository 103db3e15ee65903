"""ReliableChannel over a link that drops, duplicates and delays packets."""

import heapq
import itertools
import random

from hypothesis import given, strategies as st

from squall_core.node.base import SetTimer
from squall_core.node.reliable_channel import ReliableChannel
from squall_protos.wire_pb2 import TrainRequest


def simulate_channel(packet_count, loss, duplication, delay_range, seed=0):
    """Send rounds 1 to `packet_count`, one every 0.3 s. Return the accepted rounds and the sender's channel."""
    rng, sequence, accepted_rounds = random.Random(seed), itertools.count(), []
    channels = {"a": ReliableChannel("a", "b"), "b": ReliableChannel("b", "a")}
    events = [(0.3 * index, next(sequence), index + 1) for index in range(packet_count)]
    while events:
        now, _, event = heapq.heappop(events)
        if isinstance(event, int):
            effects = channels["a"].send(now, train_request=TrainRequest(round=event))
        elif isinstance(event, SetTimer):
            effects = event.token.channel.on_timer(now, event.token)
        else:
            is_new, effects = channels[event.receiver].receive(now, event.body)
            if is_new:
                accepted_rounds.append(event.body.train_request.round)
        for effect in effects:
            if isinstance(effect, SetTimer):
                heapq.heappush(events, (effect.at, next(sequence), effect))
            else:
                copy_count = (rng.random() >= loss) * (1 + (rng.random() < duplication))
                for _ in range(copy_count):
                    heapq.heappush(events, (now + rng.uniform(*delay_range), next(sequence), effect))
    return accepted_rounds, channels["a"]


@given(st.integers(1, 20), st.floats(0, 0.8), st.floats(0, 1), st.floats(0, 2), st.integers(0, 999))
def test_packets_are_accepted_in_order_at_most_once_and_the_last_always_arrives(
    packet_count, loss, duplication, max_delay, seed
):
    accepted_rounds, sender = simulate_channel(packet_count, loss, duplication, (0, max_delay), seed)
    assert accepted_rounds == sorted(set(accepted_rounds))
    assert accepted_rounds[-1] == packet_count
    assert sender.is_idle


def test_lossless_link_has_no_retries_after_the_first_rtt_sample():
    assert simulate_channel(50, 0, 0, (0.01, 0.01))[1].retry_count == 0
    assert simulate_channel(50, 0, 0, (0.135, 0.135))[1].retry_count <= 1
