"""The settings of the learners `actor-critic`, `ppo` and `a3c`. Importing this module does not import torch."""

import math
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import Field, field_validator

from squall_agent.networks.settings import MAX_PARAMETER_COUNT, NeuralSettings
from squall_core.config.practice import PracticeSettings
from squall_core.config.settings import DerivedDefault, require_extra
from squall_core.config.units import Count
from squall_core.errors import BadSetting
from squall_core.interfaces.auxiliary_learner import AuxiliaryLearner
from squall_core.interfaces.learner import Learner, LearnerTraits, TaskRequirement
from squall_core.interfaces.observability import ObservableFields
from squall_core.interfaces.predictor import Predictor, SavedModel
from squall_core.interfaces.task import Task
from squall_core.interfaces.task_protocols import EnvTask, HasDiscount, MultiAgentTask

if TYPE_CHECKING:
    from squall_envs.spaces import ActionDecoder, ObservationEncoder

_MAX_ROLLOUT_ELEMENTS = 1_000_000_000
_MAX_REPLAY_BYTES = 8 << 30
_ESTIMATED_EPISODE_STEPS = 200
_PPO_MULTI_AGENT_DEFAULTS = {"horizon": 16, "discount": 0.95, "learning_rate": 1e-3}
_A3C_IMAGE_DEFAULTS = {"hidden": [512], "gain": 2**0.5, "rewards": "clipped", "learning_rate": 8e-4}


class OnPolicySettings(NeuralSettings):
    extras = ("torch",)
    required_task = TaskRequirement((EnvTask,), "the task 'gymnasium' or 'pong' (on 'pettingzoo', use 'ppo')")

    filters: list[Annotated[Count, Field(le=1024)]] = Field([32, 64, 64], min_length=2, max_length=3)
    """The output channels of each of the two or three convolutions that encode image observations."""
    hidden: list[Count] = Field([64, 64], max_length=32)
    """The number of units in each hidden layer."""
    gain: float = Field(1.0, gt=0, le=100)
    """The initialization gain: hidden weights start with a standard deviation of gain / sqrt(fan-in)."""
    rewards: Literal["scaled", "clipped"] = "scaled"
    """`scaled` divides rewards by the standard deviation of the discounted return. `clipped` clips them to [-1, 1]."""
    device: Literal["auto", "cpu"] = "auto"
    """With `auto`, the built-in convolutional network uses a CUDA GPU if one is available."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The activation function of the hidden layers."""
    networks: Literal["merged", "separate"] = "separate"
    """Whether the policy and value heads share their hidden layers (`merged`). Convolutions are always shared."""
    scale_observations: Annotated[bool, DerivedDefault] = True
    """Standardize observations with their running mean and standard deviation. By default, true without a `model`."""
    learning_rate: float = Field(2e-3, gt=0)
    """Adam's learning rate."""
    discount: float = Field(0.997, ge=0, le=1)
    """The discount factor, gamma."""
    entropy: float = Field(0.003, ge=0)
    """The coefficient of the entropy bonus."""

    def resolve_defaults(self, task: EnvTask | MultiAgentTask, base_directory: Path) -> Self:
        defaults = self._get_task_defaults(task) | ({"scale_observations": False} if self.model else {})
        unset_defaults = {key: defaults[key] for key in defaults.keys() - self.model_fields_set}
        return super().resolve_defaults(task, base_directory).model_copy(update=unset_defaults)

    def check(self, task: EnvTask | MultiAgentTask) -> None:
        self._check_sizes(task, 0)

    def load_predictor(self, model: SavedModel) -> Predictor:
        require_extra("gymnasium")
        from squall_agent.learners.on_policy.predictor import ActorCriticPredictor

        return ActorCriticPredictor(self, model)

    def check_build(self, task: EnvTask | MultiAgentTask, seed: int) -> None:
        """Build one learner per group, so that a bad `model` or `init` is rejected before the run starts."""
        if self.model or self.init:
            for members in task.groups.values() or [[0]]:
                self.build(task, members[0], seed)

    def _get_task_defaults(self, task: EnvTask | MultiAgentTask) -> dict[str, Any]:
        """Return the defaults that replace the declared ones on `task`."""
        return {}

    def _check_sizes(self, task: EnvTask | MultiAgentTask, agent: int) -> None:
        """Raise BadSetting if the network or one rollout of `agent` is estimated to be too large."""
        encoder, decoder = _build_codecs(task, agent)
        input_size = encoder.size
        if encoder.is_image:  # The first two convolutions have a total stride of 8 on both spatial axes.
            input_size = math.prod(sorted(encoder.shape)[-2:]) // 8**2 * self.filters[-1]
        weight_count = (2 if self.networks == "separate" else 1) * sum(
            fan_in * fan_out for fan_in, fan_out in pairwise([input_size, *self.hidden, decoder.size])
        )
        if weight_count > MAX_PARAMETER_COUNT and not self.model:
            raise BadSetting(
                "hidden",
                f"{self.hidden} on {input_size:,} inputs needs {weight_count:,} weights; "
                f"expected at most {MAX_PARAMETER_COUNT:,}. Use smaller layers.",
            )
        if (element_count := int(self.get_traits(task).steps_per_update) * encoder.size) > _MAX_ROLLOUT_ELEMENTS:
            raise BadSetting(
                "",
                f"a rollout would hold {element_count:,} observation values; expected at most "
                f"{_MAX_ROLLOUT_ELEMENTS:,}. Lower `task.copies` ({task.copies}), or use smaller observations.",
            )


