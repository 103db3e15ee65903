"""Partitions, cuts, crashes and pauses in the simulator."""

import tracemalloc

import numpy as np
import pytest

import squall
from simulation import simulate
from squall.planning.loader import load_plan
from squall.simulation.event_driven import Simulation

EVEN_PARTITION = "partition: [[0, 1, 2], [3, 4, 5]]"
MICROGRID_FAULTS = {
    "70-percent-loss": "network={delay: 0ms..20ms, loss: 70%}",
    # The partitions last for a third of the run.
    "partition": f"faults=[{{at: 10s, for: 10s, {EVEN_PARTITION}}}]",
    "partition-at-start": f"faults=[{{at: 0s, for: 10s, {EVEN_PARTITION}}}]",
    "uneven-partition": "faults=[{at: 3s, for: 10s, partition: [[0, 1], [2, 3, 4, 5]]}]",
    "permanent-cut": "faults=[{at: 1s, cut: [0, 1]}]",
    "agent-pause": "faults=[{at: 5s, for: 5s, pause: 2}]",
    "agent-crash": "faults=[{at: 5s, for: 5s, crash: 2}]",
    **{f"{node}-crash": f"faults=[{{at: 5s, for: 5s, crash: {node}}}]" for node in ("proxy", "monitor", "world")},
}
QUICK_FAULTS = ["70-percent-loss", "partition", "agent-crash", "world-crash"]


def list_events(run):
    """Return (node, event) for each event after `started`."""
    return [(line["node"], line["event"]) for line in run.events[1:]]


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if name in QUICK_FAULTS and seed == 1 else pytest.mark.slow)
        for name in MICROGRID_FAULTS
        for seed in range(3)
    ],
)
def test_microgrid_closes_90_percent_of_the_optimality_gap(name, seed):
    summary = simulate("microgrid", MICROGRID_FAULTS[name], f"seed={seed}").summary
    print(summary["gap_closed"])
    assert (summary["status"], summary["lost"], summary["connected"]) == ("finished", [], True)
    assert summary["gap_closed"] > 0.9


@pytest.mark.parametrize("exchange", ["rounds", pytest.param("asynchronous", marks=pytest.mark.slow)])
def test_microgrid_converges_after_a_server_restart(exchange):
    run = simulate("microgrid", f"exchange={exchange}", "faults=[{at: 5s, for: 5s, crash: server}]")
    assert list_events(run) == [("server", "lost"), ("server", "back")]
    assert run.summary["gap_closed"] > 0.9


def test_run_with_faults_is_bitwise_reproducible():
    faults = "faults=[{at: 1s, for: 1s, crash: [1, monitor]}, {at: 1.5s, for: 3s, pause: proxy}]"
    first, second = (simulate("microgrid", faults, "stop.steps=40000") for _ in range(2))
    assert first.summary == second.summary
    np.testing.assert_equal(first.model, second.model)


def test_cut_drops_one_direction_for_its_duration():
    overrides = ("network={}", "agents=2", "exchange.jitter=0", "faults=[{at: 505ms, for: 1s, cut: {from: 0, to: 1}}]")
    links = simulate("average", *overrides).summary["links"]
    assert [(link["from"], link["dropped"]) for link in links] == [(0, 100), (1, 0)]


def test_run_continues_after_a_permanent_agent_crash_and_keeps_that_agents_model():
    run = simulate("microgrid", "faults=[{at: 10s, crash: 2}]")
    weights = np.delete(run.summary["agents"]["weight"], 2)
    assert (run.summary["status"], run.summary["lost"], run.summary["connected"]) == ("finished", ["agent-2"], True)
    assert weights.sum() > 2, "the live agents must stop pushing weight to the crashed one"
    assert run.summary["disagreement"] < 0.1
    np.testing.assert_allclose(run.model["policy"][2].sum(1), 1)


def test_disconnected_graph_is_reported_in_events_summary_and_report():
    result = squall.run("average", overrides=["exchange.graph=ring", "stop={time: 15s}", "faults=[{at: 1s, crash: 3}]"])
    assert [line["event"] for line in result.events()] == ["started", "lost", "split"]
    assert "were not all connected" in str(result)
    assert "were not all connected" in result.report.read_text()


def test_agent_partitioned_from_the_server_is_reported_as_disconnected():
    faults = "faults=[{at: 1s, partition: [[0], [1, 2, server]]}]"
    run = simulate("average", "agents=3", "exchange=asynchronous", "stop={time: 20s}", faults)
    assert (list_events(run), run.summary["connected"]) == ([("", "split")], False)


