"""Deterministic simulation testing of the exchanges.

A seed determines a graph, an exchange, link settings and faults. The fuzzer checks invariants at every event, restores
the links after FAULT_PHASE_SECONDS, and then requires convergence.

    python tests/support/fault_fuzzer.py 17        replays one seed, and prints its experiment
    python tests/support/fault_fuzzer.py 0 2000    runs a range of seeds
"""

import math
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import networkx
import numpy as np

from squall.config.yaml_io import to_yaml
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings
from squall.simulation.event_driven import Simulation
from squall_agent.node import Agent
from squall_core.node.names import PROXY, SERVER, format_agent_name
from squall_protos.wire_pb2 import ReliablePacket
from squall_services.monitor.records import FinalResultRecord, LogLines
from squall_services.proxy.impairments import Route
from squall_services.proxy.link import Link
from squall_services.proxy.settings import LinkSettings

FAULT_PHASE_SECONDS, RUN_SECONDS, PERIOD_SECONDS = 10, 48, 0.1
EXCHANGES = ["push-sum"] * 4 + ["rounds", "over-the-air", "asynchronous"]


def sample_link(rng, trace_directory):
    """Return random link settings. If they have a bandwidth trace, write it to `trace_directory`."""
    link = {"delay": f"0ms..{rng.choice([1, 20, 300])}ms"}
    impairments = {
        "loss": f"{rng.choice([5, 30, 70])}%",
        "duplicate": f"{rng.choice([5, 50])}%",
        "reorder": "30%",
        "jitter": f"{rng.choice([5, 100])}ms",
        "distribution": rng.choice(["normal", "exponential", "lognormal", "pareto"]),
        "queue": rng.choice(["200B", "2kB"]),
    }
    link |= {key: value for key, value in impairments.items() if rng.random() < 0.5}
    if "loss" in link and rng.random() < 0.5:
        link["burst"] = rng.choice([3, 20])
    if (rate_model := rng.integers(5)) == 0:
        link["rate"] = f"{rng.choice([4, 100])}kbit/s"
    elif rate_model == 1:
        trace_path = trace_directory / f"{rng.integers(2**32)}.trace"
        np.savetxt(trace_path, np.sort(rng.integers(1, 900, 6)), "%d")
        link["trace"] = str(trace_path)
    elif rate_model == 2:
        link["radio"] = {"power": "1mW", "distance": "100m..900m"}
        if rng.random() < 0.5:
            link["rate"] = "fading"
    return link


def sample_faults(rng, plan):
    """Return random faults. At most one is permanent: an agent or a link whose loss keeps the graph connected."""
    topology, faults = plan.topology, []
    graph_nodes = [*topology.agents, *[SERVER] * topology.graph.has_server]
    edges = [list(map(format_agent_name, edge)) for edge in topology.graph.edges]
    for node in rng.permutation(topology.nodes)[: rng.integers(4)]:
        faults.append({rng.choice(["crash", "crash", "pause"]): node})
    for _ in range(rng.integers(3)):
        shuffled, size = rng.permutation(graph_nodes).tolist(), rng.integers(1, len(graph_nodes))
        faults.append(
            {"partition": [shuffled[:size], shuffled[size:]]} if rng.random() < 0.5 else {"cut": rng.choice(edges)}
        )
    for fault in faults:
        start_ms = rng.integers(FAULT_PHASE_SECONDS * 800)
        duration_ms = rng.integers(1, rng.choice([1000, FAULT_PHASE_SECONDS * 1000 - start_ms]))
        fault |= {"at": f"{start_ms}ms", "for": f"{duration_ms}ms"}

    remaining_graph = networkx.DiGraph(edges)
    affected_nodes = {fault.get("crash") or fault.get("pause") for fault in faults}
    unaffected_agents = [name for name in topology.agents if name not in affected_nodes]
    if (selector := rng.random()) < 0.2 and unaffected_agents:
        permanent_fault = {"crash": str(rng.choice(unaffected_agents))}
        remaining_graph.remove_node(permanent_fault["crash"])
    elif selector < 0.4:
        permanent_fault = {"cut": rng.choice(edges).tolist()}
        remaining_graph.remove_edge(*permanent_fault["cut"])
    else:
        return faults
    permanent_fault["at"] = f"{rng.integers(FAULT_PHASE_SECONDS * 1000)}ms"
    return [*faults, permanent_fault] if networkx.is_strongly_connected(remaining_graph) else faults


