"""The settings of the tabular game learners, including which of the other players' data each learner observes."""

import math
import reprlib
from functools import partial
from typing import Annotated, ClassVar, Literal, cast

from pydantic import Field

from squall_agent.learners.games import q_learners, update_rules
from squall_agent.learners.games.gradient import ExactGradientLearner, GradientLearner
from squall_core.arrays import Floats
from squall_core.config.units import Probability
from squall_core.errors import BadSetting
from squall_core.interfaces.learner import Learner, LearnerSettings, LearnerTraits, TaskRequirement
from squall_core.interfaces.observability import ObservableFields
from squall_envs.games.equilibria import MAX_SOLVABLE_ACTIONS, solve_nash
from squall_envs.games.interface import HasPayoffs
from squall_envs.games.matrix import MAX_ACTIONS
from squall_envs.mdp.base import DiscreteTask

MAX_TABLE_ENTRIES = 2_000_000
_DECAY_UPDATES = 5


class GameLearnerSettings(LearnerSettings):
    required_task = TaskRequirement((DiscreteTask,), "a tabular task: 'game', 'clusters' or a finite MDP")
    required_fields: ClassVar[ObservableFields] = ObservableFields.LOCAL
    """What the algorithm must observe besides this player's state, action and reward."""
    needs_two_players: ClassVar[bool] = False
    max_actions: ClassVar[int] = MAX_ACTIONS

    discount: float | None = Field(None, ge=0, lt=1)
    """The discount factor, gamma. By default, the task's."""

    @property
    def observable_fields(self) -> ObservableFields:
        return self.required_fields

    def get_traits(self, task: DiscreteTask) -> LearnerTraits:
        return LearnerTraits(shares_parameters=False, observable_fields=(self.observable_fields,))

    def resolve_discount(self, task: DiscreteTask) -> float:
        return task.discount if self.discount is None else self.discount

    def get_table_shape(self, task: DiscreteTask, agent: int) -> tuple[int, ...]:
        """Return the shape of the action-value table: the states, then one axis for each observed player's actions."""
        if ObservableFields.ACTIONS in self.required_fields:
            return task.state_count, *task.action_counts
        return task.state_count, task.action_counts[agent]

    def check(self, task: DiscreteTask) -> None:
        if self.needs_two_players and task.agents != 2:
            raise BadSetting(
                "kind",
                f"'{self.kind}' is for two players, but the task has {task.agents}. "
                "Use 'wpl', 'independent-q' or 'joint-action-q'.",
            )
        if (action_count := max(task.action_counts)) > self.max_actions:
            raise BadSetting(
                "kind",
                f"'{self.kind}' supports at most {self.max_actions} actions per player, but the task has "
                f"{action_count}. Use a smaller task or another learner.",
            )
        table_shape = max((self.get_table_shape(task, agent) for agent in range(task.agents)), key=math.prod)
        if math.prod(table_shape) > MAX_TABLE_ENTRIES:
            raise BadSetting(
                "kind",
                f"'{self.kind}' would need a table of shape {reprlib.repr(table_shape)}; the limit is "
                f"{MAX_TABLE_ENTRIES:,} entries. Use a smaller task or another learner.",
            )


class QSettings(GameLearnerSettings):
    learner_class: ClassVar[type[q_learners.QLearner]]

    learning_rate: float | None = Field(None, gt=0, le=1)
    """A constant learning rate. By default, 6 / (6 + n) for a table entry with n earlier visits."""
    exploration: Probability | None = None
    """A constant probability of a random action (epsilon). By default, it decays from 100% with a state's visits."""

    def build(self, task: DiscreteTask, agent: int, seed: int) -> Learner:
        return self.learner_class(self, task, agent)


class IndependentQSettings(QSettings):
    """Q-learning that treats the other players as part of the environment."""

    learner_class = q_learners.IndependentQ


class JointActionQSettings(QSettings):
    """Q-learning over joint actions, for a team. It observes all actions and the team's mean reward."""

    learner_class, required_fields = q_learners.JointActionQ, ObservableFields.ACTIONS | ObservableFields.TEAM_REWARD


class MinimaxQSettings(QSettings):
    """Minimax-Q (Littman, 1994), for two-player zero-sum games. It observes the opponent's actions."""

    learner_class, required_fields, needs_two_players = q_learners.MinimaxQ, ObservableFields.ACTIONS, True


class NashQSettings(QSettings):
    """Nash-Q (Hu and Wellman, 2003), for two-player games. It observes the opponent's actions and rewards."""

    learner_class, required_fields = q_learners.NashQ, ObservableFields.ACTIONS | ObservableFields.REWARDS
    needs_two_players, max_actions = True, MAX_SOLVABLE_ACTIONS