@pytest.mark.parametrize(
    ("experiment", "node", "reason"),
    [
        (["average", "exchange=rounds"], "server", "the server was lost"),
        (["average", "exchange=rounds"], "proxy", "the proxy was lost"),
        (["microgrid", "stop.steps=20000"], "world", "the world was lost"),
        (["average"], "monitor", "the monitor was lost"),
    ],
    ids=["server", "proxy", "world", "monitor"],
)
def test_crash_of_a_required_node_fails_the_run_and_resume_finishes_it(experiment, node, reason, monkeypatch):
    monkeypatch.setattr("squall.runner.render_report", lambda *_: "")  # Rendering is slow, and no report is read.
    with pytest.raises(squall.RunFailed, match=reason):
        squall.run(experiment[0], out="run", overrides=[*experiment[1:], f"faults=[{{at: 1s, crash: {node}}}]"])
    assert squall.resume("run").status == "finished"


def test_crashed_worker_is_logged_as_missing_and_its_round_closes_at_the_deadline():
    exchange = "exchange={kind: rounds, period: 1s, jitter: 0, deadline: 3s}"
    run = simulate("average", "agents=3", "network={}", exchange, "stop.rounds=4", "faults=[{at: 1.5s, crash: 1}]")
    assert [(line["clock_seconds"], line["missing"]) for line in run.rounds] == [(1, []), (4, [1]), (5, [1]), (6, [1])]
    assert list_events(run) == [("agent-1", "lost")]


def test_round_that_sampled_only_a_crashed_worker_is_abandoned():
    exchange = "exchange={kind: rounds, participation: 34%, period: 200ms}"
    for crashed_agent in range(3):
        run = simulate(
            "average", "agents=3", exchange, "stop.rounds=30", f"faults=[{{at: 0.7s, crash: {crashed_agent}}}]"
        )
        assert (run.summary["status"], len(run.rounds)) == ("finished", 30)


@pytest.mark.parametrize(
    ("duration_entry", "status"), [("", "failed"), (", for: 700s", "finished")], ids=["permanent", "temporary"]
)
def test_isolated_server_times_out_only_if_the_partition_is_permanent(duration_entry, status):
    faults = f"faults=[{{at: 0.7s, partition: [[server], [0, 1, 2]]{duration_entry}}}]"
    run = simulate("average", "agents=3", "exchange={kind: asynchronous, period: 200ms}", "stop.rounds=30", faults)
    assert (run.summary["status"], list_events(run)[0]) == (status, ("", "split"))


def test_restarted_monitor_recovers_which_agents_have_finished():
    faults = "faults=[{at: 0.5s, for: 0.5s, crash: 1}, {at: 2.2s, for: 100ms, crash: monitor}]"
    summary = simulate("average", "agents=3", faults).summary
    assert (summary["status"], summary["agents"]["rounds"]) == ("finished", [200] * 3)


def test_server_checkpoints_its_last_round_before_the_final_request():
    overrides = "exchange={kind: rounds, period: 1s, jitter: 0}", "network={delay: 50ms}", "stop.rounds=5"
    summary = simulate("average", *overrides, "faults=[{at: 5.52s, for: 1s, crash: server}]").summary
    assert summary["server"]["rounds"] == 5


def test_training_continues_after_half_of_the_agents_crash():
    overrides = ("agents=4", "exchange.graph=complete", "stop.steps=64000", "faults=[{at: 0.5s, crash: [2, 3]}]")
    assert simulate("microgrid", *overrides).summary["gap_closed"] > 0.1


@pytest.mark.parametrize("link_filter", ["{from: 0}", "{to: 0}"], ids=["upload", "reply"])
def test_update_is_applied_once_if_its_upload_or_the_reply_is_lost(link_filter):
    exchange = "exchange={kind: rounds, period: 1s, jitter: 0}"
    faults = f"faults=[{{at: 1.9s, for: 2s, cut: {link_filter}}}]"
    experiment = {"task": "average", "agents": 2, "learner": "fake_learners:CountingLearnerSettings"}
    run = simulate(experiment, exchange, faults, "stop.rounds=5")
    assert run.model["values"].tolist() == [[5.0], [5.0]]
    assert [line["updates"] for line in run.rounds] == [2] * 5


@pytest.mark.slow
def test_memory_is_bounded_over_2000_rounds_with_a_dead_link_and_a_slow_receiver():
    links = [{"from": "server", "to": 0, "loss": "100%"}, {"to": 1, "rate": "100kbit/s"}]
    exchange = {"kind": "rounds", "deadline": "50ms", "period": "10ms"}
    experiment = {"task": {"kind": "average", "size": 5000}, "exchange": exchange, "network": {"links": links}}
    allocated_bytes = []
    tracemalloc.start()
    try:
        plan = load_plan(experiment, ["stop.rounds=2000"])
        Simulation(plan, lambda _: allocated_bytes.append(tracemalloc.get_traced_memory()[0])).run()
    finally:
        tracemalloc.stop()
    _, second_quarter, _, last_quarter = np.array_split(allocated_bytes, 4)
    assert np.median(last_quarter) < 1.1 * np.median(second_quarter)
