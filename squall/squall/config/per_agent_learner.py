"""The `mixed` learner, which assigns a different learning algorithm to each player of a tabular task."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, SerializeAsAny

from squall.config.registry import LEARNERS
from squall_agent.learners.games.settings import GradientSettings
from squall_core.errors import BadSetting, prefix_error_key
from squall_core.interfaces.learner import (
    Learner,
    LearnerSettings,
    LearnerTraits,
    TaskRequirement,
    require_task_interface,
)
from squall_core.interfaces.task import Task
from squall_envs.mdp.base import DiscreteTask


def _parse_learner(raw_value: Any) -> LearnerSettings:
    return LearnerSettings.parse(raw_value, LEARNERS)


class PerAgentLearnerSettings(LearnerSettings):
    """A different learner for each player. A list under `learner` is shorthand for this kind."""

    required_task = TaskRequirement((DiscreteTask,), "a tabular task: 'game', 'clusters' or a finite MDP")

    players: list[Annotated[SerializeAsAny[LearnerSettings], BeforeValidator(_parse_learner)]]
    """One learner section for each player, in order."""

    def resolve_defaults(self, task: DiscreteTask, base_directory: Path) -> Self:
        for index, player in enumerate(self.players):
            with prefix_error_key(f"players.{index}"):
                require_task_interface(player, task)
        players = [player.resolve_defaults(task, base_directory) for player in self.players]
        return self.model_copy(update={"players": players})

    def check(self, task: DiscreteTask) -> None:
        if len(self.players) != task.agents:
            raise BadSetting("players", f"expected {task.agents} learners, one per player; got {len(self.players)}.")
        for index, player in enumerate(self.players):
            with prefix_error_key(f"players.{index}"):
                if isinstance(player, PerAgentLearnerSettings):
                    raise BadSetting("kind", "'mixed' learners cannot be nested. Specify one learner for this player.")
                if isinstance(player, GradientSettings):
                    player.check_players(task, range(index, index + 1))
                else:
                    player.check(task)

    def get_traits(self, task: DiscreteTask) -> LearnerTraits:
        player_traits = [player.get_traits(task) for player in self.players]
        return LearnerTraits(
            shares_parameters=False,
            observable_fields=[traits.get_observable_fields(index) for index, traits in enumerate(player_traits)],
            extras=tuple(
                extra for player in self.players for extra in (*player.extras, *player.get_traits(task).extras)
            ),
        )

    def build(self, task: Task, agent: int, seed: int) -> Learner:
        return self.players[agent].build(task, agent, seed)
