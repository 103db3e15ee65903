"""The `pong` task: a `gymnasium` task in which each agent trains on one Pong variant."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from squall_core.config.stop_criteria import StopCriteria
from squall_core.config.units import Count
from squall_core.interfaces.task import TaskSettings
from squall_envs.gymnasium_env.task import GymnasiumSettings, GymnasiumTask, resolve_agent_count
from squall_envs.pong.variants import format_gymnasium_id, resolve_variant_names


class PongSettings(TaskSettings):
    """Each agent plays one variant of Pong against a scripted opponent."""

    extras = ("gymnasium",)
    default_learner = "a3c"
    default_exchange = "asynchronous"
    default_period: ClassVar[float] = 0.05
    default_stop = StopCriteria(score=15, steps=20_000_000)

    variants: list[str] = Field(["easy"], min_length=1)
    """Variant names, version numbers or set names. The variants are assigned to the agents round-robin."""
    observation: Literal["pixels", "state"] = "pixels"
    """`pixels` is the last four frames, as `uint8` [4, 84, 84]. `state` is a vector of 17 values."""
    copies: Count = Field(32, le=4096)
    """The number of games that each agent steps at once."""

    _resolve_variants = field_validator("variants", mode="before")(resolve_variant_names)

    def open(self, agent_count: int | None, seed: int, base_directory: Path) -> GymnasiumTask:
        env_ids, kwargs = list(map(format_gymnasium_id, self.variants)), {"observation": self.observation}
        settings = GymnasiumSettings(kind="gymnasium", env=env_ids, kwargs=kwargs, copies=self.copies)
        return GymnasiumTask(settings, resolve_agent_count(len(env_ids), agent_count, "variants"))
