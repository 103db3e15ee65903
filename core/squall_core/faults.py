"""The `faults` section: a schedule of network partitions, link cuts, node crashes and pauses to inject into a run."""

import math
import reprlib
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from squall_core.config.settings import Settings
from squall_core.config.units import Duration, Seconds
from squall_core.errors import BadSetting
from squall_core.graphs import Edge, Graph
from squall_core.node.names import ROLES, SERVER, SERVICES, format_agent_name, serialize_node_name

MAX_FAULTS = 10_000


def _parse_node_name(raw_value: Any) -> str:
    text = str(raw_value).strip().lower().removeprefix("agent-")
    if text not in SERVICES and not text.isdecimal():
        raise ValueError(f"unknown node {reprlib.repr(raw_value)}. Write an agent index, or one of {', '.join(ROLES)}.")
    return text if text in SERVICES else format_agent_name(int(text))


def _expand_link_pair(raw_value: Any) -> Any:
    is_pair = isinstance(raw_value, list) and len(raw_value) == 2
    return {"from": raw_value[0], "to": raw_value[1]} if is_pair else raw_value


NodeName = Annotated[
    str, PlainValidator(_parse_node_name, json_schema_input_type=int | str), PlainSerializer(serialize_node_name)
]
NodeNames = Annotated[list[NodeName], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class LinkFilter(Settings):
    """Selects directed links by their endpoints."""

    sender: NodeName | None = Field(None, alias="from")
    """The sending node. By default, any node."""
    receiver: NodeName | None = Field(None, alias="to")
    """The receiving node. By default, any node."""


class Fault(Settings):
    """One entry of the `faults` list."""

    at: Seconds = "0s"  # type: ignore[assignment]
    """The start time, measured from the start of the run."""
    duration: Duration | None = Field(None, alias="for")
    """The duration. By default, the fault is permanent."""
    partition: list[NodeNames] | None = None
    """Groups of nodes. All messages between different groups are dropped. Unlisted nodes form one more group."""
    cut: Annotated[LinkFilter, BeforeValidator(_expand_link_pair)] | None = None
    """The directed links on which all messages are dropped. The short form is `[from, to]`."""
    crash: NodeNames | None = None
    """The nodes to kill. When the fault ends, they restart from their checkpoints."""
    pause: NodeNames | None = None
    """The nodes to suspend. They keep their state, and continue when the fault ends."""

    @model_validator(mode="after")
    def _require_one_fault_type(self) -> Self:
        if len(keys := [key for key in ("partition", "cut", "crash", "pause") if getattr(self, key)]) != 1:
            raise BadSetting(
                "",
                f"needs exactly one of `partition`, `cut`, `crash` and `pause`; got {', '.join(keys) or 'none'}.",
            )
        return self

    @property
    def window(self) -> tuple[float, float]:
        """The start and end time in seconds. The end of a permanent fault is infinite."""
        return self.at, round(self.at + self.duration, 9) if self.duration else math.inf


class NodeDowntime(NamedTuple):
    """An interval, in seconds, during which the runtime keeps `node` crashed or paused."""

    start: float
    end: float
    node: str
    is_crash: bool


def compute_cut_windows(
    faults: Sequence[Fault], graph: Graph, worker_count: int
) -> dict[Edge, list[tuple[float, float]]]:
    """Return the (start, end) times during which each edge of `graph` is cut. Raise BadSetting for an invalid fault.

    Agents with an index of `worker_count` or more are auxiliary nodes. Unless a partition lists them, they are in
    the server's group.
    """
    windows: dict[Edge, list[tuple[float, float]]] = {}
    for index, fault in enumerate(faults):
        if fault.partition or fault.cut:
            key = f"{index}.{'cut' if fault.cut else 'partition'}"
            for edge in _list_cut_edges(fault, graph, worker_count, key):
                windows.setdefault(edge, []).append(fault.window)
    return windows


def _list_cut_edges(fault: Fault, graph: Graph, worker_count: int, key: str) -> list[Edge]:
    links = [(edge, format_agent_name(edge[0]), format_agent_name(edge[1])) for edge in graph.edges]
    if cut := fault.cut:
        edges = [
            edge
            for edge, sender, receiver in links
            if cut.sender in (None, sender) and cut.receiver in (None, receiver)
        ]
        fix = "Check `from` and `to`: links are directed."
    else:
        groups = fault.partition or []
        group_by_node: dict[str, int] = {}
        for group_index, node in ((index, node) for index, nodes in enumerate(groups) for node in nodes):
            if node in group_by_node:
                raise BadSetting(key, f"{node} is listed more than once. Put each node in one group.")
            group_by_node[node] = group_index
        if links and (unknown_nodes := group_by_node.keys() - {sender for _, sender, _ in links}):
            raise BadSetting(key, f"{min(unknown_nodes)} is not in the graph. List only its agents and its server.")
        # An unlisted server would be cut off from all listed agents.
        if graph.has_server and SERVER not in group_by_node and len(groups) > 1:
            raise BadSetting(key, "agents communicate only with the server. Put `server` in one of the groups.")
        auxiliary_nodes = map(format_agent_name, range(worker_count, graph.agents))
        if SERVER in group_by_node:
            group_by_node = dict.fromkeys(auxiliary_nodes, group_by_node[SERVER]) | group_by_node
        edges = [edge for edge, sender, receiver in links if group_by_node.get(sender) != group_by_node.get(receiver)]
        fix = "Put linked nodes in different groups."
    if links and not edges:
        raise BadSetting(key, f"this fault cuts no link of the graph. {fix}")
    return edges


def list_downtimes(faults: Sequence[Fault], nodes: Collection[str]) -> list[NodeDowntime]:
    """Return all crashes and pauses, sorted by start time.

    Raise BadSetting if a fault names a node that is not in `nodes`, or if two downtimes of one node overlap.
    """
    indexed_downtimes = []
    for index, fault in enumerate(faults):
        for node in fault.crash or fault.pause or ():
            if node not in nodes:
                raise BadSetting(
                    f"{index}.{'crash' if fault.crash else 'pause'}",
                    f"this experiment has no {node}. Name one of its nodes.",
                )
            indexed_downtimes.append((index, NodeDowntime(*fault.window, node, bool(fault.crash))))
    indexed_downtimes.sort(key=lambda item: (item[1].node, item[1].start))
    for (_, earlier), (index, later) in pairwise(indexed_downtimes):
        if earlier.node == later.node and later.start < earlier.end:
            raise BadSetting(
                f"{index}.at", f"{later.node} is already down at {later.start:g}s. Make its faults not overlap."
            )
    return sorted(downtime for _, downtime in indexed_downtimes)
