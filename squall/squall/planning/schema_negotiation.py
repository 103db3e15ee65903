"""Negotiates a dataset's schema (labels and feature scaling) and a split model's cuts, before any node is built.

Each agent sends statistics of its local data to the monitor, the node that coordinates the run. The monitor merges
them into the shared metadata, stores that as agreed.json, and sends it to every node.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import replace

from squall.planning.node_factory import NodeFactory
from squall.planning.plan import Plan
from squall.planning.plugin_validation import validate_plugins
from squall_core.errors import prefix_error_key
from squall_core.interfaces.node_spec import NegotiatesPlan
from squall_core.interfaces.task_protocols import NegotiatesSchema
from squall_core.node.checkpoints import FORMAT_VERSION
from squall_core.node.names import SERVICES, parse_agent_index


def compute_dataset_statistics(plan: Plan, node: str) -> bytes:
    """Return the statistics of `node`'s data as JSON, or empty bytes if it holds no data."""
    task = plan.task
    if not isinstance(task, NegotiatesSchema) or node in SERVICES or parse_agent_index(node) >= task.agents:
        return b""
    with prefix_error_key("task"):
        return json.dumps(task.compute_statistics(parse_agent_index(node))).encode()


def negotiate(plan: Plan, statistics_by_node: Mapping[str, bytes], in_real_time: bool) -> Plan:
    """Return `plan` with the shared metadata merged from `statistics_by_node`, and validate its plugins.

    If `in_real_time`, the exchange may time its model with the wall clock. May raise BadSetting.
    """
    if not isinstance(plan.task, NegotiatesSchema):
        return plan
    statistics = [json.loads(statistics_by_node[name]) for name in plan.topology.agents[: plan.task.agents]]
    with prefix_error_key("task"):
        document = {"format": FORMAT_VERSION, "task": plan.task.merge_statistics(statistics)}
    plan = apply_shared_metadata(plan, json.dumps(document).encode())
    validate_plugins(plan)
    if not isinstance(exchange := plan.experiment.exchange, NegotiatesPlan):
        return plan
    document["exchange"] = exchange.negotiate(NodeFactory(plan).context, time.perf_counter if in_real_time else None)
    return replace(plan, shared_metadata=json.dumps(document).encode())


def negotiate_locally(plan: Plan) -> Plan:
    """Negotiate with all agents' data in this process, unless `plan` already has its shared metadata."""
    if plan.shared_metadata or not isinstance(plan.task, NegotiatesSchema):
        return plan
    statistics_by_node = {name: compute_dataset_statistics(plan, name) for name in plan.topology.agents}
    return negotiate(plan, statistics_by_node, in_real_time=False)


def apply_shared_metadata(plan: Plan, metadata: bytes) -> Plan:
    """Return `plan` with the content of agreed.json applied. `metadata` is empty for a task without a schema."""
    if not (metadata and isinstance(plan.task, NegotiatesSchema)):
        return plan
    return replace(plan, task=plan.task.with_schema(json.loads(metadata)["task"]), shared_metadata=metadata)
