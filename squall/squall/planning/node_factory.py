"""Builds the nodes of a plan: see topology.py for their roles.

Node classes are imported lazily, so that a process loads only the code of its role.
"""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

from squall.planning.inputs import read_bandwidth_traces
from squall.planning.plan import Plan
from squall.planning.task_overrides import open_agent_task
from squall.planning.timing import RunTiming
from squall_core.errors import prefix_error_key
from squall_core.graphs import Edge
from squall_core.interfaces.analog_channel import HasAnalogChannel
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.node_spec import BuildContext, NegotiatesPlan
from squall_core.interfaces.task import SharedTask, SharedTaskSettings
from squall_core.node.base import Node
from squall_core.node.names import MONITOR, WORLD
from squall_core.node.reporting import ReportingOptions
from squall_services.proxy.impairments import Route
from squall_services.proxy.link import compute_mean_costs

if TYPE_CHECKING:
    from squall_agent.node import Agent


class NodeFactory:
    def __init__(self, plan: Plan, sends_checkpoints: bool = True) -> None:
        """If `sends_checkpoints` is false, nodes send no periodic checkpoints, and the caller must take them."""
        self._plan, self._experiment, self._task = plan, plan.experiment, plan.task
        self._topology, self._seed, self._timing = plan.topology, plan.experiment.seed, RunTiming(plan)
        self._reporting = ReportingOptions(self._timing.report_seconds, plan.topology.has_proxy, sends_checkpoints)
        self._specs = {spec.name: spec for spec in plan.topology.exchange_nodes}

    def build(self, node: str) -> Node:
        if node in self._specs:
            return self._specs[node].build(self.context)
        if node in self._topology.proxies:
            return self._build_proxy(node)
        return {MONITOR: self._build_monitor, WORLD: self._build_world}[node]()

    @cached_property
    def context(self) -> BuildContext:
        plan, experiment, timing = self._plan, self._experiment, self._timing
        default_duration = "period" if plan.has_independent_torch_updates else "instant"
        return BuildContext(
            task=plan.task,
            learner=experiment.learner,
            traits=plan.traits,
            seed=self._seed,
            graph=plan.topology.graph,
            speeds=experiment.speeds or (),
            period=timing.period,
            mean_intervals=timing.mean_intervals,
            relative_rates=timing.relative_rates,
            step_lasts_period=(experiment.step_duration or default_duration) == "period",
            holds_actions=isinstance(experiment.task, SharedTaskSettings) and experiment.task.acting == "own-events",
            server_saves_model=plan.topology.graph.has_server and plan.traits.model_is_shared and not plan.task.groups,
            expected_seconds=timing.expected_seconds,
            stop_criteria=experiment.stop,
            radios=plan.radios,
            max_fault_seconds=math.inf if plan.waits_indefinitely else plan.max_fault_seconds,
            reporting=self._reporting,
            negotiated=json.loads(plan.shared_metadata).get("exchange") if plan.shared_metadata else None,
            get_link_costs=self._compute_link_costs,
            get_agent_stop_criteria=timing.get_agent_stop_criteria,
            get_server_stop_criteria=timing.get_server_stop_criteria,
            build_agent=self.build_agent,
        )

    def build_agent(self, index: int) -> "Agent":
        from squall_agent.node import Agent

        with prefix_error_key("learner"):
            learner = self._experiment.learner.build(open_agent_task(self._plan, index), index, self._seed)
            return Agent(self.context, cast(ExchangeSettings, self._experiment.exchange), index, learner)

    @cached_property
    def _traces(self) -> dict[str, Sequence[int]]:
        return read_bandwidth_traces(self._plan)

    def _compute_link_costs(self, edge: Edge) -> tuple[float, float]:
        """Return the link's mean delay in seconds and its rate in bytes per second."""
        link = self._plan.links[edge]
        return compute_mean_costs(link, self._traces.get(link.trace or "", ()))

    def _build_monitor(self) -> Node:
        from squall_services.monitor.node import Monitor

        notes = self._task.get_notes()
        if isinstance(exchange := self._experiment.exchange, NegotiatesPlan):
            notes = [*notes, *exchange.format_notes(self.context.negotiated)]
        return Monitor(
            self.context,
            nodes=self._topology.nodes[1:],
            exchange_nodes=self._topology.exchange_nodes,
            downtimes=self._plan.downtimes,
            notes=notes,
            waits_indefinitely=self._plan.waits_indefinitely,
        )

    def _build_proxy(self, name: str) -> Node:
        from squall_services.proxy.node import Proxy

        plan, exchange = self._plan, cast(HasAnalogChannel, self._experiment.exchange)
        analog_channel = exchange.build_analog_channel(plan.radios, self._seed) if plan.radios else None
        routes = (
            Route(link, edge, self._seed, plan.cut_windows.get(edge, ()), self._traces.get(link.trace or "", ()))
            for edge, link in plan.links.items()
        )
        return Proxy(name, self._topology.router, routes, analog_channel, self._reporting)

    def _build_world(self) -> Node:
        from squall_services.environment.node import World

        task, settings = cast(SharedTask, self._task), cast(SharedTaskSettings, self._experiment.task)
        observable_fields = list(map(self._plan.traits.get_observable_fields, range(task.agents)))
        return World(task, settings, self._experiment.stop, self._seed, self._reporting, observable_fields)


def build_node(plan: Plan, node: str) -> Node:
    return NodeFactory(plan).build(node)
