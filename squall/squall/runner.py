"""Runs and resumes an experiment on any runtime: the simulator, local processes, Docker or Ray."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

from squall.config.yaml_io import to_yaml
from squall.cpu_count import count_usable_cores
from squall.deployment.docker import create_docker_launcher
from squall.deployment.launcher import Launcher
from squall.deployment.local import create_local_launcher
from squall.deployment.ray import create_ray_launcher
from squall.planning.inputs import require_importable
from squall.planning.loader import ExperimentSource, convert_setting_errors, load_plan
from squall.planning.plan import Plan
from squall.planning.schema_negotiation import apply_shared_metadata, negotiate_locally
from squall.planning.stored_settings import dump_settings
from squall.progress import RowCallback, report_run_progress
from squall.report import render_report
from squall.run_directory import EXPERIMENT_FILE, LOG_FILES, METRICS_FILE, SUMMARY_FILE
from squall.run_directory.allocation import reserve_directory
from squall.run_directory.atomic_io import write_atomically
from squall.run_directory.jsonl import JsonlTailReader
from squall.run_directory.results import Result, RunFailed, is_finished_run
from squall.run_directory.writer import ReportRenderer, RunDirectoryWriter
from squall.simulation.event_driven import Simulation
from squall_core.errors import BadInput, format_suggestion
from squall_core.node.names import MONITOR
from squall_runtime.launchers.supervisor import EXIT_BAD_INPUT, EXIT_INTERRUPTED, RunStatus, Supervisor

_LAUNCHER_FACTORIES = {"local": create_local_launcher, "docker": create_docker_launcher, "ray": create_ray_launcher}
_RUNTIMES = ("sim", *_LAUNCHER_FACTORIES)


@dataclass(frozen=True)
class RunOptions:
    """Options of one invocation that do not affect the result. See `run`; `report` enables report.html."""

    progress: bool = False
    live: bool = False
    cores: int | None = None
    report: bool = True

    def __post_init__(self) -> None:
        if self.cores is not None and self.cores < 1:
            raise BadInput(f"--cores: expected at least 1, got {self.cores}.")


def run(
    experiment: ExperimentSource,
    on: str = "sim",
    out: str | PathLike[str] | None = None,
    *,
    overrides: Iterable[str] = (),
    progress: bool = False,
    live: bool = False,
    cores: int | None = None,
) -> Result:
    """Run an experiment and return its result.

    Args:
        experiment: The path of a YAML file, the name of a bundled example, or a dict of settings.
        on: The runtime: "sim" (the simulator), "local" (a process per node), "docker" (a container per node)
            or "ray" (a Ray cluster).
        out: The run directory. By default, a new one under ./runs.
        overrides: `key=value` strings as on the command line, such as "network.loss=20%".
        progress: Whether to show progress on stderr.
        live: Whether to serve a live report on 127.0.0.1. Its URL is printed to stderr.
        cores: The number of CPU cores for the simulator. By default, all, or 1 if the experiment has user code.

    Raises:
        BadInput: If the input is invalid. No work has started.
        RunFailed: If the run fails.
        KeyboardInterrupt: On SIGINT or SIGTERM, after the checkpoints and the report are written.
    """
    plan, output_directory = load_plan(experiment, overrides), None if out is None else Path(out)
    return _require_finished(execute_plan(plan, on, output_directory, RunOptions(progress, live, cores)))


def resume(
    run_directory: str | PathLike[str],
    on: str = "sim",
    *,
    overrides: Iterable[str] = (),
    progress: bool = False,
    live: bool = False,
    cores: int | None = None,
) -> Result:
    """Resume the run in `run_directory` from its checkpoints, on any runtime, until its `stop` criteria are met.

    `overrides` may only change `stop`, which can also extend a finished run. The other arguments and the
    exceptions are those of `run`.
    """
    return _require_finished(resume_run(Path(run_directory), on, list(overrides), RunOptions(progress, live, cores)))


def execute_plan(plan: Plan, runtime: str, output_directory: Path | None, options: RunOptions) -> Result:
    """Start a new run. Unlike `run`, return the result of a failed or interrupted run instead of raising."""
    launcher = create_launcher(plan, runtime)
    if launcher is None:
        with convert_setting_errors(plan.experiment.name):
            plan = negotiate_locally(plan)
    writer = RunDirectoryWriter(reserve_directory(output_directory, plan.experiment.name), plan)
    writer.claim()
    return _run_to_completion(plan, launcher, writer, options)


def resume_run(directory: Path, runtime: str, overrides: list[str], options: RunOptions) -> Result:
    """Resume a run. Unlike `resume`, return the result of a failed or interrupted run instead of raising."""
    experiment_path, summary_path = directory / EXPERIMENT_FILE, directory / SUMMARY_FILE
    if not experiment_path.is_file():
        raise BadInput(f"{directory}: {EXPERIMENT_FILE} not found. Expected a run directory.")
    for override in overrides:
        if re.split("[.=]", override)[0].strip().lower() != "stop":
            raise BadInput(f"'{override}': only `stop` can be overridden when resuming. Start a new run instead.")
    plan = load_plan(experiment_path, overrides)
    launcher, writer = create_launcher(plan, runtime), RunDirectoryWriter(directory, plan, is_resumed=True)
    writer.lock()
    try:
        if is_finished_run(directory) and not overrides:
            return writer.close("finished", "", _select_renderer(options))
        if overrides:
            write_atomically(experiment_path, to_yaml(dump_settings(plan)).encode())
        summary_path.unlink(missing_ok=True)
    finally:
        writer.unlock()
    return _run_to_completion(plan, launcher, writer, options)


def parse_runtime(name: str) -> str:
    """Return the value of `--on` in lower case. Raise BadInput if it is unknown."""
    if (runtime := name.lower()) not in _RUNTIMES:
        raise BadInput(f"--on: unknown runtime '{runtime}'. {format_suggestion(runtime, _RUNTIMES)}")
    return runtime


def create_launcher(plan: Plan, runtime: str) -> Launcher | None:
    """Return the launcher that starts the nodes on `runtime`, or None for the simulator."""
    if (runtime := parse_runtime(runtime)) == "sim":
        return None
    require_importable(plan, f"--on {runtime}")
    return _LAUNCHER_FACTORIES[runtime](plan)


def _require_finished(result: Result) -> Result:
    if result.status == "interrupted":
        raise KeyboardInterrupt
    if result.status == "failed":
        raise RunFailed(result)
    return result


def _run_to_completion(
    plan: Plan, launcher: Launcher | None, writer: RunDirectoryWriter, options: RunOptions
) -> Result:
    with ExitStack() as stack:
        stack.callback(writer.unlock)
        if options.live:
            from squall.report.live import start_live_server

            stack.enter_context(start_live_server(writer.path))
        with report_run_progress(options.progress) as on_row:
            status, reason = (
                _launch_nodes(plan, launcher, writer, on_row)
                if launcher
                else _run_simulation(plan, writer, on_row, options.cores or _select_core_count(plan))
            )
        return writer.close(status, reason, _select_renderer(options))


def _select_renderer(options: RunOptions) -> ReportRenderer | None:
    return render_report if options.report else None


def _select_core_count(plan: Plan) -> int:
    # User code may have module-level state, such as a random generator, that forked processes cannot share.
    return 1 if plan.experiment.learner.is_plugin or plan.user_modules else count_usable_cores()


def _run_simulation(plan: Plan, writer: RunDirectoryWriter, on_row: RowCallback, core_count: int) -> tuple[str, str]:
    """Run all nodes in the simulator, and return the run's status and failure reason."""

    writer.open()
    plan = apply_shared_metadata(plan, writer.read_shared_metadata())
    with convert_setting_errors(str(writer.path / EXPERIMENT_FILE)):
        plan = negotiate_locally(plan)
    writer.store_shared_metadata(plan)
    store = writer.checkpoints
    checkpoints = {node: store.load_latest(node) for node in plan.topology.nodes} if store else None
    simulation = Simulation(plan, partial(writer.record, on_row=on_row), checkpoints)
    with _handle_stop_signals(simulation.simulator.interrupt), simulation.save_periodically(store.save):
        finish = simulation.run(core_count)
    return finish.status_name, finish.reason


