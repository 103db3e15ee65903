"""Builds each plugin once before the run, so that an interface violation is reported as invalid input.

A plugin is a user-defined component, named in the experiment as `kind: module:attribute`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from squall.planning.node_factory import NodeFactory
from squall.planning.plan import Plan
from squall_core.config.plugins import require_instance, wrap_plugin_errors
from squall_core.config.settings import ComponentSettings, iterate_components
from squall_core.errors import BadSetting, prefix_error_key
from squall_core.interfaces.aggregator import Aggregator
from squall_core.interfaces.capabilities import ChecksBuild
from squall_core.interfaces.environment import Environment
from squall_core.interfaces.exchange import Exchange
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.learner import Learner, LearnerSettings
from squall_core.interfaces.parameter_layout import Layout
from squall_core.interfaces.task import SharedTask, SharedTaskSettings, Task, TaskSettings
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_core.randomness import stream
from squall_core.wireless.power_control import PowerControl, PowerControlSettings
from squall_services.proxy.impairments import Route
from squall_services.proxy.settings import LinkFaultSettings

_TEST_MESSAGE_BYTES = 100


def validate_plugin_task(settings: TaskSettings, task: Any, agent_count: int | None) -> None:
    """Validate `task`, the return value of `settings.open(agent_count, ...)`. May raise BadSetting."""
    is_shared, kind = isinstance(settings, SharedTaskSettings), settings.kind
    base, extra_attributes = (SharedTask, ["action_counts"]) if is_shared else (Task, [])
    require_instance(task, base, kind, "open", "agents", *extra_attributes)
    if isinstance(task, SharedTask) and not is_shared:
        raise BadSetting("kind", f"`open` of '{kind}' returned a SharedTask. Derive it from SharedTaskSettings.")
    if not (isinstance(task.agents, int) and task.agents > 0):
        raise BadSetting(
            "kind",
            f"the task of '{kind}' has agents={task.agents!r}; expected a positive integer. "
            "`open` receives None if the experiment does not set `agents`, so use a default such as `agents or 4`.",
        )
    if task.groups and sorted(agent for group in task.groups.values() for agent in group) != list(range(task.agents)):
        raise BadSetting("kind", f"'{kind}' has groups={task.groups}; expected each agent in exactly one group.")
    if agent_count not in (None, task.agents):
        raise BadSetting("", f"the task has {task.agents} agents, but `agents` is {agent_count}. Remove `agents`.")


def validate_plugins(plan: Plan) -> None:
    """Build and validate each plugin. A dataset task must already have its schema. May raise BadSetting."""
    experiment = plan.experiment
    if isinstance(learner := experiment.learner, ChecksBuild):
        with prefix_error_key("learner"), wrap_plugin_errors(experiment.learner.kind, "`check_build`"):
            learner.check_build(plan.task, experiment.seed)
    plugins = [(key, settings) for key, settings in iterate_components(experiment) if settings.is_plugin]
    # Nested plugins go first. Their parents build them too, and would report an error under the wrong key.
    for key, settings in sorted(plugins, key=lambda item: "." not in item[0]):
        with prefix_error_key(key), wrap_plugin_errors(settings.kind, "construction"):
            _validate_plugin(plan, key, settings)


def _validate_plugin(plan: Plan, key: str, settings: ComponentSettings) -> None:
    seed, task, kind = plan.experiment.seed, plan.task, settings.kind
    if isinstance(settings, TaskSettings) and isinstance(task, SharedTask):
        require_instance(environment := task.environment(1, stream(seed, "trial")), Environment, kind, "environment")
        if isinstance(task, MultiAgentTask):
            _validate_multi_agent_environment(environment, task.action_widths, task.action_dtype, kind)
    elif isinstance(settings, LearnerSettings):
        agent_index = int(leaf_key) if (leaf_key := key.rpartition(".")[2]).isdecimal() else 0  # learner.players.N
        _validate_learner(settings.build(task, agent_index, seed), kind, plan.topology.has_world)
    elif isinstance(settings, ExchangeSettings):
        agent = NodeFactory(plan).build_agent(0)
        require_instance(settings.build(agent.build_seat()), Exchange, kind, "build")
        if isinstance(settings, ParameterServerSettings):
            require_instance(settings.aggregator(), Aggregator, kind, "aggregator")
    elif isinstance(settings, PowerControlSettings):
        require_instance(settings.build(), PowerControl, kind, "build")
    elif isinstance(settings, LinkFaultSettings) and (
        edge := next((edge for edge, link in plan.links.items() if settings in link.faults), None)
    ):
        fault = settings.build(Route(plan.links[edge], edge, seed))
        if fault is not None and not (callable(fault) and np.ndim(fault(0.0, _TEST_MESSAGE_BYTES)) == 1):
            raise BadSetting(
                "kind",
                f"`build` of '{kind}' returned an invalid {type(fault).__name__}. "
                "Expected a function from (now, size) to a list of the times at which the message is forwarded.",
            )


def _validate_multi_agent_environment(
    environment: Environment, widths: Sequence[int], dtype: np.dtype[Any], kind: str
) -> None:
    """Step `environment` once, and require the optional fields that the neural learners read."""
    view, outcome = environment.reset(), environment.step(np.zeros((1, sum(widths)), dtype))
    filled = {*outcome.episodes, *outcome.own, *(name for name, value in view._asdict().items() if value is not None)}
    if missing := {"allowed", "present", "terminated", "ended", "final_state", "retired", "final_observation"} - filled:
        raise BadSetting("kind", f"the environment of '{kind}' omits {sorted(missing)}. Fill them in View and Outcome.")


def _validate_learner(learner: Any, kind: str, has_world: bool) -> None:
    require_instance(learner, Learner, kind, "build", "layout")
    label, layout = f"'{kind}': {type(learner).__name__}", learner.layout
    if not isinstance(layout, Layout):
        raise BadSetting(
            "kind",
            f"{label}.layout has type {type(layout).__name__}. "
            "Expected a Layout, such as Layout({'weights': Segment((n,))}).",
        )
    vector = learner.initial()
    if not (isinstance(vector, np.ndarray) and vector.shape == (layout.size,) and vector.dtype.kind == "f"):
        raise BadSetting(
            "kind",
            f"{label}.initial returned {getattr(vector, 'dtype', type(vector).__name__)} of shape {np.shape(vector)}. "
            f"Expected a NumPy float array of shape ({layout.size},), the size of the layout.",
        )
    if has_world and learner.policy() is None:
        raise BadSetting("kind", f"{label} has no policy to act in a shared environment. Add `def policy(self)`.")
