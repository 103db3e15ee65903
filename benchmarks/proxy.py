"""The proxy process's throughput and added latency, and a soak test of the nodes' memory."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import psutil
from measure import (
    PEER_PYTHON,
    PEERS_DIRECTORY,
    SQUALL_COMMAND,
    TEST_SUPPORT_DIRECTORY,
    Row,
    compare_rates,
    measure_delivery_rate,
    run_for_number,
)

sys.path.append(str(TEST_SUPPORT_DIRECTORY))
from fake_agents import send_through_real_proxy

EDGES = [[agent, (agent + hop) % 8] for agent in range(8) for hop in (1, 3)]
MPIRUN_COMMAND = (
    "mpirun -n 8 --oversubscribe --allow-run-as-root --mca btl self,vader --mca mpi_yield_when_idle 1 "
    "--mca oob_tcp_if_include lo"
)
MESSAGE_BYTES, SOAK_MINUTES = 80, 20


def measure_relay_rate(message_count: int = 150_000) -> float:
    """Return the small messages per second that the proxy relays when they are sent with no interval."""
    arrival_times = send_through_real_proxy({}, message_count, 0, MESSAGE_BYTES)[1][:, 1]
    return (len(arrival_times) - 1) / np.ptp(arrival_times)


def measure_gossip_rate() -> float:
    """Return the gossip messages per second that 8 agents exchange through the proxy. They must reach consensus."""
    overrides = ["task.size=5", f"exchange.edges={EDGES}", "exchange.period=0.5ms", "network={proxy: true}"]
    rate, result = measure_delivery_rate(*overrides)
    assert result.score < 1e-6
    return rate


def measure_added_latency(message_count: int = 1500) -> tuple[float, float]:
    """Return the median and the 99th percentile, in milliseconds, of the latency beyond a configured 20 ms."""
    interval_seconds = 0.0071
    send_times, arrivals = send_through_real_proxy({"delay": "20ms"}, message_count, interval_seconds, MESSAGE_BYTES)
    median, p99 = 1000 * np.percentile(arrivals[:, 1] - send_times[arrivals[:, 0].astype(int)] - 0.02, [50, 99])
    return median, p99


def benchmark_proxy() -> Iterator[Row]:
    grpc_command = [sys.executable, str(PEERS_DIRECTORY / "grpc_relay.py")]
    trials = [(measure_relay_rate(), run_for_number(grpc_command)) for _ in range(3)]
    squall_rates, grpc_rates = zip(*trials, strict=True)
    yield compare_rates("Small messages through the proxy", squall_rates, "plain grpcio", grpc_rates, 2)
    disropt_command = [*MPIRUN_COMMAND.split(), PEER_PYTHON, str(PEERS_DIRECTORY / "disropt_gossip.py")]
    trials = [(measure_gossip_rate(), run_for_number(disropt_command)) for _ in range(3)]
    squall_rates, disropt_rates = zip(*trials, strict=True)
    yield compare_rates("Gossip messages among 8 agents, through the proxy", squall_rates, "DISROPT", disropt_rates, 1)
    median, p99 = measure_added_latency()
    label = "Latency that the proxy adds to a 20 ms delay, 99th percentile"
    yield Row(label, f"{p99:.2f} ms (median {median:.2f})", "", "under 2 ms", p99 < 2)


def start_soak_run(exchange: str, lossy_sender: str) -> psutil.Popen:
    """Start a run with the given `exchange` section, in which messages could accumulate.

    The link from `lossy_sender` to agent 0 drops every message. Agent 1 has slow inbound links, and is paused for 9 s
    of every 10 s.
    """
    pauses = [{"at": f"{start}s", "for": "9s", "pause": 1} for start in range(5, 60 * SOAK_MINUTES - 10, 10)]
    overrides = [
        f"exchange={exchange}",
        "agents=4",
        "task.size=2000",
        f"faults={pauses}",
        f"stop={{time: {SOAK_MINUTES}min}}",
        f"network.links=[{{from: {lossy_sender}, to: 0, loss: 100%}}, {{to: 1, rate: 1Mbit/s}}]",
    ]
    command = [*SQUALL_COMMAND, "run", "average", *overrides, "--on=local"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def compute_memory_growth(samples: list[float]) -> float:
    """Return the median of the last quarter of `samples` minus the median of the second quarter."""
    quarters = np.array_split(samples, 4)
    return np.median(quarters[3]) - np.median(quarters[1])


def benchmark_memory_growth() -> Iterator[Row]:
    launchers = {
        "push-sum": start_soak_run("{kind: push-sum, period: 50ms}", "3"),
        "rounds": start_soak_run("{kind: rounds, period: 50ms, deadline: 200ms}", "server"),
    }
    megabyte_samples = {kind: defaultdict(list) for kind in launchers}
    while any(launcher.poll() is None for launcher in launchers.values()):
        time.sleep(5)
        for kind, launcher in launchers.items():
            with suppress(psutil.Error, IndexError):
                for node in launcher.children():
                    # Count only private pages. The kernel may reclaim shared pages, which would hide growth.
                    memory, role = node.memory_info(), node.cmdline()[4]
                    megabyte_samples[kind][node.pid, role].append((memory.rss - memory.shared) / 2**20)
    for kind, launcher in launchers.items():
        growth, role = max(
            (compute_memory_growth(samples), role) for (_, role), samples in megabyte_samples[kind].items()
        )
        label = f"Largest memory growth of a node in the second half of a {SOAK_MINUTES}-minute soak test, `{kind}`"
        yield Row(label, f"{growth:.1f} MB ({role})", "", "under 2 MB", growth < 2 and not launcher.returncode)
