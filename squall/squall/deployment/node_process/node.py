"""Runs an agent, server, proxy or world (shared environment) node in this process. See monitor.py for the monitor."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from squall.config.hosts import require_agents_exist
from squall.deployment.node_process.address_resolution import NodeOptions, load_endpoint_config
from squall.planning.loader import check_inputs, convert_setting_errors, load_plan
from squall.planning.node_factory import build_node
from squall.planning.plan import Plan
from squall.planning.schema_negotiation import apply_shared_metadata, compute_dataset_statistics
from squall.planning.task_overrides import validate_override_keys
from squall_core.errors import BadInput, RunError
from squall_core.interfaces.task_protocols import NegotiatesSchema
from squall_core.node.base import Finish
from squall_core.node.names import MONITOR, WORLD
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.handshake import NodeBootstrap
from squall_runtime.rpc.host import RestartRequiredError, run_node
from squall_runtime.rpc.transport import Credentials

if TYPE_CHECKING:
    from squall.deployment.node_process.state_directory import StateDirectory

logger = logging.getLogger("squall")

_RESTART_DISCOVERY_TIMEOUT_SECONDS = 3.0


def serve_node(
    node: str, experiment: str, overrides: Iterable[str], certs_directory: Path, options: NodeOptions
) -> str:
    """Run `node` and return its final status."""
    configure_logging(node, options)
    plan = load_plan(experiment, overrides, check_data=False)
    if options.is_optional and node not in plan.topology.nodes:
        return "finished"
    plan = prepare_plan(plan, node, experiment)
    endpoint = load_endpoint_config(plan, node, certs_directory, options)
    with convert_setting_errors(experiment):
        if not plan.waits_indefinitely:
            host_options = options.to_host_options(waits_indefinitely=False)
            return _report_finish(run_node(_build_bootstrap(plan, node), endpoint, host_options), options)
        from squall.deployment.node_process.state_directory import StateDirectory

        state = StateDirectory(options.state_directory, node)
        find_run(state, endpoint.server_addresses[MONITOR], endpoint.credentials, options)
        return serve_with_state(plan, endpoint, options, state)


def configure_logging(node: str, options: NodeOptions) -> None:
    logging.basicConfig(format=f"{node}: %(message)s")
    logger.setLevel(logging.WARNING if options.exit_on_stdin_close else logging.INFO)


def prepare_plan(plan: Plan, node: str, label: str) -> Plan:
    """Apply the checks that `node` needs to a plan loaded with `check_data=False`. Errors start with `label`."""
    if node not in (nodes := plan.topology.nodes):
        listed_nodes = nodes if len(nodes) <= 9 else [*nodes[:4], "...", nodes[-1]]
        raise BadInput(f"{label}: this experiment has no {node}. Its nodes: {', '.join(listed_nodes)}.")
    with convert_setting_errors(label):
        validate_override_keys(plan)
        require_agents_exist(plan.experiment.hosts, len(plan.topology.agents), "hosts")
        if node in (MONITOR, WORLD) and not isinstance(plan.task, NegotiatesSchema):
            plan = check_inputs(plan)
    return replace(plan, waits_indefinitely=bool(plan.experiment.hosts))


def find_run(state: "StateDirectory", monitor_address: str, credentials: Credentials, options: NodeOptions) -> None:
    """Fetch the current run's ID and settings from the monitor, and record them in `state`.

    A node with saved state waits only briefly. If the monitor is unreachable, it resumes the saved run.
    """
    from squall_runtime.rpc.discovery import discover_run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    timeout_seconds = (
        _RESTART_DISCOVERY_TIMEOUT_SECONDS
        if state.has_saved_state
        else options.to_host_options(waits_indefinitely=True).wait_seconds
    )
    try:
        response = discover_run(monitor_address, credentials, timeout_seconds)
    except RunError:
        if not state.has_saved_state:
            raise
        logger.info("the monitor at %s is unreachable; resuming from the local checkpoint", monitor_address)
    else:
        state.enter_run(response.run_id, experiment=response.experiment_yaml)


def serve_with_state(plan: Plan, endpoint: EndpointConfig, options: NodeOptions, state: "StateDirectory") -> str:
    """Run a node that checkpoints to `state`, and return its final status.

    The state survives only a signal or a crash. After any other exit it is cleared, so that the next start takes
    its checkpoint from the monitor.
    """
    endpoint = replace(endpoint, run_id=state.metadata["run"])
    host_options = options.to_host_options(waits_indefinitely=True)
    try:
        finish = run_node(_build_bootstrap(plan, endpoint.name), endpoint, host_options, state_store=state)
    except RestartRequiredError as error:
        state.clear()
        logger.info("%s; restarting", error)
        sys.stdout.flush()
        os.execv(sys.executable, sys.orig_argv)  # A new interpreter, because the next run may import other code.
    if finish.status_name != "interrupted":
        state.clear()
    return _report_finish(finish, options)


def _report_finish(finish: Finish, options: NodeOptions) -> str:
    """Log the failure reason, unless the launcher will print it, and return the status."""
    if finish.reason and (not options.exit_on_stdin_close or finish.is_unreported):
        logger.error("%s", finish.reason)
    return finish.status_name


def _build_bootstrap(plan: Plan, node: str) -> NodeBootstrap:
    """Do the slow setup before the run's clock starts.

    A node of a dataset task can be built only after the handshake has delivered the schema, so torch is preloaded.
    """
    if not isinstance(plan.task, NegotiatesSchema):
        prebuilt_node = build_node(plan, node)
        return NodeBootstrap(b"", lambda metadata: prebuilt_node)
    if node not in plan.topology.proxies and "torch" in plan.extras:
        importlib.import_module("torch")
    return NodeBootstrap(
        compute_dataset_statistics(plan, node), lambda metadata: build_node(apply_shared_metadata(plan, metadata), node)
    )
