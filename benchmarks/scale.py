"""Scaling with the number of agents, cores, containers and proxies."""

import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from measure import SQUALL_COMMAND, Row, compare_costs, format_median, measure_delivery_rate, time_command

import squall
from squall.planning.loader import load_plan
from squall.simulation.event_driven import Simulation
from squall_services.monitor.records import FinalResultRecord


def measure_event_microseconds(agent_count: int, graph: str, step_count: int = 100_000) -> float:
    """Return the simulator's CPU microseconds per event. An event is an agent's step or a message."""
    results: list[FinalResultRecord] = []
    overrides = [f"agents={agent_count}", f"exchange.graph={graph}", f"stop.rounds={step_count // agent_count}"]
    plan = load_plan("average", overrides)
    simulation = Simulation(plan, lambda record: results.append(record) if type(record) is FinalResultRecord else None)
    started_at = time.process_time()
    simulation.run()
    cpu_seconds, summary = time.process_time() - started_at, results[0].summary
    return 1e6 * cpu_seconds / (summary["steps"] + summary["messages"]["sent"])


def benchmark_events() -> Iterator[Row]:
    """Compare 1,000 agents with 10. The `random` graph has three edges per agent at any size."""
    for graph in ("random", "exponential"):
        trials = [(measure_event_microseconds(1000, graph), measure_event_microseconds(10, graph)) for _ in range(3)]
        large_times, small_times = zip(*trials, strict=True)
        ratio = statistics.median(large_times) / statistics.median(small_times)
        yield Row(
            f"Time per event, 1,000 gossiping agents, `{graph}` graph",
            format_median(large_times, "us"),
            f"10 agents: {format_median(small_times, 'us')}",
            f"{ratio:.2f}x, at most 2x",
            ratio <= 2,
        )


def time_on_cores(example: str, round_count: int, core_count: int) -> tuple[float, bytes]:
    """Return the wall-clock seconds to simulate `round_count` rounds of `example`, and the saved model's bytes."""
    run_directory = uuid.uuid4().hex
    overrides = [f"stop={{rounds: {round_count}}}", *["learner.practice=null"] * (example == "a3c")]
    command = [*SQUALL_COMMAND, "run", example, *overrides, f"--cores={core_count}", f"--out={run_directory}"]
    return time_command(command), Path(run_directory, "model.safetensors").read_bytes()


def benchmark_cores() -> Iterator[Row]:
    for example, round_count in (("lunar-lander", 30), ("a3c", 40)):
        durations: dict[int, list[float]] = {1: [], 2: []}
        models = set()
        for core_count in (1, 2) * 2:
            seconds, model = time_on_cores(example, round_count, core_count)
            durations[core_count].append(seconds)
            models.add(model)
        assert len(models) == 1, f"the model of {example} depends on the core count"
        label = f"The first rounds of `{example}`, simulated on two cores"
        yield compare_costs(label, "s", durations[2], "one core", durations[1], 1)


def benchmark_containers(agent_count: int = 50) -> Iterator[Row]:
    # Each agent steps and gossips only ten times per second, because all containers share two cores.
    overrides = [f"agents={agent_count}", "exchange.graph=random", "task.tick=100ms", "task.copies=256"]
    seconds = time_command([*SQUALL_COMMAND, "run", "microgrid", *overrides, "--on=docker", "--out=containers"])
    result, simulated_result = squall.Result.open("containers"), squall.run("microgrid", overrides=overrides)
    yield Row(
        f"`microgrid` with {agent_count} agent containers",
        f"{seconds:.0f} s, score {result.score:.3f}",
        f"the simulator's score: {simulated_result.score:.3f}",
        "finishes with no lost node",
        not result.summary["lost"],
    )


def measure_proxied_rate(proxy_count: int, period_milliseconds: float) -> float:
    """Return the gossip messages per second that `proxy_count` proxies deliver on a complete graph of 8 agents."""
    overrides = f"exchange.period={period_milliseconds}ms", f"network={{proxy: true, proxies: {proxy_count}}}"
    return measure_delivery_rate("exchange.graph=complete", *overrides)[0]


def benchmark_proxies() -> Iterator[Row]:
    """Increase the offered load on the graph's 56 links until the proxies saturate."""
    for period_milliseconds in (8, 2, 0.5):
        one_proxy_rate, two_proxy_rate = (measure_proxied_rate(count, period_milliseconds) for count in (1, 2))
        label = f"Gossip messages through one proxy, offered load {56_000 / period_milliseconds:,.0f}/s"
        yield Row(label, f"{one_proxy_rate:,.0f}/s", f"two proxies: {two_proxy_rate:,.0f}/s", "", True)
