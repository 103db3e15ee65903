"""A3C from pixels compared with its peers, and squall's Pong compared with ALE's."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import gymnasium
import numpy as np
from measure import (
    PEER_PYTHON,
    PEERS_DIRECTORY,
    ROOT,
    TUNED_MALLOC_ENV,
    Row,
    compare_rates,
    run_for_number,
    run_on_local_processes,
    time_call,
)

from squall.cpu_count import count_usable_cores
from squall.planning.loader import load_plan
from squall_core.interfaces.learner import Shared

WARM_UP_SECONDS, MEASUREMENT_SECONDS, TRIAL_COUNT, PARAMETER_COUNT = 4, 8, 2, 3_292_324
PEER_PYTHONPATH = os.pathsep.join(str(ROOT / directory) for directory in ("envs", "core", "protos"))
SAMPLE_FACTORY_PYTHON = f"{PEERS_DIRECTORY}/sample-factory/.venv/bin/python"
# Each peer's command, and the thread count at which it is fastest.
PEER_COMMANDS = {
    "Hogwild": ([PEER_PYTHON, f"{PEERS_DIRECTORY}/pixel_peers.py", "hogwild"], "2"),
    "Stable-Baselines3": ([PEER_PYTHON, f"{PEERS_DIRECTORY}/pixel_peers.py", "sb3"], "2"),
    "Sample Factory": ([SAMPLE_FACTORY_PYTHON, f"{PEERS_DIRECTORY}/sample_factory_appo.py"], "2"),
    "RLlib": ([PEER_PYTHON, f"{PEERS_DIRECTORY}/rllib_impala.py"], "2"),
    "ALE": ([PEER_PYTHON, f"{PEERS_DIRECTORY}/pixel_peers.py", "ale"], "1"),
}


def measure_peer_step_rate(peer_name: str, steps_per_update: int) -> float:
    command, thread_count = PEER_COMMANDS[peer_name]
    env = {"PYTHONPATH": PEER_PYTHONPATH, "OMP_NUM_THREADS": thread_count, "MKL_NUM_THREADS": thread_count}
    return run_for_number([*command, str(steps_per_update), str(MEASUREMENT_SECONDS)], **env, **TUNED_MALLOC_ENV)


def estimate_max_step_rate(steps_per_update: int) -> float:
    """Return an upper bound on the steps per second.

    It counts only the forward and backward matrix products of the third convolution and both heads, and the transfer
    of the parameters in bfloat16.
    """
    multiply_add_count = 3 * steps_per_update * (49 * 576 * 64 + 2 * 3136 * 512)
    matrix = np.ones((1024, 1024), np.float32)
    compute_seconds = multiply_add_count / 1024**3 * min(time_call(lambda: matrix @ matrix) for _ in range(20))
    command = [sys.executable, str(ROOT / "benchmarks/bare_rounds.py"), "4", str(PARAMETER_COUNT // 2), "25"]
    transfer_seconds = run_for_number(command, **TUNED_MALLOC_ENV) / 1000 / 4
    return steps_per_update / (compute_seconds / count_usable_cores() + transfer_seconds)


def measure_a3c_step_rate(steps_per_update: int, use_proxy: bool = False) -> float:
    """Return squall's environment steps per second on local processes."""
    env_count = min(32, steps_per_update // 4)
    overrides = [
        "learner.practice=null",
        f"task.copies={env_count}",
        f"learner.horizon={steps_per_update // env_count}",
        "exchange.batch=1",  # The server takes one optimizer step per update, as the peers do.
        "exchange.period=1ms",
        f"network={{proxy: {use_proxy}}}",
        f"stop={{time: {WARM_UP_SECONDS + MEASUREMENT_SECONDS}s}}",
    ]
    rounds = run_on_local_processes("a3c", *overrides, **TUNED_MALLOC_ENV).rounds()
    update_times = [row["clock_seconds"] for row in rounds if row["clock_seconds"] > WARM_UP_SECONDS]
    return steps_per_update / np.polyfit(np.arange(len(update_times)), update_times, 1)[0]


def benchmark_a3c() -> Iterator[Row]:
    fastest_peers = ["Hogwild", "Stable-Baselines3"]
    for steps_per_update, target_ratio, peer_names in (
        (256, 2, [*fastest_peers, "Sample Factory", "RLlib"]),
        (64, None, fastest_peers),
    ):
        trials = [
            (
                measure_a3c_step_rate(steps_per_update),
                measure_a3c_step_rate(steps_per_update, use_proxy=True),
                *(measure_peer_step_rate(peer_name, steps_per_update) for peer_name in peer_names),
            )
            for _ in range(TRIAL_COUNT)
        ]
        direct_rates, proxied_rates, *peer_rates = zip(*trials, strict=True)
        first_row, *other_rows = (
            compare_rates("The same", direct_rates, peer_name, rates, target_ratio)
            for peer_name, rates in zip(peer_names, peer_rates, strict=True)
        )
        label = f"A3C steps from pixels, {steps_per_update} per update"
        yield replace(first_row, label=label, bound=f"{estimate_max_step_rate(steps_per_update):,.0f}/s")
        yield from other_rows
        yield compare_rates("The same through the proxy", proxied_rates, "direct", direct_rates, None)


def measure_pong_step_rate(env_count: int) -> float:
    """Return the steps per second of `env_count` vectorized Pong environments under random actions."""
    envs = gymnasium.make_vec("squall/PongEasy-v0", env_count)
    actions = np.random.default_rng(0).integers(3, size=(1000, env_count))
    envs.reset(seed=0)
    return actions.size / time_call(lambda: [envs.step(batch)[1] for batch in actions])


def time_worker_update() -> float:
    """Return the median seconds that an A3C worker takes for a rollout of 256 steps and its gradient."""
    plan = load_plan({"task": "pong"})
    learner = plan.experiment.learner.build(plan.task, 0, 0)
    training_input = Shared(learner.initial(), 0.0)
    return np.median([time_call(lambda: learner.compute_gradient_update(training_input, [])) for _ in range(20)])


def benchmark_pong() -> Iterator[Row]:
    ale_rates = [measure_peer_step_rate("ALE", 0) for _ in range(TRIAL_COUNT)]
    vector_rates = [measure_pong_step_rate(32) for _ in range(TRIAL_COUNT)]
    yield compare_rates("Pong steps, a worker's 32 environments", vector_rates, "ALE", ale_rates, 10)
    single_rates = [measure_pong_step_rate(1) for _ in range(TRIAL_COUNT)]
    yield compare_rates("The same with one environment", single_rates, "ALE", ale_rates, None)
    fraction = 256 / np.median(vector_rates) / time_worker_update()
    yield Row("Fraction of a worker's time spent in Pong", f"{fraction:.1%}", "", "under 10%", fraction < 0.1)
