"""Push-sum gossip: conservation of mass, consensus on the mean, and the built-in graphs."""

import networkx
import numpy as np
import pytest
from hypothesis import given, strategies as st

from simulation import simulate
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall_core.interfaces.learner import Update
from squall_core.node.base import Message
from squall_core.node.names import parse_agent_index
from squall_protos.wire_pb2 import Share


def start_exchanges(agent_count, **exchange_keys):
    """Return the started exchange of every agent of an `average` task."""
    plan = load_plan({"agents": agent_count, "task": "average", "exchange": exchange_keys})
    exchanges = [build_node(plan, name)._exchange for name in plan.topology.agents]
    for exchange in exchanges:
        exchange.on_start(0)
    return exchanges


def push_mass(exchange):
    """Apply an empty update to `exchange`, and return the messages that it sends."""
    return [effect for effect in exchange.on_update(0, Update()) if isinstance(effect, Message)]


def compute_consensus_error(run):
    """Return the maximum absolute difference between an agent's estimate and the mean of the initial vectors."""
    task = run.plan.task
    true_mean = np.mean([task.vector(agent) for agent in range(task.agents)], 0, float)
    return np.abs(run.model["values"] - true_mean).max()


@given(
    st.integers(2, 7),
    st.sampled_from(["ring", "exponential", "random"]),
    st.lists(st.tuples(st.sampled_from(["push", "deliver", "duplicate", "drop"]), st.integers(0, 99))),
)
def test_total_mass_is_conserved_under_loss_duplication_and_reordering(agent_count, graph, events):
    exchanges, in_flight = start_exchanges(agent_count, graph=graph), []
    initial_mass = sum(exchange.mass for exchange in exchanges)
    for event, index in events:
        if event == "push":
            in_flight += push_mass(exchanges[index % agent_count])
        elif in_flight:
            message = in_flight[index % len(in_flight)]
            if event != "drop":
                exchanges[parse_agent_index(message.receiver)].on_message(0, message)
            if event != "duplicate":
                in_flight.remove(message)
    edge_mass = sum(
        exchanges[sender].pushed - absorbed for exchange in exchanges for sender, absorbed in exchange.absorbed.items()
    )
    np.testing.assert_allclose(sum(exchange.mass for exchange in exchanges) + edge_mass, initial_mass, atol=1e-9)


@pytest.mark.parametrize(
    "mass",
    [np.full(11, np.nan), np.full(11, np.inf), np.ones(10), -np.ones(11)],
    ids=["nan", "infinite", "wrong length", "negative weight"],
)
def test_invalid_gossip_message_is_counted_and_ignored(mass):
    exchange = start_exchanges(2)[1]
    initial_mass = exchange.mass.copy()
    exchange.on_message(0, Message("agent-0", "agent-1", Share(sequence=1), mass.tobytes()))
    np.testing.assert_array_equal(exchange.mass, initial_mass)
    assert exchange.metrics()["refused_shares"] == 1


@pytest.mark.parametrize(
    "overrides",
    [
        ["network.loss=70%", "stop.rounds=600"],
        ["network.loss=0", "network.delay=0"],
        ["exchange.graph=ring", "stop.rounds=1500"],
        ["exchange.form=synchronous", "stop.rounds=100"],
        ["agents=3", "exchange.edges=[[0,1],[1,2],[2,0],[0,2]]", "speeds=[1,1,0.0625]", "stop.rounds=3000"],
        ["exchange.local_steps=3", "stop.rounds=600"],
    ],
)
def test_all_agents_converge_to_the_true_mean(overrides):
    run = simulate("average", *overrides)
    assert run.summary["status"] == "finished"
    assert compute_consensus_error(run) < 1e-7


@pytest.mark.parametrize("override", ["exchange.form=printed", "exchange.kind=none", "network.loss=100%"])
def test_estimates_are_biased_without_running_totals_or_without_messages(override):
    assert compute_consensus_error(simulate("average", override)) > 0.01


def test_synchronous_form_times_out_on_a_link_with_total_loss():
    summary = simulate("average", "exchange.form=synchronous", "network.links=[{from: 0, to: 1, loss: 100%}]").summary
    assert summary["status"] == "failed"
    assert "timed out after 300 s waiting for a gossip message" in summary["reason"]


def test_synchronous_form_applies_a_power_of_a_doubly_stochastic_matrix():
    exchanges = start_exchanges(5, form="synchronous", graph="ring")
    initial_values = np.array([exchange.values() for exchange in exchanges])
    for _ in range(3):
        for message in [message for exchange in exchanges for message in push_mass(exchange)]:
            exchanges[parse_agent_index(message.receiver)].on_message(0, message)
        for exchange in exchanges:
            exchange.on_timer(0, None)
    mixing_matrix = (np.eye(5) + np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)) / 3
    expected = np.linalg.matrix_power(mixing_matrix, 3) @ initial_values
    np.testing.assert_allclose([exchange.values() for exchange in exchanges], expected)


@given(st.integers(3, 20), st.sampled_from(["exponential", "random", "complete"]), st.integers(0, 99))
def test_built_in_graphs_stay_strongly_connected_after_removing_any_agent(agent_count, graph_name, seed):
    plan = load_plan({"seed": seed, "agents": agent_count, "task": "average", "exchange": {"graph": graph_name}})
    graph = networkx.DiGraph(plan.topology.graph.edges)
    assert all(networkx.is_strongly_connected(graph.subgraph(set(graph) - {agent})) for agent in range(agent_count))
