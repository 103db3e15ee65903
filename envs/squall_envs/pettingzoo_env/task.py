"""The `pettingzoo` task: all agents act in one PettingZoo parallel environment.

PettingZoo and Gymnasium are optional dependencies, so they are imported inside the functions that need them.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from squall_core.arrays import ACTION_DTYPE, NamedArrays
from squall_core.config.plugins import import_attribute
from squall_core.config.units import Count
from squall_core.errors import BadSetting, format_error_location, format_suggestion
from squall_core.interfaces.task import SCORE_WINDOW_EPISODES, SharedTask, SharedTaskSettings, require_agent_count

if TYPE_CHECKING:
    from squall_envs.pettingzoo_env.vector_env import PettingZooEnvironment

MAX_VALUES_PER_TICK = 50_000_000
"""The limit on the observation and state values sent to all agents in one tick, which is one step of all copies."""
AgentPatterns = Annotated[list[int | str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class PettingZooSettings(SharedTaskSettings):
    """All agents act in one PettingZoo parallel environment."""

    extras = ("pettingzoo",)

    env: str
    """A module that defines `parallel_env`, a registered id, or `module:factory`."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies a default)
    """Keyword arguments for the environment's constructor or factory."""
    history: Count = Field(1, le=1000)
    """The number of most recent observations that are stacked as an agent's input."""
    groups: dict[str, AgentPatterns] | None = None
    """The agents that share parameters, by group: names, glob patterns or indices. By default, the learner decides."""

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> "PettingZooTask":
        make_env = self._resolve_factory()
        try:
            task = PettingZooTask(make_env, self)
        except BadSetting:
            raise
        except Exception as error:
            raise BadSetting(
                "env", f"cannot create '{self.env}' ({format_error_location(error)}). Check `env` and `kwargs`."
            ) from error
        require_agent_count(agent_count, task.agents, self.env)
        return task

    def list_modules(self) -> list[str]:
        return [self.env.partition(":")[0]]

    def _resolve_factory(self) -> Callable[..., Any]:
        """Return a function that creates the environment. If `env` refers to an instance, it returns deep copies."""
        import pettingzoo

        module, colon, name = self.env.rpartition(":")
        if "/" not in name and "-" not in name:
            target = import_attribute(self.env if colon else f"{self.env}:parallel_env", "env")
            return partial(target, **self.kwargs) if callable(target) else partial(copy.deepcopy, target)
        # Importing a package registers its ids. The "mpe/" ids are registered by mpe2, not by PettingZoo.
        if module := module or ("mpe2" if name.startswith("mpe/") else ""):
            import_attribute(f"{module}:__name__", "env")
        return partial(pettingzoo.make, "parallel", name, **self.kwargs)


class PettingZooTask(SharedTask):
    """Implements `MultiAgentTask`. Agent i controls entry i of the environment's `possible_agents`."""

    score_name = "mean return per agent"

    def __init__(self, make_env: Callable[..., Any], settings: PettingZooSettings) -> None:
        from gymnasium.spaces import Discrete
        from pettingzoo import ParallelEnv

        from squall_envs.spaces import ActionDecoder, ObservationEncoder, stack_space

        self.make_env, self.history_length, self.copies = make_env, settings.history, settings.copies
        self.holds_actions = settings.acting == "own-events"
        if not isinstance(env := make_env(), ParallelEnv):
            raise BadSetting(
                "env",
                f"the factory returned {type(env).__name__}; expected a ParallelEnv. "
                "Convert an AECEnv with pettingzoo.utils.aec_to_parallel.",
            )
        self.agent_names: Sequence[Any] = list(env.possible_agents)
        self.agents = len(self.agent_names)
        self.single_observation_spaces = [env.observation_space(name) for name in self.agent_names]
        """Each agent's space before stacking. `observation_spaces` hold `history_length` observations each."""
        encoders = [
            ObservationEncoder(stack_space(space, self.history_length)) for space in self.single_observation_spaces
        ]
        self.decoders = [ActionDecoder(env.action_space(name)) for name in self.agent_names]
        self.observation_spaces: Sequence[Any] = [encoder.space for encoder in encoders]
        self.action_spaces: Sequence[Any] = [decoder.space for decoder in self.decoders]
        is_discrete = all(
            isinstance(decoder.space, Discrete) and decoder.size <= np.iinfo(ACTION_DTYPE).max
            for decoder in self.decoders
        )
        self.action_counts = tuple(decoder.size for decoder in self.decoders) if is_discrete else ()
        self.observation_sizes = tuple(encoder.size for encoder in encoders)
        env.reset(seed=0)
        try:
            self.state_size, self.has_state = np.size(env.state()), True
        except NotImplementedError:  # The concatenated observations serve as the global state.
            self.state_size, self.has_state = sum(self.observation_sizes), False
        env.close()
        self.groups = self._resolve_groups(settings.groups) if settings.groups else {}

    @property
    def action_widths(self) -> tuple[int, ...]:
        return tuple(decoder.width for decoder in self.decoders)

    def check(self) -> None:
        state_value_count = self.agents * self.state_size if self.is_state_observed else 0
        if (value_count := self.copies * (state_value_count + sum(self.observation_sizes))) > MAX_VALUES_PER_TICK:
            raise BadSetting(
                "copies",
                f"with {self.copies:,} copies, a tick would send {value_count:,} values; the limit is "
                f"{MAX_VALUES_PER_TICK:,}. Use fewer copies or smaller observations.",
            )

    def environment(self, env_count: int, generator: np.random.Generator) -> "PettingZooEnvironment":
        from squall_envs.pettingzoo_env.vector_env import PettingZooEnvironment

        return PettingZooEnvironment(self, env_count, generator)

    def has_reliable_score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> bool:
        return world_metrics.get("episodes", 0) >= SCORE_WINDOW_EPISODES

    def get_notes(self) -> list[str]:
        if len(self.groups) == self.agents:
            return ["Each agent is in a separate group, so no parameters are shared. Set `task.groups` to share them."]
        sizes = ", ".join(f"{name} ({len(members)})" for name, members in self.groups.items())
        return [f"Agents share parameters only within their groups: {sizes}."] if sizes else []

    def _resolve_groups(self, patterns_by_group: Mapping[str, list[int | str]]) -> dict[str, list[int]]:
        """Return the agent indices of each group. Raise BadSetting unless every agent is in exactly one group."""
        names = list(map(str, self.agent_names))
        group_by_agent: dict[int, str] = {}
        for group, patterns in patterns_by_group.items():
            for pattern in patterns:
                matches = [
                    agent
                    for agent, name in enumerate(names)
                    if pattern in (agent, name) or fnmatchcase(name, str(pattern))
                ]
                if not matches:
                    raise BadSetting(
                        f"groups.{group}",
                        f"'{pattern}' matches no agent. {format_suggestion(str(pattern), names[:50])}",
                    )
                for agent in matches:
                    if group_by_agent.setdefault(agent, group) != group:
                        raise BadSetting(
                            f"groups.{group}",
                            f"{names[agent]} is already in the group '{group_by_agent[agent]}'. "
                            "Put each agent in exactly one group.",
                        )
        groups: dict[str, list[int]] = {}
        for agent, name in enumerate(names):
            if agent not in group_by_agent:
                raise BadSetting("groups", f"{name} is in no group. Add it to an existing group or to a new one.")
            groups.setdefault(group_by_agent[agent], []).append(agent)
        return groups
