"""When the parameter server calls the hooks of a ServerExtension, and what it does with their results."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import squall
from fake_workers import FakeWorkers
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.node.base import Message, SetTimer
from squall_core.node.reliable_channel import ReliableChannel
from squall_protos.wire_pb2 import ClientUpdate, ReliablePacket
from squall_server.extension import ServerExtension

AVERAGE = {"agents": 2, "task": {"kind": "average", "size": 2}, "exchange": "rounds"}


class RecordingExtension(ServerExtension):
    """Appends (name, hook, *arguments) to `calls`, which several extensions may share."""

    def __init__(self, name, calls):
        super().__init__()
        self._name, self._calls = name, calls

    def on_start(self, now):
        self._calls.append((self._name, "on_start", now))
        return []

    def on_peer_message(self, now, update, payload):
        self._calls.append((self._name, "on_peer_message", update, bytes(payload)))

    def on_update(self, agent, delta):
        self._calls.append((self._name, "on_update", agent, delta.tolist()))

    def on_step(self, now, round_count, step_count):
        self._calls.append((self._name, "on_step", round_count, step_count))
        return []


@pytest.fixture
def extensions(monkeypatch):
    """The list of extensions that each server of `exchange: rounds` is built with."""
    installed, original_build_server = [], squall.Rounds.build_server

    def build_server_with_extensions(settings, context, group):
        group = replace(group, build_extensions=lambda model, log: list(installed))
        return original_build_server(settings, context, group)

    monkeypatch.setattr(squall.Rounds, "build_server", build_server_with_extensions)
    return installed


def build_server():
    return build_node(load_plan(AVERAGE), "server")


def list_requested_workers(effects):
    packets = [effect for effect in effects if isinstance(getattr(effect, "body", None), ReliablePacket)]
    return [packet.receiver for packet in packets if packet.body.HasField("train_request")]


def test_default_hooks_do_not_change_a_round(extensions):
    extensions.append(ServerExtension())
    workers = FakeWorkers(AVERAGE)
    before = workers.get_parameters()
    workers.upload(0, [1, 2])
    workers.upload(1, [3, 4])
    np.testing.assert_allclose(workers.get_parameters() - before, [2, 3], atol=1e-6)


def test_hooks_run_in_list_order_and_receive_only_accepted_updates(extensions):
    calls = []
    extensions += [RecordingExtension("first", calls), RecordingExtension("second", calls)]
    workers = FakeWorkers(AVERAGE)
    workers.upload(1, [1, 2])
    workers.upload(0, [np.nan, 0])
    expected_hooks = [("on_start", 0.0), ("on_update", 1, [1, 2]), ("on_step", 1, 0)]
    assert calls == [(name, *hook) for hook in expected_hooks for name in ("first", "second")]


def test_server_returns_the_effects_of_on_start_and_on_step(extensions):
    start_effect, step_effect = SetTimer(1.0, "start"), SetTimer(2.0, "step")
    extensions.append(extension := ServerExtension())
    extension.on_start, extension.on_step = (
        mock.Mock(return_value=[start_effect]),
        mock.Mock(return_value=[step_effect]),
    )
    assert start_effect in build_server().on_start(0.0)

    workers = FakeWorkers(AVERAGE)
    assert step_effect not in workers.server.on_message(0.0, workers.build_message(0, [1, 2]))
    assert step_effect in workers.server.on_message(0.0, workers.build_message(1, [1, 2]))


def test_workers_start_at_the_latest_start_deadline(extensions):
    for deadline in (7.0, 3.0):
        extensions.append(extension := ServerExtension())
        extension.get_start_deadline = lambda now, deadline=deadline: deadline if now < deadline else None
    server = build_server()
    effects = server.on_start(0.0)
    assert list_requested_workers(effects) == []
    (timer,) = [effect for effect in effects if isinstance(effect, SetTimer) and effect.at == 7]
    assert list_requested_workers(server.on_timer(timer.at, timer.token)) == ["agent-0", "agent-1"]


def test_update_on_an_extension_channel_is_delivered_once_and_not_aggregated(extensions):
    calls = []
    extensions.append(extension := RecordingExtension("owner", calls))
    extension.channels["agent-2"] = ReliableChannel("server", "agent-2")
    workers = FakeWorkers(AVERAGE)
    before = workers.get_parameters()
    update, payload = ClientUpdate(sample_weight=1, total_step_count=5), np.float32([9, 9]).tobytes()
    for _ in range(2):
        workers.deliver(Message("agent-2", "server", ReliablePacket(sequence=1, client_update=update), payload))
    assert calls[1:] == [("owner", "on_peer_message", update, payload), ("owner", "on_peer_message", None, payload)]

    for agent in range(2):
        workers.upload(agent, [1, 2])
    np.testing.assert_allclose(workers.get_parameters() - before, [1, 2], atol=1e-6)
    assert calls[-1] == ("owner", "on_step", 1, 5)


def test_resume_after_a_step_restores_counters_and_skips_on_start(extensions):
    extensions.append(extension := ServerExtension())
    extension.counters["custom_count"] = 3
    workers = FakeWorkers(AVERAGE)
    for agent in range(2):
        workers.upload(agent, [1, 2])
    assert workers.get_metrics()["custom_count"] == 3

    calls = []
    extensions[0] = resumed_extension = RecordingExtension("resumed", calls)
    resumed_extension.counters["custom_count"] = 0
    server = build_server()
    server.restore(workers.server.state())
    assert list_requested_workers(server.on_start(1.0)) == ["agent-0", "agent-1"]
    assert (resumed_extension.counters, calls) == ({"custom_count": 3}, [])
