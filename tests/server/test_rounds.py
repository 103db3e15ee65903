"""The server of `exchange: rounds`, with a digital uplink."""

import itertools

import numpy as np
import pytest

from fake_workers import FakeWorkers
from simulation import simulate

AVERAGE = {"agents": 3, "task": {"kind": "average", "size": 4}, "exchange": {"kind": "rounds"}}
DELTAS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def apply_uploads(uploads, *overrides):
    """Send `uploads` of (agent, delta[, weight]) to a new server. Return its model's delta and its metrics.

    Each later upload of an agent is a duplicate of its first packet.
    """
    workers, message_by_agent = FakeWorkers(AVERAGE, *overrides), {}
    before = workers.get_parameters()
    for agent, *upload in uploads:
        workers.deliver(message_by_agent.setdefault(agent, workers.build_message(agent, *upload)))
    return workers.get_parameters() - before, workers.get_metrics()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_round_applies_the_weighted_mean_in_any_order_and_ignores_duplicates(order):
    weights = [1.0, 10.0, 3.0]
    uploads = [(agent, DELTAS[agent], weights[agent]) for agent in order]
    model_delta, metrics = apply_uploads([uploads[0], *uploads, *uploads])
    np.testing.assert_allclose(model_delta, np.average(DELTAS, 0, weights), atol=1e-6)
    assert metrics["rounds"] == 1


@pytest.mark.parametrize(
    ("delta", "weight"),
    [([0, np.nan, 0, 0], 1), ([np.inf] * 4, 1), ([1, 2], 1), ([1] * 4, -1), ([1] * 4, np.nan)],
    ids=["nan-delta", "infinite-delta", "wrong-size", "negative-weight", "nan-weight"],
)
def test_invalid_update_is_rejected_and_counted(delta, weight):
    model_delta, metrics = apply_uploads([(0, DELTAS[0]), (1, delta, weight), (2, DELTAS[2])])
    np.testing.assert_allclose(model_delta, DELTAS[[0, 2]].mean(0), atol=1e-6)
    assert metrics["rejected_updates"] == 1


def test_round_with_zero_total_weight_keeps_the_model_and_counts_as_empty():
    model_delta, metrics = apply_uploads([(agent, DELTAS[agent], 0) for agent in range(3)])
    assert not model_delta.any()
    assert (metrics["rounds"], metrics["empty_rounds"]) == (1, 1)


def test_update_for_a_closed_round_is_discarded():
    workers = FakeWorkers(AVERAGE)
    before = workers.get_parameters()
    timely_messages = [workers.build_message(agent, np.zeros(4)) for agent in range(3)]
    late_messages = [workers.build_message(agent, DELTAS[0]) for agent in range(3)]
    for message in timely_messages + late_messages:
        workers.deliver(message)
    np.testing.assert_array_equal(workers.get_parameters(), before)
    assert workers.get_metrics()["late_updates"] == 3


def test_server_optimizer_is_applied():
    uploads = [(agent, DELTAS[agent]) for agent in range(3)]
    model_delta, _ = apply_uploads(uploads, "exchange.server_optimizer=adam", "exchange.server_learning_rate=0.25")
    np.testing.assert_allclose(model_delta, 0.25 * np.sign(DELTAS.mean(0)), atol=1e-4)


@pytest.mark.parametrize("loss", ["0%", "30%", "70%"])
def test_rounds_aggregate_each_update_once_despite_packet_loss(loss):
    run = simulate("average", "exchange={kind: rounds, local_steps: 2}", f"network.loss={loss}", "stop.rounds=40")
    assert [line["round"] for line in run.rounds] == list(range(1, 41))
    assert (run.summary["server"]["retries"] > 0) == (loss != "0%")
    if loss != "70%":
        assert all(line["updates"] == 8 for line in run.rounds)
        assert run.summary["steps"] == 40 * 8 * 2
        assert run.summary["score"] < 1e-6


def test_participation_samples_a_fraction_of_the_agents_per_round():
    run = simulate(AVERAGE, "agents=8", "exchange.participation=25%")
    assert {line["updates"] for line in run.rounds} == {2}
    assert 25 < min(run.summary["agents"]["rounds"]) <= max(run.summary["agents"]["rounds"]) < 75


def test_straggler_is_awaited_by_default_and_excluded_by_a_deadline():
    overrides = ["speeds=[1,1,0.01]", "stop.rounds=10"]
    assert {line["updates"] for line in simulate(AVERAGE, *overrides).rounds} == {3}
    run = simulate(AVERAGE, *overrides, "exchange.deadline=100ms")
    assert {(line["updates"], *line["missing"]) for line in run.rounds} == {(2, 2)}
    assert np.diff([0, *(line["clock_seconds"] for line in run.rounds)]).max() == pytest.approx(0.1)


def test_unreachable_agent_delays_the_run_by_only_one_deadline():
    run = simulate(AVERAGE, "network.links=[{from: server, to: 1, loss: 100%}]", "stop.rounds=20")
    assert run.summary["status"] == "finished"
    assert {(line["updates"], *line["missing"]) for line in run.rounds} == {(2, 1)}
    assert 10 < run.rounds[-1]["clock_seconds"] < 11


def test_server_times_out_if_all_agents_are_unreachable_but_not_if_they_are_slow():
    summary = simulate(AVERAGE, "network.loss=100%").summary
    assert (summary["status"], summary["reason"]) == ("failed", "server: no agent could be reached for 300 s")
    assert [line["updates"] for line in simulate(AVERAGE, "exchange.period=1h", "stop.rounds=2").rounds] == [3, 3]


def test_time_limit_ends_an_open_round():
    summary = simulate(AVERAGE, "exchange.period=1h", "stop={time: 5s}").summary
    assert (summary["status"], summary["clock_seconds"]) == ("finished", 5)
