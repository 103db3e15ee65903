"""The `gymnasium` task: each agent steps its own vector of Gymnasium environments.

Gymnasium is an optional dependency, so it is imported inside the functions that need it.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, field_validator

from squall_core.arrays import Floats, NamedArrays
from squall_core.config.plugins import IN_PROCESS_PREFIX, import_attribute
from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.errors import BadSetting, format_error_location
from squall_core.interfaces.task import SCORE_WINDOW_EPISODES, Task, TaskSettings

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import VectorEnv


class GymnasiumSettings(TaskSettings):
    """Each agent trains on its own copies of a Gymnasium environment."""

    extras = ("gymnasium",)
    default_learner = "ppo"
    default_exchange = "rounds"
    default_period: ClassVar[float] = 0.05
    default_stop = StopCriteria(steps=1_000_000)

    env: list[str] = Field(min_length=1)
    """A registered id, `module:ID` or `module:factory`. The entries of a list are assigned to agents round-robin."""
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies a default)
    """Keyword arguments for the environment's constructor or factory."""
    copies: Count = Field(8, le=4096)
    """The number of environments that each agent steps at once."""

    @field_validator("env", mode="before")
    @classmethod
    def _wrap_in_list(cls, raw_value: Any) -> Any:
        return [raw_value] if isinstance(raw_value, str) else raw_value

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> "GymnasiumTask":
        return GymnasiumTask(self, resolve_agent_count(len(self.env), agent_count, "env"))

    def list_modules(self) -> list[str]:
        return [name.partition(":")[0] for name in self.env if ":" in name]


def resolve_agent_count(env_count: int, agent_count: int | None, key: str) -> int:
    """Return `agent_count` or its default. Each of the `env_count` entries of the setting `key` needs an agent."""
    if agent_count is not None and agent_count < env_count:
        raise BadSetting(
            key, f"got {env_count} environments for {agent_count} agents. Set `agents` to at least {env_count}."
        )
    return agent_count or max(4, env_count)


