"""Parameter sharing: finds the groups of agents in a multi-agent task that can use one network."""

import re

from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_envs.spaces import ObservationEncoder


def has_same_spaces(task: MultiAgentTask, agent: int, other_agent: int) -> bool:
    """Return whether one network fits the observations and actions of both agents."""
    signatures = [ObservationEncoder(task.observation_spaces[index]).signature for index in (agent, other_agent)]
    return signatures[0] == signatures[1] and task.action_spaces[agent] == task.action_spaces[other_agent]


def infer_groups(task: MultiAgentTask) -> dict[str, list[int]]:
    """Group agents with the same spaces whose names differ only in a trailing number, as `red_0` and `red_1`.

    A group is named after the common stem (`red`), or after its first agent if the stem has several groups.
    """
    groups_by_stem: dict[str, list[list[int]]] = {}
    for agent, name in enumerate(task.agent_names):
        groups = groups_by_stem.setdefault(re.sub(r"[-_ ]?\d+$", "", str(name)) or "agent", [])
        if members := next((group for group in groups if has_same_spaces(task, group[0], agent)), None):
            members.append(agent)
        else:
            groups.append([agent])
    return {
        stem if len(groups) == 1 else str(task.agent_names[members[0]]): members
        for stem, groups in groups_by_stem.items()
        for members in groups
    }
