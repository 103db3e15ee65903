"""The `task_per_agent` section, which overrides task settings for individual agents."""

from collections.abc import Mapping
from typing import Any

from squall.config.hosts import require_agents_exist
from squall.planning.plan import Plan
from squall_core.errors import BadInput, BadSetting, prefix_error_key
from squall_core.interfaces.task import SharedTask, Task
from squall_core.interfaces.task_protocols import NegotiatesSchema
from squall_core.node.names import format_agent_name, parse_agent_index

_SECTION_KEY = "task_per_agent"


def validate_task_overrides(plan: Plan) -> None:
    """Validate the keys, and open each agent's task. With `hosts` none is opened: it may need a device's hardware."""
    validate_override_keys(plan)
    for name in () if plan.experiment.hosts else plan.experiment.task_per_agent:
        open_agent_task(plan, parse_agent_index(name))


def validate_override_keys(plan: Plan) -> None:
    """Validate the agent names and the keys of `task_per_agent` without opening a task. May raise BadSetting."""
    experiment, valid_keys = plan.experiment, type(plan.experiment.task).model_fields.keys() - {"kind"}
    require_agents_exist(experiment.task_per_agent, plan.task.agents, _SECTION_KEY)
    for name, overrides in experiment.task_per_agent.items():
        if isinstance(plan.task, SharedTask | NegotiatesSchema):
            raise BadSetting(
                _SECTION_KEY, f"not supported by task '{experiment.task.kind}', which all agents share. Remove it."
            )
        for key in overrides:
            if key not in valid_keys:
                raise BadSetting(
                    f"{_SECTION_KEY}.{name}.{key}",
                    f"this key cannot be set per agent. Choose from: {', '.join(sorted(valid_keys))}.",
                )


def open_agent_task(plan: Plan, agent_index: int) -> Task:
    """Return the task with this agent's overrides applied. May raise BadInput."""
    experiment, name = plan.experiment, format_agent_name(agent_index)
    if name not in experiment.task_per_agent:
        return plan.task
    explicit = {key: getattr(experiment.task, key) for key in experiment.task.model_fields_set}
    tree = experiment.task.model_dump(include=set(explicit)) | _merge_values(explicit, experiment.task_per_agent[name])
    try:
        with prefix_error_key(f"{_SECTION_KEY}.{name}"):
            settings = type(experiment.task).validate_section("", tree)
            task = settings.open(plan.task.agents, experiment.seed, plan.base_directory)
            experiment.learner.check(task)
            agent_layout, common_layout = (
                experiment.learner.build(variant, agent_index, experiment.seed).layout for variant in (task, plan.task)
            )
            if agent_layout.segments != common_layout.segments:
                raise BadSetting(
                    "", "these overrides change the model's parameter shapes. Use the spaces and sizes of `task`."
                )
    except BadSetting as error:
        raise BadInput(f"{experiment.name}: {error.key}: {error}") from error.__cause__
    return task


def _merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides`, with each dict value, such as `kwargs`, merged over its counterpart in `base`."""
    return {
        key: base[key] | value if isinstance(base.get(key), dict) and isinstance(value, dict) else value
        for key, value in overrides.items()
    }