class GymnasiumTask(Task):
    """Implements `EnvTask`. The score is the mean return of the most recent episodes of all agents.

    Each agent reports the array "episodes" [n, 2], with the end time and the return of each of its recent episodes.
    """

    score_name = "mean return"

    def __init__(self, settings: GymnasiumSettings, agent_count: int) -> None:
        from squall_envs.spaces import ActionDecoder, ObservationEncoder

        self.agents, self.copies, self._settings = agent_count, settings.copies, settings
        self.env_names = list(dict.fromkeys(settings.env))
        self._needs_box2d = False
        self.discount: float | None = None
        """The discount factor that the last environment suggests in its `metadata`."""
        first_spaces, *other_spaces = map(self._probe_env, self.env_names)
        self.observation_space, self.action_space = first_spaces
        signature = ObservationEncoder(self.observation_space).signature
        ActionDecoder(self.action_space)  # Rejects unsupported spaces.
        for name, (observation_space, action_space) in zip(self.env_names[1:], other_spaces, strict=True):
            if action_space != self.action_space or ObservationEncoder(observation_space).signature != signature:
                raise BadSetting(
                    "env",
                    f"{self.env_names[0]} has the spaces {first_spaces}, but {name} has "
                    f"{(observation_space, action_space)}. Agents share one network, so list environments with "
                    "matching spaces.",
                )

    def list_extras(self) -> tuple[str, ...]:
        return ("box2d",) if self._needs_box2d else ()

    def copy_with_envs(self, names: Sequence[str]) -> "GymnasiumTask":
        """Return a task for evaluation on the environments `names`. Raise BadSetting if their spaces differ."""
        # One training environment goes first, so that the constructor compares the new spaces with its spaces.
        task = GymnasiumTask(self._settings.model_copy(update={"env": [self.env_names[0], *names]}), len(names))
        task.env_names = list(dict.fromkeys(names))
        return task

    def name_for(self, agent: int) -> str:
        """Return the name of the environment that `agent` trains on."""
        return self._settings.env[agent % len(self._settings.env)]

    def single(self, name: str, **kwargs: Any) -> "Env[Any, Any]":
        """Create one instance of the environment `name`. `kwargs` override those of the settings."""
        import gymnasium

        from squall_envs.gymnasium_env.wrappers import DropInfoWrapper

        if factory := _find_factory(name):
            return DropInfoWrapper(factory(**self._settings.kwargs | kwargs))
        return DropInfoWrapper(gymnasium.make(name, **self._settings.kwargs | {"disable_env_checker": True} | kwargs))

    def vector(self, name: str, copies: int) -> "VectorEnv[Any, Any, Any]":
        """Create a vector of `copies` environments with next-step autoreset: the step after an episode only resets."""
        import gymnasium
        from gymnasium.vector import AutoresetMode, SyncVectorEnv

        spec = None if _find_factory(name) else gymnasium.registry.get(name.rpartition(":")[2])
        # A native vector implementation is much faster, but a third party's may not accept the same arguments.
        if (
            spec is not None
            and spec.vector_entry_point
            and (spec.namespace == "squall" or not (self._settings.kwargs or spec.additional_wrappers))
        ):
            native_env = gymnasium.make_vec(spec, copies, **self._settings.kwargs)
            if native_env.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
                return native_env
            native_env.close()
        return SyncVectorEnv([lambda: self.single(name)] * copies, copy=False)

    def score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> float | None:
        returns = _collect_recent_returns(agent_arrays)
        return float(returns.mean()) if len(returns) else None

    def is_valid_snapshot(self, agent: int, arrays: NamedArrays) -> bool:
        return "episodes" not in arrays or arrays["episodes"].shape[1:] == (2,)

    def has_reliable_score(self, world_metrics: Mapping[str, float], agent_arrays: Sequence[NamedArrays]) -> bool:
        return len(_collect_recent_returns(agent_arrays)) == SCORE_WINDOW_EPISODES

    def get_subtask_agents(self) -> dict[str, list[int]]:
        names = self.env_names if len(self.env_names) > 1 else []
        return {name: [agent for agent in range(self.agents) if self.name_for(agent) == name] for name in names}

    def _probe_env(self, name: str) -> tuple[Any, Any]:
        """Create the environment once, set `discount` and `_needs_box2d`, and return its observation and action space.

        Raise BadSetting if it cannot be created.
        """
        import gymnasium

        try:
            with warnings.catch_warnings(action="ignore"):
                env = self.single(name)
            env.close()
            self._needs_box2d |= ".box2d." in type(env.unwrapped).__module__
            self.discount = env.metadata.get("discount")
            return env.observation_space, env.action_space
        except gymnasium.error.DependencyNotInstalled as error:
            box2d_message = "this needs Box2D. Install it with: pip install 'squall[box2d]'"
            raise BadSetting("env", f"'{name}': {box2d_message if 'Box2D' in str(error) else error}") from None
        except gymnasium.error.Error as error:  # Gymnasium's message suggests a similar id or the current version.
            raise BadSetting("env", f"'{name}': {error} Write a custom id as module:ID.") from None
        except BadSetting:
            raise
        except Exception as error:
            raise BadSetting(
                "env", f"cannot create '{name}' ({format_error_location(error)}). Check `env` and `kwargs`."
            ) from error


def _find_factory(name: str) -> Callable[..., Any] | None:
    """Return the factory that `name` refers to as module:attribute, or None if `name` is a Gymnasium id.

    The attribute is a class, a function, or an environment instance, which the factory deep-copies.
    """
    import gymnasium

    module, colon, attribute = name.partition(":")
    if not colon or "-" in attribute or "/" in attribute:
        return None
    if f"{module}:" != IN_PROCESS_PREFIX:
        import_attribute(f"{module}:__name__", "env")  # The import may register `attribute` as an unversioned id.
        if any(spec.name == attribute and not spec.namespace for spec in gymnasium.registry.values()):
            return None
    target = import_attribute(name, "env")
    return target if callable(target) else partial(copy.deepcopy, target)


def _collect_recent_returns(agent_arrays: Sequence[NamedArrays]) -> Floats:
    """Return the returns of the last SCORE_WINDOW_EPISODES episodes of all agents, ordered by end time."""
    episodes = np.concatenate(
        [np.zeros((0, 2)), *(arrays["episodes"] for arrays in agent_arrays if "episodes" in arrays)]
    )
    return episodes[np.argsort(episodes[:, 0], kind="stable")[-SCORE_WINDOW_EPISODES:], 1]