class MinibatchSettings(OnPolicySettings):
    minibatch: Count | None = 256
    """The approximate number of transitions per gradient step. With null, each step uses the whole rollout."""


class ActorCriticSettings(MinibatchSettings):
    """REINFORCE on complete episodes, with a learned value function as the baseline (Xing et al.)."""

    hidden: list[Count] = Field([256], max_length=32)
    networks: Literal["merged", "separate"] = "merged"
    learning_rate: float = Field(5e-4, gt=0)
    discount: float = Field(0.99, ge=0, le=1)
    standardize: Literal["advantages", "each-episode"] = "advantages"
    """What is standardized: the advantages of a rollout, or the returns within each episode."""

    def get_traits(self, task: EnvTask) -> LearnerTraits:
        return LearnerTraits(model_is_shared=True, steps_per_update=task.copies * _ESTIMATED_EPISODE_STEPS)

    def build(self, task: EnvTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.on_policy.actor_critic import ActorCritic

        return ActorCritic(self, task, agent, seed)


class PpoSettings(MinibatchSettings):
    """Proximal policy optimization (PPO). On `pettingzoo` it is independent PPO (IPPO)."""

    required_task = TaskRequirement((EnvTask, MultiAgentTask), "the task 'gymnasium', 'pong' or 'pettingzoo'")

    horizon: Annotated[Count, DerivedDefault] = 128
    """The rollout length, in steps per environment copy. By default, 128, or 16 on `pettingzoo`."""
    learning_rate: Annotated[float, DerivedDefault] = Field(2e-3, gt=0)
    """Adam's learning rate. By default, 0.002, or 0.001 on `pettingzoo`."""
    discount: Annotated[float, DerivedDefault] = Field(0.997, ge=0, le=1)
    """The discount factor, gamma. By default, 0.997, or 0.95 on `pettingzoo`."""
    epochs: Count = Field(8, le=1000)
    """The number of passes over each rollout."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The lambda of generalized advantage estimation (GAE)."""
    clip: float = Field(0.2, gt=0)
    """The clip range: the probability ratio of the new policy to the old is clipped to [1 - clip, 1 + clip]."""

    def check(self, task: EnvTask | MultiAgentTask) -> None:
        if not isinstance(task, MultiAgentTask):
            super().check(task)
            return
        from squall_agent.rl.parameter_sharing import has_same_spaces

        if task.holds_actions:
            raise BadSetting(
                "kind",
                "'ppo' needs a newly sampled action at every tick, but the task repeats them. Remove `task.acting`.",
            )
        for group_name, (first_agent, *other_agents) in task.groups.items():
            self._check_sizes(task, first_agent)
            for agent in other_agents:
                if not has_same_spaces(task, first_agent, agent):
                    raise BadSetting(
                        "kind",
                        f"the agents of a group share one network, but {task.agent_names[first_agent]} and "
                        f"{task.agent_names[agent]} differ in their spaces. Split `task.groups.{group_name}`.",
                    )

    def adapt_task(self, task: EnvTask | MultiAgentTask) -> Task:
        """Infer the parameter-sharing groups of a multi-agent `task` that has none."""
        if not isinstance(task, MultiAgentTask) or task.groups:
            return cast(Task, task)
        from squall_agent.rl.parameter_sharing import infer_groups

        return task.copy_with(groups=infer_groups(task))

    def get_traits(self, task: EnvTask | MultiAgentTask) -> LearnerTraits:
        is_multi_agent = isinstance(task, MultiAgentTask)
        return LearnerTraits(
            # A multi-agent run saves every agent's model, so that `predict(agent=...)` works with every exchange.
            model_is_shared=not is_multi_agent,
            ticks_per_update=self.horizon if is_multi_agent else 1,
            steps_per_update=task.copies * self.horizon,
            observable_fields=(ObservableFields.LOCAL,),
        )

    def build(self, task: EnvTask | MultiAgentTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.on_policy.multi_agent_ppo import MultiAgentPpo
        from squall_agent.learners.on_policy.ppo import Ppo

        if isinstance(task, MultiAgentTask):
            return MultiAgentPpo(self, task, agent, seed)
        return Ppo(self, task, agent, seed)

    def _get_task_defaults(self, task: EnvTask | MultiAgentTask) -> dict[str, Any]:
        return _PPO_MULTI_AGENT_DEFAULTS if isinstance(task, MultiAgentTask) else {}


class A3cSettings(OnPolicySettings):
    """Advantage actor-critic with one gradient per rollout (A3C). Some defaults differ for image observations."""

    hidden: Annotated[list[Count], DerivedDefault] = Field([128, 128], max_length=32)
    """The number of units in each hidden layer. By default, [512] for images and [128, 128] otherwise."""
    gain: Annotated[float, DerivedDefault] = Field(1.0, gt=0, le=100)
    """The initialization gain of the hidden layers. By default, sqrt(2) for images and 1 otherwise."""
    rewards: Annotated[Literal["scaled", "clipped"], DerivedDefault] = "scaled"
    """Divide rewards by the return's standard deviation, or clip to [-1, 1]. By default, `clipped` only for images."""
    activation: Literal["tanh", "relu"] = "relu"
    learning_rate: Annotated[float, DerivedDefault] = Field(4e-3, gt=0)
    """Adam's learning rate. By default, 0.0008 for images and 0.004 otherwise."""
    discount: Annotated[float, DerivedDefault] = Field(0.99, ge=0, le=1)
    """The discount factor, gamma. By default, the environment's `metadata["discount"]`, or 0.99."""
    entropy: float = Field(0.03, ge=0)
    horizon: Count = 8
    """The rollout length for one gradient, in steps per environment copy."""
    gae_lambda: float = Field(0.9, ge=0, le=1)
    """The lambda of generalized advantage estimation (GAE)."""
    value_weight: float = Field(1.0, ge=0)
    """The coefficient of the value function's mean squared error in the loss."""
    standardize: bool = True
    """Standardize the advantages of each rollout."""
    practice: PracticeSettings | None = None
    """Adds a Practice node, which trains the first two convolutions on frame prediction. A string sets `sampling`."""

    @field_validator("practice", mode="before")
    @classmethod
    def _expand_sampling_shorthand(cls, raw_value: object) -> object:
        return {"sampling": raw_value} if isinstance(raw_value, str) else raw_value

    def _get_task_defaults(self, task: EnvTask | MultiAgentTask) -> dict[str, Any]:
        discount = (task.discount if isinstance(task, HasDiscount) else None) or self.discount
        return {**(_A3C_IMAGE_DEFAULTS if _build_codecs(task, 0)[0].is_image else {}), "discount": discount}

    def check(self, task: EnvTask | MultiAgentTask) -> None:
        super().check(task)
        encoder, _ = _build_codecs(task, 0)
        if self.practice and self.model:
            raise BadSetting(
                "practice",
                f"Practice trains the built-in convolutions, but model='{self.model:.200}' replaces them. "
                "Remove `practice` or `model`.",
            )
        if self.practice and not encoder.is_image:
            raise BadSetting(
                "practice",
                f"Practice trains convolutions, so it needs images; got observations of shape {encoder.shape}. "
                "Remove `practice`, or use uint8 pixel observations.",
            )
        # A record holds one observation and at most as many bytes of the next.
        if self.practice and (replay_bytes := 2 * self.practice.replay * encoder.size) > _MAX_REPLAY_BYTES:
            raise BadSetting(
                "practice.replay",
                f"{self.practice.replay:,} transitions need up to {replay_bytes >> 30} GiB; "
                f"expected at most {_MAX_REPLAY_BYTES >> 30} GiB. Lower it.",
            )

    def get_traits(self, task: EnvTask) -> LearnerTraits:
        return LearnerTraits(
            model_is_shared=True, steps_per_update=task.copies * self.horizon, gradient_learning_rate=self.learning_rate
        )

    def build(self, task: EnvTask, agent: int, seed: int) -> Learner:
        from squall_agent.learners.on_policy.a3c import A3c, CustomModelA3c
        from squall_agent.learners.on_policy.practice_a3c import PracticeA3c

        return (CustomModelA3c if self.model else PracticeA3c if self.practice else A3c)(self, task, agent, seed)

    def build_auxiliary_learner(self, task: EnvTask, seed: int) -> AuxiliaryLearner:
        from squall_agent.practice.learner import PracticeLearner

        return PracticeLearner(self, task, seed)


def _build_codecs(task: EnvTask | MultiAgentTask, agent: int) -> "tuple[ObservationEncoder, ActionDecoder]":
    from squall_envs.spaces import build_space_codecs  # Imports Gymnasium, which is an optional dependency.

    return build_space_codecs(task, agent)
