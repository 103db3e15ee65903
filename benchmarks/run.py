"""Run the benchmarks of squall and its peers, and write the results into docs/performance.md.

With no names, run all benchmarks.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import docker_startup
import examples_and_commands
import federated
import games
import gossip
import large_table
import pixels
import plugins
import proxy
import scale
import split_model
import sweeps
from measure import ISOLATION_PREFIX, ROOT

PERFORMANCE_PAGE = ROOT / "docs/performance.md"
# These run peers, so they run without network access.
ISOLATED_BENCHMARKS = {
    "rounds": federated.benchmark_rounds,
    "cartpole": federated.benchmark_cartpole,
    "lander": federated.benchmark_lunar_lander,
    "many": federated.benchmark_simulated_workers,
    "pixels": pixels.benchmark_a3c,
    "pong": pixels.benchmark_pong,
    "proxy": proxy.benchmark_proxy,
}
BENCHMARKS = ISOLATED_BENCHMARKS | {
    "simulator": gossip.benchmark_simulator,
    "footprint": gossip.benchmark_footprint,
    "soccer": games.benchmark_soccer,
    "table": large_table.benchmark_large_table,
    "split": split_model.benchmark_split_planner,
    "soak": proxy.benchmark_memory_growth,
    "sweep": sweeps.benchmark_sweep,
    "reports": sweeps.benchmark_reports,
    "restart": docker_startup.benchmark_docker_startup,
    "own_kinds": plugins.benchmark_plugins,
    "events": scale.benchmark_events,
    "cores": scale.benchmark_cores,
    "containers": scale.benchmark_containers,
    "proxies": scale.benchmark_proxies,
    "examples": examples_and_commands.benchmark_examples,
    "commands": examples_and_commands.benchmark_commands,
}


def run_benchmark(name: str) -> bool:
    """Run a benchmark, replace the page's rows that end in `<!--name-->`, and return whether all targets are met."""
    lines, meets_targets = [], True
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        for row in BENCHMARKS[name]():
            meets_targets &= row.meets_target
            print(line := f"| {' | '.join(row.to_cells())} <!--{name}--> |", flush=True)
            lines.append(f"{line}\n")
    page, block_count = re.subn(
        rf"(^.*<!--{name}--> \|\n)+", lambda _: "".join(lines), PERFORMANCE_PAGE.read_text(), flags=re.M
    )
    if block_count != 1:
        sys.exit(f"{PERFORMANCE_PAGE}: found {block_count} blocks of rows that end in <!--{name}-->; expected 1.")
    PERFORMANCE_PAGE.write_text(page)
    return meets_targets


def describe_hardware() -> str:
    cpu_models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {cpu_models[0] if cpu_models else 'an unknown CPU'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {min(unknown_names)!r}")
    if arguments.in_process:
        return not all([run_benchmark(name) for name in arguments.names])  # noqa: C419 (must not short-circuit)
    print(describe_hardware())
    exit_codes = [
        subprocess.call(
            [*ISOLATION_PREFIX * (name in ISOLATED_BENCHMARKS), sys.executable, __file__, "--in-process", name]
        )
        for name in arguments.names or BENCHMARKS
    ]
    return any(exit_codes)


if __name__ == "__main__":
    raise SystemExit(main())