def sample_experiment(seed, trace_directory):
    rng = np.random.default_rng(seed)
    agent_count, kind = int(rng.integers(2, 7)), rng.choice(EXCHANGES)
    exchange = {
        "push-sum": {"kind": kind, "graph": rng.choice(["ring", "exponential", "random", "complete"])},
        "rounds": {"kind": kind, "deadline": f"{rng.choice([1, 3])}s"},
        "over-the-air": {
            "kind": "rounds",
            "deadline": "2s",
            "air": {"threshold": 0, "form": rng.choice(["superposition", "orthogonal"])},
        },
        "asynchronous": {"kind": kind, "batch": rng.integers(1, 4), "max_staleness": 1000},
    }[kind] | {"period": f"{PERIOD_SECONDS}s", "gaps": rng.choice(["uniform", "uniform", "exponential", "pareto"])}
    experiment = {"seed": seed, "agents": agent_count, "task": {"kind": "average", "size": 2}, "exchange": exchange}
    experiment |= {"speeds": rng.choice([1, 1, 1, 0.5], agent_count), "stop": {"time": f"{RUN_SECONDS}s"}}
    network = sample_link(rng, trace_directory)
    if kind == "over-the-air":  # A high transmit power makes the noise in the analog mean negligible.
        network = {key: value for key, value in network.items() if value != "fading"} | {"radio": {"power": "1e9W"}}
    elif rng.random() < 0.5:
        override = {"from": rng.integers(agent_count), "loss": "10%", "burst": 3}
        network["links"] = [override | sample_link(rng, trace_directory)]
    experiment["network"] = network
    return experiment | {"faults": sample_faults(rng, load_plan(experiment))}


def call_after(instance, method_name, callback):
    """Wrap a method of `instance`, so that `callback(result, *args, **kwargs)` runs after each call."""
    method = getattr(instance, method_name)

    def call_with_callback(*args, **kwargs):
        result = method(*args, **kwargs)
        callback(result, *args, **kwargs)
        return result

    setattr(instance, method_name, call_with_callback)


class _PushSumState(NamedTuple):
    """References to an agent's arrays. Push-sum updates them in place until the agent enters another epoch."""

    mass: np.ndarray
    pushed: np.ndarray
    absorbed: dict[int, np.ndarray]
    receivers: list[int]


@dataclass
class _Epoch:
    initial_mass: Any = 0
    """The sum of the masses with which the agents entered the epoch."""
    state_by_agent: dict[int, _PushSumState] = field(default_factory=dict)


class InvariantChecker:
    """Wraps the methods of nodes, and checks invariants against state that it tracks independently."""

    def __init__(self, plan):
        self._plan, self._epochs = plan, {}
        self.first_violation = None

    def instrument(self, node):
        if node.name == PROXY:
            self._instrument_proxy(node)
        elif node.name == SERVER:
            self._instrument_server(node)
        elif isinstance(node, Agent) and not self._plan.topology.graph.has_server:
            self._instrument_gossip(node)

    def require(self, condition, message):
        """Assert `condition`. The simulator catches a node's exceptions, so the first `message` is also stored."""
        if not condition and self.first_violation is None:
            self.first_violation = message
        assert condition, message

    def _instrument_gossip(self, node):
        """Check that the initial mass of an epoch equals the mass at the agents plus the mass in flight."""
        exchange = node._exchange

        def get_state():
            return _PushSumState(exchange.mass, exchange.pushed, exchange.absorbed, exchange.receivers)

        def record_epoch_entry(*_):
            epoch = self._epochs.setdefault(exchange.epoch, _Epoch())
            if exchange.seat.agent not in epoch.state_by_agent:
                epoch.initial_mass = epoch.initial_mass + exchange.mass
                epoch.state_by_agent[exchange.seat.agent] = get_state()

        def check_mass(*_):
            epoch = self._epochs[exchange.epoch]
            states, total_mass = epoch.state_by_agent, 0
            states[exchange.seat.agent] = get_state()
            for sender, state in states.items():
                in_flight = [
                    state.pushed - (states[receiver].absorbed[sender] if receiver in states else 0)
                    for receiver in state.receivers
                ]
                self.require(
                    all(mass[-1] >= 0 for mass in in_flight), "mass is not conserved: more was absorbed than pushed"
                )
                total_mass = total_mass + state.mass + sum(in_flight)
            self.require(np.abs(total_mass - epoch.initial_mass).max() < 1e-7, f"mass is not conserved at {node.name}")
            self.require(exchange.mass[-1] > 0.09, f"the push-sum weight of {node.name} is below its floor")

        record_epoch_entry()
        call_after(exchange, "_enter_epoch", record_epoch_entry)
        call_after(exchange, "on_update", check_mass)

    def _instrument_server(self, node):
        """Check that each update is added at most once, and responds to a request of this server instance."""
        added_counts, request_sequences, last_packet = Counter(), {}, None
        handle_message = node.on_message

        def on_message(now, message):
            nonlocal last_packet
            last_packet = message.body
            return handle_message(now, message)

        def record_requests(effects, *_):
            for effect in effects:
                if isinstance(getattr(effect, "body", None), ReliablePacket) and effect.body.HasField("train_request"):
                    request_sequences.setdefault(effect.receiver, set()).add(effect.body.sequence)

        def check_update(is_added, sender, *_):
            sequence = last_packet.ack_sequence
            added_counts[sender, sequence] += is_added
            self.require(added_counts[sender, sequence] <= 1, f"an update of {sender} was added twice")
            self.require(sequence in request_sequences[sender], f"an update of {sender} matches no request")

        def check_step(*_, **_log_fields):
            self.require(np.isfinite(node._model.parameters).all(), "the server's parameters are not finite")
            self.require(len(node.log) < 1000, "the server's log has 1,000 or more unreported lines")

        node.on_message = on_message
        call_after(node, "_send_model", record_requests)
        call_after(node, "_validate_and_add", check_update)
        call_after(node, "_step_model", check_step)

    def _instrument_proxy(self, node):
        """Check that the queues are bounded. After the fault phase, also remove all impairments except the cuts."""
        handle_message, plan, are_links_restored = node.on_message, self._plan, False

        def on_message(now, message):
            nonlocal are_links_restored
            if now >= FAULT_PHASE_SECONDS and not are_links_restored:
                are_links_restored = True
                for edge in plan.links:
                    endpoints = tuple(map(format_agent_name, edge))
                    route = Route(LinkSettings(delay="5ms"), edge, 0, plan.cut_windows.get(edge, ()))
                    _, counts = node._links[endpoints]
                    node._links[endpoints] = Link(route), counts
            self.require(node._bytes_in_flight < 1200 * 400 * len(plan.links), "the proxy's queues exceed their bound")
            return handle_message(now, message)

        node.on_message = on_message


