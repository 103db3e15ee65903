"""Builds a plan from an experiment: validates its sections against one another and resolves their defaults."""

from collections.abc import Mapping
from pathlib import Path

from squall.config.experiment import Experiment
from squall.planning.inputs import list_named_modules
from squall.planning.plan import Plan
from squall.planning.plugin_validation import validate_plugin_task
from squall.planning.topology import Topology
from squall.plugins.module_discovery import find_local_modules
from squall.practice import list_practice_nodes
from squall_core import faults
from squall_core.config.plugins import require_instance, wrap_plugin_errors
from squall_core.errors import BadSetting, prefix_error_key
from squall_core.graphs import Edge, Graph
from squall_core.interfaces.analog_channel import is_analog_exchange
from squall_core.interfaces.capabilities import AdaptsTask
from squall_core.interfaces.exchange_settings import BaseExchangeSettings
from squall_core.interfaces.learner import LearnerSettings, LearnerTraits, require_task_interface
from squall_core.interfaces.node_spec import NodeSpec, PlanningContext
from squall_core.interfaces.observability import ObservableFields
from squall_core.interfaces.task import SharedTask, SharedTaskSettings, Task
from squall_core.node.names import PROXIES, PROXY, SERVER, SERVER_INDEX
from squall_core.randomness import stream
from squall_core.wireless.fading import RadioSettings
from squall_services.proxy.settings import LinkSettings


def _open_task(experiment: Experiment, base_directory: Path) -> Task:
    settings = experiment.task
    with prefix_error_key("task"), wrap_plugin_errors(settings.kind, "`open`"):
        # A shared environment fixes its agents. An exchange that needs additional ones rejects it later.
        is_shared = isinstance(settings, SharedTaskSettings)
        agent_count = experiment.agents if is_shared else experiment.exchange.count_task_agents(experiment.agents)
        task = settings.open(agent_count, experiment.seed, base_directory)
        if settings.is_plugin:
            validate_plugin_task(settings, task, agent_count)
    return task


def resolve_plan(experiment: Experiment, base_directory: Path) -> Plan:
    """Open the task, resolve the learner, exchange and network, and derive the topology. May raise BadSetting."""
    learner, task, traits = _resolve_learner(experiment, _open_task(experiment, base_directory), base_directory)
    if isinstance(experiment.exchange, AdaptsTask):
        task = experiment.exchange.adapt_task(task)
    context = PlanningContext(task, learner, traits, experiment.agents, experiment.stop)
    exchange, graph, node_specs = _resolve_exchange(experiment, context)
    network, is_analog = experiment.network, is_analog_exchange(exchange)
    resolved = {
        "agents": graph.agents,
        "speeds": _resolve_speeds(experiment.speeds, graph.agents),
        "learner": learner,
        "exchange": exchange.fill_defaults(period=traits.ticks_per_update * experiment.task.default_period),
        "network": network.fill_defaults(radio=RadioSettings.model_validate({})) if is_analog else network,
    }
    experiment = experiment.model_copy(update=resolved)
    if added_edges := [edge for spec in node_specs for edge in spec.edges]:
        graph = Graph.from_edges(sum(spec.name != SERVER for spec in node_specs), [*graph.edges, *added_edges])
    with prefix_error_key("network"):
        links = experiment.network.resolve_links(graph)
    with prefix_error_key("faults"):
        cut_windows = faults.compute_cut_windows(experiment.faults, graph, experiment.agents or 0)
    topology = Topology(
        graph, isinstance(task, SharedTask), _select_proxies(experiment, links, bool(cut_windows)), node_specs
    )
    with prefix_error_key("faults"):
        downtimes = faults.list_downtimes(experiment.faults, topology.nodes)
    links, radios = _extract_radios(links) if is_analog else (links, [])
    user_modules = find_local_modules(base_directory, {module for _, module in list_named_modules(experiment)})
    return Plan(experiment, base_directory, task, traits, topology, links, radios, cut_windows, downtimes, user_modules)


