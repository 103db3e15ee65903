"""Every bundled example on every runtime, and every command, at a base size and at ten times that size."""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress

from measure import ISOLATION_PREFIX, RAY_OFFLINE_ENV, SQUALL_COMMAND, Row, time_command

from squall.config.example_registry import list_example_paths
from squall.planning.loader import load_plan
from squall.planning.schema_negotiation import negotiate_locally
from squall.simulation.event_driven import Simulation
from squall_core.errors import BadInput

ROUND_COUNTS = {"a3c": 2, "thesis": 4, "wireless": 1, "lunar-lander": 2, "cartpole": 2, "ota": 2, "pong-states": 20}
DEFAULT_ROUND_COUNT = 50
MAX_TIME_RATIO = 20
"""The target for ten times the size. It is above 10, because the graph gets denser as agents are added."""
MAX_LAUNCHED_AGENTS = 20
"""Examples with more agents run only in the simulator."""


def build_output_option() -> str:
    """Return an `--out` option that names a new directory."""
    return f"--out={uuid.uuid4().hex}"


def time_simulated_example(example: str, overrides: list[str]) -> float:
    """Return the CPU seconds to load and simulate `example`."""
    started_at = time.process_time()
    plan = negotiate_locally(load_plan(example, overrides))
    assert Simulation(plan, lambda record: None).run().status_name == "finished"
    return time.process_time() - started_at


def time_launched_example(runtime: str, example: str, overrides: list[str]) -> float:
    """Return the wall-clock seconds of `squall run EXAMPLE --on RUNTIME`."""
    command = [*SQUALL_COMMAND, "run", example, *overrides, f"--on={runtime}", build_output_option()]
    return time_command([*ISOLATION_PREFIX * (runtime == "ray"), *command], **RAY_OFFLINE_ENV)


def benchmark_examples() -> Iterator[Row]:
    built_extras = set()
    for example in list_example_paths():
        round_count = ROUND_COUNTS.get(example, DEFAULT_ROUND_COUNT)
        overrides = ["learner.practice=null"] * (example in ("a3c", "thesis")) + [f"stop={{rounds: {round_count}}}"]
        plan = load_plan(example, overrides)
        agent_count, extras = plan.task.agents, frozenset(plan.extras)
        runtimes = ("local", "docker", "ray") if agent_count <= MAX_LAUNCHED_AGENTS else ()
        # Warm-up runs keep the image build and the imports out of the measurements.
        if runtimes and extras not in built_extras:
            time_launched_example("docker", example, overrides)
            built_extras.add(extras)
        time_simulated_example(example, [*overrides, "stop.rounds=1", *["agents=2"] * (not runtimes)])
        base_seconds = time_simulated_example(example, overrides)
        scaled_seconds = {"rounds": time_simulated_example(example, [*overrides, f"stop.rounds={10 * round_count}"])}
        with suppress(BadInput):  # The task may have a fixed number of agents.
            scaled_seconds["agents"] = time_simulated_example(example, [*overrides, f"agents={10 * agent_count}"])
        ratios = {dimension: seconds / base_seconds for dimension, seconds in scaled_seconds.items()}
        launched_seconds = [time_launched_example(runtime, example, overrides) for runtime in runtimes]
        yield Row(
            f"`{example}`, {agent_count} agents, {round_count} round{'s' * (round_count > 1)}",
            f"{base_seconds:.2g} s",
            ", ".join(f"{seconds:.0f} s" for seconds in launched_seconds),
            ", ".join(f"{ratio:.1f}x for the {dimension}" for dimension, ratio in ratios.items()),
            max(ratios.values()) < MAX_TIME_RATIO,
        )


def time_subcommands(agent_count: int) -> dict[str, float]:
    """Return the wall-clock seconds of each subcommand on `microgrid`."""
    run_directory, experiment = uuid.uuid4().hex, ["microgrid", f"agents={agent_count}"]
    arguments_by_name = {
        "check": experiment,
        "certs": [*experiment, build_output_option()],
        "compose": experiment,
        "run": [*experiment, "stop.steps=6400", f"--out={run_directory}"],
        "resume": [run_directory, "stop.steps=12800"],
        "eval": [run_directory],
        "report": [run_directory],
        "sweep": [*experiment, "stop.steps=6400", "--seeds=2", build_output_option()],
        "examples": [],
        "schema": [],
    }
    return {name: time_command([*SQUALL_COMMAND, name, *arguments]) for name, arguments in arguments_by_name.items()}


def benchmark_commands() -> Iterator[Row]:
    base_times, scaled_times = time_subcommands(6), time_subcommands(60)
    for name, seconds in base_times.items():
        ratio = scaled_times[name] / seconds
        yield Row(
            f"`squall {name}`",
            f"{seconds:.2g} s",
            f"60 agents: {scaled_times[name]:.2g} s",
            f"{ratio:.1f}x",
            ratio < 10,
        )
