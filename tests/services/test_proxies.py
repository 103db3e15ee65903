"""The proxy node, and the division of links among several proxies."""

import numpy as np
import pytest

from simulation import simulate
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.node.base import Message, SetTimer
from squall_protos.wire_pb2 import Share


def build_proxy(**network):
    return build_node(load_plan({"agents": 2, "task": "average", "network": network}), "proxy")


def send_messages(proxy, sender, receiver, count):
    """Send `count` messages at time 0, and return their arrival times."""
    effects = [effect for _ in range(count) for effect in proxy.on_message(0.0, Message(sender, receiver, Share()))]
    return [effect.at for effect in effects if isinstance(effect, SetTimer)]


def test_delays_of_simultaneous_messages_do_not_accumulate():
    assert send_messages(build_proxy(delay="100ms"), "agent-0", "agent-1", 100) == [0.1] * 100


def test_link_override_applies_in_one_direction_from_the_first_message():
    proxy = build_proxy(links=[{"from": 0, "to": 1, "delay": "60ms"}])
    assert send_messages(proxy, "agent-0", "agent-1", 1) == [0.06]
    assert send_messages(proxy, "agent-1", "agent-0", 1) == [0.0]


def test_message_without_an_edge_in_the_graph_is_dropped():
    plan = load_plan("average", ["exchange.graph=ring", "network.loss=0"])
    assert send_messages(build_node(plan, "proxy"), "agent-1", "agent-0", 1) == []


def test_summary_reports_message_counts_bytes_and_delays():
    summary = simulate("average").summary
    messages = summary["messages"]
    assert messages["sent"] == messages["delivered"] + messages["dropped"]
    assert messages["dropped"] / messages["sent"] == pytest.approx(0.3, abs=0.03)
    assert messages["bytes"] / messages["sent"] == pytest.approx(11 * 8, abs=6)
    assert np.mean([link["mean_delay_seconds"] for link in summary["links"]]) == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("exchange", ["push-sum", "rounds"])
def test_results_are_independent_of_the_proxy_count(exchange):
    overrides = f"exchange.kind={exchange}", "stop.rounds=30", "network.radio.power=1mW"
    single, sharded = simulate("average", *overrides), simulate("average", *overrides, "network.proxies=3")
    assert sharded.checkpoints.keys() - single.checkpoints.keys() == {"proxy-1", "proxy-2"}
    assert (sharded.summary["score"], sharded.summary["links"]) == (single.summary["score"], single.summary["links"])
    assert sharded.summary["energy"] == pytest.approx(single.summary["energy"])


def test_proxy_crash_affects_only_its_links():
    run = simulate("average", "agents=4", "network={proxies: 2}", "faults=[{at: 1s, crash: proxy-1}]")
    assert {link["from"] for link in run.summary["links"] if link["sent"] > 150} == {0, 2}
