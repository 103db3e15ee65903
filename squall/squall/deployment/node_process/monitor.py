"""Runs the monitor in this process: the node that collects metrics and checkpoints, and writes the run directory."""

import logging
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from squall.config.yaml_io import to_yaml
from squall.deployment.node_process.address_resolution import NodeOptions, load_endpoint_config
from squall.deployment.node_process.node import configure_logging, prepare_plan
from squall.deployment.node_process.state_directory import StateDirectory
from squall.planning.loader import convert_setting_errors, load_plan
from squall.planning.node_factory import build_node
from squall.planning.plan import Plan
from squall.planning.schema_negotiation import apply_shared_metadata, negotiate
from squall.planning.stored_settings import compute_fingerprint, dump_settings
from squall.progress import report_run_progress
from squall.report import render_report
from squall.run_directory import EXPERIMENT_FILE
from squall.run_directory.allocation import reserve_directory
from squall.run_directory.checkpoint_store import build_monitor_checkpoint
from squall.run_directory.results import is_finished_run
from squall.run_directory.writer import RunDirectoryWriter
from squall_core.errors import BadInput
from squall_core.node.base import Node
from squall_core.node.names import MONITOR
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.handshake import NodeBootstrap, RunStore
from squall_runtime.rpc.host import run_node
from squall_services.monitor.records import MonitorRecord

logger = logging.getLogger("squall")


def serve_monitor(
    experiment: str,
    overrides: Iterable[str],
    certs_directory: Path,
    options: NodeOptions,
    *,
    output_directory: Path | None,
    original_file: Path | None,
    resume: bool,
) -> str:
    """Run the monitor and return the run's final status.

    If `experiment` is a staged copy, `original_file` is the version to store in the run directory. With `resume`,
    a run that is already in `output_directory` is resumed. With `hosts`, the same command resumes its last
    unfinished run even without `resume`.
    """
    configure_logging(MONITOR, options)
    plan = prepare_plan(load_plan(experiment, overrides, check_data=False), MONITOR, experiment)
    endpoint = load_endpoint_config(plan, MONITOR, certs_directory, options)
    with convert_setting_errors(experiment):
        if plan.waits_indefinitely:
            return _serve_with_state(plan, endpoint, options, output_directory, original_file, resume)
        run_directory = _select_run_directory(plan, output_directory, resume)
        return _run_monitor(plan, endpoint, options, run_directory, original_file)


def _serve_with_state(
    plan: Plan,
    endpoint: EndpointConfig,
    options: NodeOptions,
    output_directory: Path | None,
    original_file: Path | None,
    resume: bool,
) -> str:
    """Run the monitor with a state directory, which records the last run's directory, settings and ID."""
    state, fingerprint = StateDirectory(options.state_directory, MONITOR), compute_fingerprint(plan, for_storage=True)
    previous = Path(state.metadata["folder"]) if state.metadata.get("settings") == fingerprint else None
    resumes_previous = (
        previous is not None
        and previous.is_dir()
        and not is_finished_run(previous)
        and (output_directory or previous).resolve() == previous
    )
    directory = _select_run_directory(
        plan, previous if resumes_previous else output_directory, resume or resumes_previous
    )
    is_resumed = (directory / EXPERIMENT_FILE).exists()
    # The run ID survives only a crash. After a clean shutdown the monitor has every node's last checkpoint, and a
    # new ID makes the nodes restore those instead of their local state.
    run_id = (state.metadata.get("run") if resumes_previous and is_resumed else None) or secrets.token_hex(8)
    metadata = {"folder": str(directory.resolve()), "settings": fingerprint}
    state.enter_run(run_id, **metadata)
    logger.info("%s %s", "resuming the run in" if is_resumed else "the run directory is", directory)
    settings = {key: value for key, value in dump_settings(plan).items() if key != "folder"}
    endpoint = replace(endpoint, run_id=run_id, experiment_yaml=to_yaml(settings))
    status = _run_monitor(plan, endpoint, options, directory, original_file)
    state.clear(**metadata)
    if status != "finished":
        logger.info("to resume this run with the devices, repeat this command")
    return status


def _select_run_directory(plan: Plan, requested: Path | None, resume: bool) -> Path:
    if requested is not None and requested.is_symlink():
        requested = Path(os.path.relpath(requested.resolve()))  # Under Compose, this path is also valid on the host.
    if resume and requested and (requested / EXPERIMENT_FILE).exists():
        return requested
    return reserve_directory(requested, plan.experiment.name)


def _run_monitor(
    plan: Plan, endpoint: EndpointConfig, options: NodeOptions, run_directory: Path, original_file: Path | None
) -> str:
    experiment_path, is_interactive = run_directory / EXPERIMENT_FILE, not options.exit_on_stdin_close
    is_resumed, checkpoint = experiment_path.exists(), None
    writer = RunDirectoryWriter(run_directory, plan, is_resumed=is_resumed, original_file=original_file)
    if is_resumed:
        if experiment_path.read_text("utf-8") != writer.experiment_text and is_interactive:
            _require_same_settings(plan, experiment_path)
        if is_finished_run(run_directory):
            return "finished"
        writer.open()
        if writer.checkpoints:
            checkpoint = build_monitor_checkpoint(plan.topology.nodes, writer.checkpoints.load_latest)

    def negotiate_metadata(statistics: Mapping[str, bytes]) -> bytes:
        stored = writer.read_shared_metadata()
        negotiated = apply_shared_metadata(plan, stored) if stored else negotiate(plan, statistics, in_real_time=True)
        writer.store_shared_metadata(negotiated)
        return negotiated.shared_metadata

    def build_monitor(shared_metadata: bytes) -> Node:
        monitor = build_node(apply_shared_metadata(plan, shared_metadata), MONITOR)
        return monitor.restore_after_restart(checkpoint.arrays) if checkpoint else monitor

    with report_run_progress(is_interactive) as on_row:

        def on_record(record: MonitorRecord) -> None:
            if not writer.is_open:  # Opened lazily, so that a run that never starts leaves no files.
                writer.open()
            writer.record(record, on_row)

        store = RunStore(
            on_record,
            lambda node: writer.checkpoints.load_latest(node),  # writer.open() replaces writer.checkpoints.
            checkpoint and checkpoint.clock_seconds,
            negotiate_metadata,
        )
        host_options = options.to_host_options(plan.waits_indefinitely)
        finish = run_node(NodeBootstrap(b"", build_monitor), endpoint, host_options, store)
    if not writer.is_open:
        if finish.reason:
            logger.error("%s", finish.reason)
        return finish.status_name
    result = writer.close(finish.status_name, finish.reason, render_report)
    if is_interactive:
        print(result, flush=True)
        if result.summary["reason"]:
            logger.error("%s", result.summary["reason"])
    return result.status


def _require_same_settings(plan: Plan, experiment_path: Path) -> None:
    current, stored = compute_fingerprint(plan), compute_fingerprint(load_plan(experiment_path, check_data=False))
    if key := next((key for key in current if current[key] != stored.get(key)), None):
        raise BadInput(
            f"{experiment_path}: cannot resume: {key} is {current[key]:.80}, but the stored run has "
            f"{stored.get(key, 'no value'):.80}. Pass another --out."
        )