class FaultFuzzer(Simulation):
    """A simulation whose nodes, including restarted ones, are instrumented by `checker`."""

    def __init__(self, plan, on_record):
        super().__init__(plan, on_record)
        self.checker = InvariantChecker(plan)
        for node in self.simulator.running.values():
            self._limit_intervals(node)
            self.checker.instrument(node)
        # Restoring an agent builds its exchange, which binds `_sample_interval`. So the limit must be in place earlier.
        call_after(self._factory, "build", lambda node, *_: self._limit_intervals(node))

    def _restart_node(self, name):
        node = super()._restart_node(name)
        self.checker.instrument(node)
        return node

    def _limit_intervals(self, node):
        """End heavy-tailed update intervals with the fault phase, because a long interval acts like a pause."""
        if isinstance(node, Agent):
            sample_interval = node._sample_interval
            node._sample_interval = lambda: min(
                sample_interval(), max(FAULT_PHASE_SECONDS - self.simulator.now, 0) + 5 * PERIOD_SECONDS
            )


def run_seed(seed):
    """Run the experiment of `seed`. On failure, raise AssertionError with the command that replays it."""
    with tempfile.TemporaryDirectory() as trace_directory:
        plan, records = load_plan(sample_experiment(seed, Path(trace_directory))), []
        fuzzer = FaultFuzzer(plan, records.append)
        finish = fuzzer.run()
    failure = (
        fuzzer.checker.first_violation or finish.reason or find_convergence_failure(plan, records, fuzzer.simulator)
    )
    assert not failure, f"{failure}. Replay it with: python tests/support/fault_fuzzer.py {seed}"


def find_convergence_failure(plan, records, simulator):
    """Return a description of how the run failed to converge, or an empty string."""
    result = next(record for record in records if isinstance(record, FinalResultRecord))
    status, lost_nodes, is_connected = (result.summary[key] for key in ("status", "lost", "connected"))
    dead_nodes = [downtime.node for downtime in plan.downtimes if downtime.end == math.inf]
    if (status, lost_nodes, is_connected) != ("finished", dead_nodes, True):
        return f"the run ended with status={status}, lost={lost_nodes} and connected={is_connected}"
    if (event_count := len(simulator._future_events)) > 200 * len(plan.links):
        return f"{event_count} timers are still pending"

    live_agents = [agent for agent in range(plan.task.agents) if format_agent_name(agent) not in dead_nodes]
    inputs = np.array([plan.task.vector(agent) for agent in live_agents], float)
    error = np.abs(result.model["values"][live_agents] - inputs.mean(0)).max()
    if plan.experiment.exchange.kind != "asynchronous":
        return f"the estimates are {error:.2g} from the mean of the inputs" if error > 1e-4 else ""
    # With a constant learning rate the model keeps moving among the inputs, so require participation and a loose bound.
    logs = [record for record in records if isinstance(record, LogLines) and record.log == "rounds"]
    recent_lines = [line for log in logs for line in log.lines if line["clock_seconds"] > RUN_SECONDS - 5]
    active_agents = {agent for line in recent_lines for agent in line["agents"]}
    if active_agents != set(live_agents):
        return f"agents {sorted(active_agents)} contributed in the last 5 s; expected {live_agents}"
    max_error = 2 * np.ptp(inputs, axis=0).max() + 1e-4
    return "" if error < max_error else f"the model's error is {error:.2g}; expected less than {max_error:.2g}"


def main(first_seed, end_seed=None):
    """Run the seeds in range(first_seed, end_seed), or only `first_seed`. Return the exit code."""
    if end_seed is None:
        end_seed = first_seed + 1
        with tempfile.TemporaryDirectory() as trace_directory:
            print(to_yaml(dump_settings(load_plan(sample_experiment(first_seed, Path(trace_directory))))))
    failure_count = 0
    for seed in range(first_seed, end_seed):
        try:
            run_seed(seed)
        except AssertionError as error:
            failure_count += 1
            print(error, flush=True)
    print(f"{failure_count} failed")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