class GradientSettings(GameLearnerSettings):
    initial_learning_rate: ClassVar[float]
    """The default learning rate before decay, for two actions and targets with a mean absolute deviation of 1."""

    gradient: Literal["sampled", "exact"] = "sampled"
    """`sampled` estimates the gradient from rewards. `exact`, for matrix games only, computes it from the player's
    payoffs and the other players' policies.
    """
    learning_rate: float | None = Field(None, gt=0, le=1e100)
    """A constant factor on the gradient in payoff units, which GIGA divides by sqrt(t) at update t. By default, it is
    scaled to the spread of the rewards and the number of actions, and decays except in IGA.
    """
    floor: Probability | None = None
    """The minimum probability of each action. By default, it decays toward 0."""
    start: list[Annotated[float, Field(ge=0)]] | None = None
    """The initial policy, one probability per action. By default, it is biased toward a random action in a matrix
    game, and uniform otherwise.
    """

    @property
    def observable_fields(self) -> ObservableFields:
        return ObservableFields.STRATEGIES if self.gradient == "exact" else ObservableFields.LOCAL

    def build_direction(self, task: DiscreteTask, agent: int) -> update_rules.Direction:
        return update_rules.compute_advantages

    def compute_decay(self, update_counts: Floats) -> Floats | float:
        """Return the factor on the learning rate of each state. `update_counts` includes the current update."""
        return (1 + update_counts / _DECAY_UPDATES) ** -0.5 if self.learning_rate is None else 1.0

    def check(self, task: DiscreteTask) -> None:
        self.check_players(task, range(task.agents))

    def check_players(self, task: DiscreteTask, agents: range) -> None:
        """Raise BadSetting unless these settings are valid for `agents`, the players that use them."""
        super().check(task)
        if not isinstance(task, HasPayoffs) and self.gradient == "exact":
            raise BadSetting("gradient", "'exact' needs a matrix game. Use 'sampled'.")
        for agent in agents:
            action_count = task.action_counts[agent]
            if self.floor and self.floor * action_count >= 1:
                raise BadSetting(
                    "floor",
                    f"got {self.floor:g}, but player {agent} has {action_count} actions; "
                    f"expected a value below {1 / action_count:.3g}.",
                )
            if self.start is not None and (len(self.start) != action_count or abs(sum(self.start) - 1) > 0.02):
                raise BadSetting(
                    "start",
                    f"got {reprlib.repr(self.start)}, but player {agent} has {action_count} actions; "
                    f"expected {action_count} probabilities that sum to 1.",
                )

    def build(self, task: DiscreteTask, agent: int, seed: int) -> Learner:
        return (ExactGradientLearner if self.gradient == "exact" else GradientLearner)(self, task, agent, seed)


class IgaSettings(GradientSettings):
    """Infinitesimal gradient ascent (IGA): policy gradient ascent with a constant learning rate."""

    initial_learning_rate = 0.05

    def compute_decay(self, update_counts: Floats) -> float:
        return 1.0


class GigaSettings(GradientSettings):
    """Generalized infinitesimal gradient ascent (GIGA): IGA with a learning rate that decays as 1 / sqrt(t)."""

    initial_learning_rate = 0.5

    def compute_decay(self, update_counts: Floats) -> Floats:
        return update_counts**-0.5


class WolfIgaSettings(GradientSettings):
    """Win or learn fast (WoLF-IGA): IGA with larger steps while losing. The player is given its equilibrium policy."""

    initial_learning_rate = 0.05
    needs_two_players, max_actions = True, MAX_SOLVABLE_ACTIONS

    losing_factor: float = Field(4.0, ge=1, le=1e6)
    """The factor on the learning rate while the expected payoff is at most that of the equilibrium policy."""

    def build_direction(self, task: DiscreteTask, agent: int) -> update_rules.Direction:
        equilibrium = solve_nash(*cast(HasPayoffs, task).payoffs)[agent]
        return partial(update_rules.compute_wolf_direction, equilibrium=equilibrium, losing_factor=self.losing_factor)

    def check_players(self, task: DiscreteTask, agents: range) -> None:
        super().check_players(task, agents)
        if not isinstance(task, HasPayoffs):
            raise BadSetting("kind", "'wolf-iga' needs a matrix game, to compute its equilibrium. Use 'wpl'.")


class WplSettings(GradientSettings):
    """The weighted policy learner (WPL): gradient ascent that slows down as a probability moves toward 0 or 1."""

    initial_learning_rate = 0.3

    def build_direction(self, task: DiscreteTask, agent: int) -> update_rules.Direction:
        return update_rules.compute_wpl_direction
