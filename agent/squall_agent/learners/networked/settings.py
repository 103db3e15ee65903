"""The settings of the learner `networked-actor-critic`."""

import math
from typing import Literal

from pydantic import Field

from squall_agent.networks.settings import NeuralSettings
from squall_core.arrays import select_prefix
from squall_core.config.settings import require_extra
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.interfaces.learner import Learner, LearnerTraits, TaskRequirement
from squall_core.interfaces.predictor import Predictor, SavedModel
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_envs.mdp.base import FiniteTask

_MAX_JOINT_FEATURES = 1_000_000
_MAX_ACTIONS = 65_535


class NetworkedSettings(NeuralSettings):
    """The networked actor-critic of Lin et al. (2019). It is linear in a finite MDP, and neural on `pettingzoo`."""

    required_task = TaskRequirement((FiniteTask, MultiAgentTask), "a finite MDP or the task 'pettingzoo'")

    critic_learning_rate: float = Field(1.0, gt=0)
    """A multiplier on the critic's built-in learning rate."""
    actor_learning_rate: float = Field(1.0, ge=0)
    """A multiplier on the actor's built-in learning rate. At 0, the actor is not trained."""

    form: Literal["scale-free", "printed"] = "scale-free"
    """For finite MDPs: `printed` is the paper's update. `scale-free` needs no tuning, and tolerates message loss."""
    features: Literal["additive", "joint"] = "additive"
    """For finite MDPs without features: `additive` gives Q one term per agent, and `joint` is the full Q table."""
    bound: float = Field(10.0, gt=0, le=100)
    """For finite MDPs: the largest absolute value of an actor parameter, which in a tabular policy is a logit."""

    hidden: list[Count] = Field([128, 128], max_length=32)
    """For neural networks: the number of units in each hidden layer."""
    discount: float = Field(0.9, ge=0, lt=1)
    """For neural networks: the discount factor, gamma."""
    entropy: float = Field(0.05, ge=0)
    """For neural networks: the coefficient of the entropy bonus."""

    def check(self, task: FiniteTask | MultiAgentTask) -> None:
        if not task.action_counts:
            raise BadSetting(
                "kind",
                f"'networked-actor-critic' needs Discrete actions, at most {_MAX_ACTIONS:,} per agent, but this task "
                "has other action spaces. Use `learner: ppo`.",
            )
        if isinstance(task, FiniteTask) and (self.model or self.init):
            raise BadSetting(
                "model" if self.model else "init",
                f"got '{self.model or self.init:.200}', but a finite MDP needs no network. Remove it.",
            )
        if (action_count := max(task.action_counts)) > _MAX_ACTIONS:
            raise BadSetting(
                "kind", f"an agent has {action_count:,} actions; expected at most {_MAX_ACTIONS:,}. Use a smaller task."
            )
        if isinstance(task, MultiAgentTask):
            require_extra("torch")
            if self.form == "printed":
                raise BadSetting("form", "'printed' has a linear critic, so it needs a finite MDP. Remove `form`.")
        elif self.features == "joint" and task.feature_count is None and task.pair_count > _MAX_JOINT_FEATURES:
            # The count is exponential in the number of agents, so the message gives only its order of magnitude.
            raise BadSetting(
                "features",
                f"'joint' needs one weight per state and joint action, about 10^{math.log10(task.pair_count):.1f} "
                f"here; expected at most {_MAX_JOINT_FEATURES:,}. Use 'additive'.",
            )

    def check_build(self, task: FiniteTask | MultiAgentTask, seed: int) -> None:
        """Build every agent's learner, so that a bad `model` or `init` is rejected before the run starts."""
        for agent in range(task.agents) if self.model or self.init else ():
            self.build(task, agent, seed)

    def get_traits(self, task: FiniteTask | MultiAgentTask) -> LearnerTraits:
        return LearnerTraits(extras=("torch",) if isinstance(task, MultiAgentTask) else ())

    def load_predictor(self, model: SavedModel) -> Predictor:
        if not select_prefix("actor", model.arrays):  # A finite MDP's policy is a table.
            return super().load_predictor(model)
        from squall_agent.learners.networked.predictor import NetworkedActorPredictor

        return NetworkedActorPredictor(self, model)

    def build(self, task: FiniteTask | MultiAgentTask, agent: int, seed: int) -> Learner:
        if isinstance(task, MultiAgentTask):
            from squall_agent.learners.networked.neural import NeuralActorCritic

            return NeuralActorCritic(self, task, agent, seed)
        from squall_agent.learners.networked.linear import LinearActorCritic
        from squall_agent.learners.networked.reference import ReferenceActorCritic

        return (ReferenceActorCritic if self.form == "printed" else LinearActorCritic)(self, task, agent, seed)