def _launch_nodes(plan: Plan, launcher: Launcher, writer: RunDirectoryWriter, on_row: RowCallback) -> tuple[str, str]:
    """Start and supervise a process or container per node.

    The monitor, the node that collects metrics and checkpoints, writes the run directory; this process tails its
    logs. Return the status and failure reason that apply if the monitor wrote no summary.
    """
    interrupted, clock_origin = threading.Event(), None
    metrics_log, event_log = (JsonlTailReader(writer.path / name) for name in (METRICS_FILE, LOG_FILES["events"]))

    def poll_status() -> RunStatus:
        nonlocal clock_origin
        if rows := metrics_log.read_new_lines():
            writer.set_last_row(rows[-1])
            on_row(rows[-1])
        if clock_origin is None and (events := event_log.read_new_lines()):
            clock_origin = time.monotonic() - events[0]["clock_seconds"]
        return RunStatus(interrupted.is_set(), None if clock_origin is None else time.monotonic() - clock_origin)

    resumed_at = writer.read_resume_clock()
    downtimes = plan.downtimes if resumed_at is None else plan.list_remaining_downtimes(resumed_at)
    with _handle_stop_signals(interrupted.set), launcher(writer.path) as start_node:
        supervisor = Supervisor(start_node, downtimes)
        supervisor.run(plan.topology.nodes, poll_status)
    node, exit_code = supervisor.exit_cause or (MONITOR, EXIT_INTERRUPTED)
    if exit_code == EXIT_BAD_INPUT and (clock_origin is None or node == MONITOR):
        writer.release_if_unused()
        raise BadInput(f"{plan.experiment.name}: {node} failed to start. See its error message above.")
    if exit_code == EXIT_INTERRUPTED:
        return "interrupted", ""
    return "failed", f"{node} was lost: its process exited with code {exit_code}"


@contextmanager
def _handle_stop_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` on SIGINT or SIGTERM. A second SIGINT raises KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can install handlers.
        yield
        return

    def on_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.default_int_handler)
        request_stop()

    previous_handlers = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
