"""Implements `squall certs` and `squall join`.

A bundle is a directory with one node's TLS key and certificate, and optionally the address of the monitor, the node
that coordinates the run. A device needs no experiment file: it fetches the settings from the monitor.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from squall.config.hosts import get_default_address, resolve_host
from squall.config.yaml_io import parse_yaml
from squall.deployment.node_process.address_resolution import NodeOptions, parse_peer_addresses, resolve_endpoint_config
from squall.deployment.node_process.allowlist import require_allowed
from squall.deployment.node_process.node import configure_logging, find_run, prepare_plan, serve_with_state
from squall.deployment.node_process.state_directory import StateDirectory
from squall.planning.loader import convert_setting_errors, load_plan
from squall_core.config.settings import normalize_key
from squall_core.errors import BadInput
from squall_core.node.names import MONITOR, ROLES
from squall_runtime.rpc.certificates import read_common_name, write_certificates
from squall_runtime.rpc.transport import Credentials

_MONITOR_ADDRESS_FILE = "monitor.txt"


def write_bundles(experiment: str, overrides: Iterable[str], output_directory: Path) -> list[str]:
    """Write a bundle for each node, and return the node names.

    With `hosts`, every service role gets a bundle, so that the same bundles work with any `exchange`.
    """
    plan = load_plan(experiment, overrides, check_data=False)
    hosts = plan.experiment.hosts
    nodes = list(dict.fromkeys([*plan.topology.nodes, *(ROLES if hosts else ())]))
    if existing := [output_directory / node for node in nodes if (output_directory / node).exists()]:
        raise BadInput(f"{existing[0]}: already exists. Use those certificates, or pass another --out.")
    monitor_host = resolve_host(hosts, MONITOR)
    address = monitor_host.connect_address or (None if monitor_host.listen else get_default_address(MONITOR))
    try:
        write_certificates(nodes, output_directory)
        for node in nodes if hosts and address else ():
            (output_directory / node / _MONITOR_ADDRESS_FILE).write_text(f"{address}\n")
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}. Pass another --out.") from None
    return nodes


def join_run(bundle: Path, allowlist: Sequence[str], options: NodeOptions) -> str:
    """Run the node of `bundle` with the settings fetched from the monitor, and return its final status."""
    node = read_common_name(bundle)
    if node == MONITOR:
        raise BadInput(f"{bundle}: the monitor cannot join a run. Start it with `squall monitor EXPERIMENT`.")
    configure_logging(node, options)
    credentials, monitor_address = Credentials.load(bundle, ""), _resolve_monitor_address(bundle, options.peers)
    options = replace(options, peers=[*options.peers, f"{MONITOR}={monitor_address}"])
    state, label = StateDirectory(options.state_directory, node), f"the experiment at {monitor_address}"
    find_run(state, monitor_address, credentials, options)
    raw_settings = parse_yaml(state.metadata["experiment"], label)
    # Paths and modules are resolved against the device's working directory, whatever the monitor sent.
    tree = {key: value for key, value in raw_settings.items() if normalize_key(key) != "folder"}
    sys.path.append(str(Path.cwd()))
    require_allowed(tree, node, allowlist, label)
    plan = prepare_plan(load_plan(tree, check_data=False), node, label)
    with convert_setting_errors(label):
        return serve_with_state(plan, resolve_endpoint_config(plan, node, credentials, options), options, state)


def _resolve_monitor_address(bundle: Path, peers: Sequence[str]) -> str:
    """Return the monitor's address from the --peer values in `peers`, or else from `bundle`."""
    entries, path = [peer for peer in peers if peer.partition("=")[0] == MONITOR], bundle / _MONITOR_ADDRESS_FILE
    if not entries and not path.is_file():
        raise BadInput(
            f"{bundle}: the bundle has no monitor address ({_MONITOR_ADDRESS_FILE}). "
            f"Pass --peer {MONITOR}=HOST:PORT, or set `hosts.{MONITOR}.address` before running `squall certs`."
        )
    return parse_peer_addresses(entries or [f"{MONITOR}={path.read_text('utf-8-sig').strip()}"], [MONITOR])[MONITOR]
