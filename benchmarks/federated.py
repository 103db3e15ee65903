"""The parameter server compared with Flower, and end-to-end training compared with Stable-Baselines3."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from measure import (
    PEER_PYTHON,
    PEERS_DIRECTORY,
    RAY_OFFLINE_ENV,
    ROOT,
    SQUALL_COMMAND,
    TUNED_MALLOC_ENV,
    Row,
    compare_costs,
    compare_rates,
    format_median,
    measure_peak_megabytes,
    run_for_number,
    time_call,
    time_command,
)

import squall
from squall.cpu_count import count_usable_cores
from squall.planning.loader import load_plan
from squall.simulation.event_driven import Simulation
from squall_core.interfaces.learner import Shared
from squall_runtime.launchers.local_processes import allocate_addresses

FLOWER_ENV = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_LOG_LEVEL": "ERROR"}
SMALL_PARAMETER_COUNT, LARGE_PARAMETER_COUNT = 3600, 3_300_000


def compute_median_round_milliseconds(round_end_times: list[float]) -> float:
    """Return the median round duration. The first fifth of the rounds is warm-up."""
    return 1000 * float(np.median(np.diff(round_end_times[len(round_end_times) // 5 :])))


def measure_flower_rounds(worker_count: int, parameter_count: int, round_count: int) -> tuple[float, float]:
    """Return Flower's median milliseconds per round, and its server's peak RSS in megabytes."""
    host, port = allocate_addresses(["server"])["server"].split(":")
    with ExitStack() as stack:

        def start_node(role: str, *arguments: int) -> subprocess.Popen[bytes]:
            command = [PEER_PYTHON, str(PEERS_DIRECTORY / "flower_node.py"), role, port, *map(str, arguments)]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | FLOWER_ENV)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        server = start_node("server", worker_count, parameter_count, round_count)
        while server.poll() is None and socket.socket().connect_ex((host, int(port))):
            time.sleep(0.1)
        for _ in range(worker_count):
            start_node("client")
        round_end_times, peak_megabytes = json.loads(server.communicate()[0].splitlines()[-1])
    return compute_median_round_milliseconds(round_end_times), peak_megabytes


def measure_squall_rounds(
    worker_count: int, parameter_count: int, round_count: int, use_proxy: bool = False
) -> tuple[float, float]:
    """Return squall's median milliseconds per round, and its server's peak RSS in megabytes."""
    run_directory = uuid.uuid4().hex
    # `period` is the minimum duration of a local step, which would be idle time here.
    overrides = [f"agents={worker_count}", f"task.size={parameter_count}", "exchange={kind: rounds, period: 1us}"]
    overrides += [f"network={{proxy: {use_proxy}}}", f"stop.rounds={round_count}"]
    command = [*SQUALL_COMMAND, "run", "average", *overrides, "--on=local", f"--out={run_directory}"]
    peak_megabytes = measure_peak_megabytes(command, "server")
    rounds = squall.Result.open(run_directory).rounds()
    assert [row["updates"] for row in rounds] == [worker_count] * round_count
    return compute_median_round_milliseconds([row["clock_seconds"] for row in rounds]), peak_megabytes


def benchmark_rounds() -> Iterator[Row]:
    for worker_count, parameter_count, round_count, malloc_env in (
        (8, SMALL_PARAMETER_COUNT, 500, {}),
        (4, LARGE_PARAMETER_COUNT, 25, {}),
        (4, LARGE_PARAMETER_COUNT, 25, TUNED_MALLOC_ENV),
    ):
        os.environ.update(malloc_env)
        workload = worker_count, parameter_count, round_count
        trials = [
            (
                measure_squall_rounds(*workload),
                measure_squall_rounds(*workload, use_proxy=True),
                measure_flower_rounds(*workload),
            )
            for _ in range(3)
        ]
        bare_command = [sys.executable, str(ROOT / "benchmarks/bare_rounds.py"), *map(str, workload)]
        bare_times = [run_for_number(bare_command) for _ in range(3)]
        (direct_times, squall_rss), (proxied_times, _), (flower_times, flower_rss) = np.transpose(trials, (1, 2, 0))
        for name in malloc_env:
            del os.environ[name]
        label = f"Round, {worker_count} workers, {parameter_count:,} parameters{', tuned malloc' * bool(malloc_env)}"
        row = compare_costs(label, "ms", direct_times, "Flower", flower_times, 2)
        yield replace(row, bound=format_median(bare_times, "ms"))
        row = compare_costs("The same through the proxy", "ms", proxied_times, "Flower", flower_times, 1)
        yield replace(row, bound=format_median([2 * milliseconds for milliseconds in bare_times], "ms"))
        if parameter_count == LARGE_PARAMETER_COUNT and not malloc_env:
            yield compare_costs("Peak server memory", "MB", squall_rss, "Flower", flower_rss, 2)
            growth_megabytes = (measure_squall_rounds(24, parameter_count, 5)[1] - statistics.median(squall_rss)) / 20
            yield Row(
                "Server memory growth from 4 to 24 workers",
                f"{growth_megabytes:.1f} MB per worker",
                "",
                "under half the model size",
                growth_megabytes < 2 * parameter_count / 2**20,
            )


def measure_simulated_round_rate(round_count: int = 300) -> float:
    """Return the rounds per second of 100 workers in the simulator."""
    task = {"kind": "average", "size": SMALL_PARAMETER_COUNT}
    plan = load_plan({"agents": 100, "task": task, "exchange": "rounds", "stop": {"rounds": round_count}})
    return round_count / time_call(Simulation(plan, lambda record: None).run)


def benchmark_simulated_workers() -> Iterator[Row]:
    flower_command = [PEER_PYTHON, str(PEERS_DIRECTORY / "flower_simulation.py")]
    squall_rates, flower_rates = [], []
    for _ in range(3):
        squall_rates.append(measure_simulated_round_rate())
        flower_rates.append(run_for_number(flower_command, **FLOWER_ENV, **RAY_OFFLINE_ENV))
    updates, total = np.ones((100, SMALL_PARAMETER_COUNT), np.float32), np.zeros(SMALL_PARAMETER_COUNT, np.float32)
    max_rate = 100 / time_call(lambda: [np.add(total, 0.01 * update, total) for _ in range(100) for update in updates])
    label = f"Rounds of 100 simulated workers, {SMALL_PARAMETER_COUNT:,} parameters"
    yield replace(compare_rates(label, squall_rates, "Flower", flower_rates, 20), bound=f"{max_rate:,.0f}/s")


def time_squall_training(example: str, *overrides: str) -> tuple[float, squall.Result]:
    """Return the wall-clock seconds of `squall run EXAMPLE OVERRIDES`, and its result."""
    run_directory = uuid.uuid4().hex
    seconds = time_command([*SQUALL_COMMAND, "run", example, *overrides, f"--out={run_directory}"])
    return seconds, squall.Result.open(run_directory)


def estimate_min_training_seconds(example: str, step_count: int) -> float:
    """Return the time to import torch and Gymnasium, plus `step_count` steps of an untrained learner on all cores."""
    plan = load_plan(example)
    learner = plan.experiment.learner.build(plan.task, 0, 0)
    training_input, step_counts = Shared(learner.initial(), 0.0, is_from_server=True), []
    learner.improve(training_input, [])
    update_seconds = time_call(lambda: step_counts.extend(learner.improve(training_input, []).steps for _ in range(10)))
    import_seconds = time_command([sys.executable, "-c", "import torch, gymnasium"])
    return import_seconds + update_seconds * step_count / sum(step_counts) / count_usable_cores()


def compare_training(example: str, env_id: str, target_return: float) -> Row:
    squall_times, sb3_times, min_times = [], [], []
    for seed in range(3):
        seconds, result = time_squall_training(example, f"seed={seed}")
        assert (result.score or 0) >= target_return
        squall_times.append(seconds)
        min_times.append(estimate_min_training_seconds(example, result.steps))
        # A Stable-Baselines3 run that ends below `target_return` counts as if it had reached it.
        command = [PEER_PYTHON, str(PEERS_DIRECTORY / "sb3_ppo.py"), env_id, str(target_return), str(seed)]
        sb3_times.append(time_call(lambda command=command: subprocess.run(command, check=False)))
    label = f"From process start to a return of {target_return:g} on {env_id}"
    row = compare_costs(label, "s", squall_times, "Stable-Baselines3", sb3_times, 2)
    return replace(row, bound=format_median(min_times, "s"))


def benchmark_cartpole() -> Iterator[Row]:
    yield compare_training("cartpole", "CartPole-v1", 475)


def benchmark_lunar_lander() -> Iterator[Row]:
    yield compare_training("lunar-lander", "LunarLander-v3", 200)