def _resolve_learner(
    experiment: Experiment, task: Task, base_directory: Path
) -> tuple[LearnerSettings, Task, LearnerTraits]:
    """Return the learner's settings with their defaults, the task as the learner needs it, and its traits."""
    with prefix_error_key("learner"), wrap_plugin_errors(experiment.learner.kind, "`check`"):
        require_task_interface(experiment.learner, task)
        learner = experiment.learner.resolve_defaults(task, base_directory)
        if isinstance(learner, AdaptsTask):
            task = learner.adapt_task(task)
        learner.check(task)
        if len(task.groups) == 1:
            task = task.copy_with(groups={})
        traits = learner.get_traits(task)
    if isinstance(task, SharedTask) and not any(
        ObservableFields.STATE in fields for fields in traits.observable_fields
    ):
        task = task.copy_with(is_state_observed=False)
    return learner, task, traits


def _resolve_exchange(
    experiment: Experiment, context: PlanningContext
) -> tuple[BaseExchangeSettings, Graph, list[NodeSpec]]:
    """Return the exchange's settings with their defaults, its communication graph, and its nodes."""
    task, generator = context.task, stream(experiment.seed, "graph")
    with prefix_error_key("exchange"), wrap_plugin_errors(experiment.exchange.kind, "`connect`"):
        if not context.traits.shares_parameters and experiment.exchange.kind != "none":
            raise BadSetting(
                "kind",
                f"learner '{context.learner.kind}' shares no parameters, so '{experiment.exchange.kind}' "
                "has nothing to send. Set `exchange: none`.",
            )
        exchange = experiment.exchange.resolve_defaults(context)
        node_specs = [*exchange.list_nodes(context), *list_practice_nodes(context, exchange)]
        if task.groups:
            graph = exchange.connect_groups(list(task.groups.values()), generator)
        else:
            graph = exchange.connect(task.agents, generator)
        require_instance(graph, Graph, exchange.kind, "connect")
    return exchange, graph, node_specs


def _resolve_speeds(speeds: list[float] | None, agent_count: int) -> list[float]:
    if speeds is not None and len(speeds) != agent_count:
        raise BadSetting("speeds", f"expected {agent_count} entries, one per agent; got {len(speeds)}.")
    return speeds or [1.0] * agent_count


def _select_proxies(experiment: Experiment, links: Mapping[Edge, LinkSettings], has_cuts: bool) -> tuple[str, ...]:
    """Return the names of the proxy nodes, which emulate the links. There are none if nodes can connect directly."""
    is_requested, proxy_count = experiment.network.proxy, experiment.network.proxies
    is_impaired = has_cuts or any(link.is_impaired for link in links.values())
    if is_impaired and is_requested is False:
        raise BadSetting("network.proxy", "link impairments and link faults require a proxy. Remove `proxy: false`.")
    if proxy_count > 1 and (is_requested is False or is_analog_exchange(experiment.exchange)):
        conflict = "`proxy: false`" if is_requested is False else "an analog uplink, which needs a single proxy"
        raise BadSetting("network.proxies", f"proxies={proxy_count} conflicts with {conflict}. Remove `proxies`.")
    if is_requested is None:
        is_requested = proxy_count > 1 or any(
            PROXY in (fault.crash or fault.pause or ()) for fault in experiment.faults
        )
    return PROXIES[:proxy_count] if links and (is_impaired or is_requested) else ()


def _extract_radios(links: dict[Edge, LinkSettings]) -> tuple[dict[Edge, LinkSettings], list[RadioSettings]]:
    """Return `links` without their radios, and each agent's uplink radio.

    With an analog uplink, only the analog signals fade. Digital messages use a separate channel.
    """
    radios = [link.radio for (_, receiver), link in links.items() if receiver == SERVER_INDEX and link.radio]
    return {edge: link.model_copy(update={"radio": None}) for edge, link in links.items()}, radios
