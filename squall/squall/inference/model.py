"""`squall.load`: predictions and torch modules from the trained model of a run."""

from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import safetensors.numpy

from squall.run_directory import EXPERIMENT_FILE, MODEL_FILE
from squall.run_directory.results import Result
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.config.migrations import infer_learner_kind
from squall_core.errors import BadInput, BadSetting
from squall_core.interfaces.predictor import POLICY_TABLE_KEY, HasTorchModule, Predictor, SavedModel
from squall_core.node.checkpoints import read_metadata

if TYPE_CHECKING:
    import torch

    from squall.planning.plan import Plan
    from squall_core.interfaces.learner import LearnerSettings
    from squall_core.interfaces.task import Task


def load(run_directory: str | PathLike[str]) -> "Model":
    """Open the model in `run_directory`. The run must have ended."""
    return Model(Result.open(run_directory))


class Model:
    """The trained models of all agents of a run. Create it with `squall.load`."""

    arrays: NamedArrays
    """All of model.safetensors. The first axis is the agent, and has length 1 for a server's model."""

    def __init__(self, result: Result) -> None:
        self.run_directory, self._has_groups = result.folder, "groups" in result.summary
        self._predictors: dict[int, Predictor] = {}
        try:
            self.arrays = safetensors.numpy.load_file(result.folder / MODEL_FILE)
        except (OSError, safetensors.SafetensorError) as error:
            raise BadInput(f"{result.folder / MODEL_FILE}: cannot read this file ({error}).") from None

    def predict(self, batch: Any, *, agent: int | None = None, allowed: Any = None) -> Array:
        """Return the most likely action for each observation, or the label for each sample.

        Args:
            batch: State indices for a finite MDP or a game. For a `dataset`, rows in the file's column order
                without the label. Otherwise raw observations, batched as in a Gymnasium vector environment.
            agent: Whose model to use. It is required where the agents' policies differ by design.
            allowed: Action masks [n, actions], if the observations do not contain them.
        """
        predictor = self.get_predictor(agent or 0)
        if agent is None and predictor.requires_agent:
            raise self._create_agent_error(agent)
        return predictor.predict(batch, allowed)

    def policy(self, agent: int) -> Floats:
        """Return the action probabilities [S, A] of `agent`, for a finite MDP or a game."""
        if POLICY_TABLE_KEY not in self.arrays:
            raise BadInput(f"{self.run_directory}: this run's policy is not a table. Use `predict`.")
        (model := self._select_agent(agent)).require_trained()
        return np.atleast_2d(model.arrays[POLICY_TABLE_KEY])[:, : model.open_task().action_counts[agent]]

    def module(self, *, agent: int = 0, head: Literal["policy", "value"] = "policy") -> "torch.nn.Module":
        """Return the network as a torch module that works without squall.

        It maps the output of `encode` to logits, or to mean actions in [-1, 1]. With head="value" it gives
        returns multiplied by `arrays["reward_scale"]`. With `learner.model` it is the user's module.
        """
        predictor = self.get_predictor(agent)
        if not isinstance(predictor, HasTorchModule) or (module := predictor.export_module(head)) is None:
            raise self._create_module_error()
        return module

    def encode(self, batch: Any, *, agent: int = 0) -> "torch.Tensor":
        """Convert raw observations to the input of `module`: flat and one-hot, or channels-first images."""
        if not isinstance(predictor := self.get_predictor(agent), HasTorchModule):
            raise self._create_module_error()
        return predictor.encode_inputs(batch)

    def get_predictor(self, agent: int) -> Predictor:
        """Return the predictor of `agent`, which the learner's settings build from its arrays on first use."""
        if agent not in self._predictors:
            try:
                self._predictors[agent] = self._learner_settings.load_predictor(self._select_agent(agent))
            except BadSetting as error:
                raise BadInput(f"{self.run_directory / EXPERIMENT_FILE}: learner.{error.key}: {error}") from None
            except ValueError as error:  # A custom network may have changed since the run.
                fix = "Make `learner.model` build the network that the run trained."
                raise BadInput(f"{self.run_directory / MODEL_FILE}: {error}. {fix}") from None
        return self._predictors[agent]

    @cached_property
    def task(self) -> "Task":
        """The run's task. Opening it imports the modules that the experiment names."""
        return self._plan.task

    @cached_property
    def _plan(self) -> "Plan":
        from squall.planning.loader import load_plan

        return load_plan(self.run_directory / EXPERIMENT_FILE, check_data=False)

    @cached_property
    def _learner_settings(self) -> "LearnerSettings":
        """The run's `learner` section, or without the experiment file, the defaults of the model's kind."""
        from squall.config.registry import LEARNERS
        from squall.planning.loader import read_learner
        from squall_core.interfaces.learner import LearnerSettings

        if (self.run_directory / EXPERIMENT_FILE).exists():
            return read_learner(self.run_directory / EXPERIMENT_FILE)
        kind = read_metadata(self.run_directory / MODEL_FILE).get("learner") or infer_learner_kind(self.arrays)
        return LearnerSettings.parse(kind, LEARNERS)

    @property
    def _agent_count(self) -> int:
        return len(next(iter(self.arrays.values())))

    def _select_agent(self, agent: int) -> SavedModel:
        if not 0 <= agent < self._agent_count:
            raise self._create_agent_error(agent)
        arrays = {name: array[agent] for name, array in self.arrays.items()}
        return SavedModel(
            self.run_directory, agent, arrays, self._has_groups, lambda: self.task, lambda: self._plan.experiment.seed
        )

    def _create_agent_error(self, agent: int | None) -> BadInput:
        return BadInput(
            f"agent={agent}: expected the index of one of this model's agents, from 0 to {self._agent_count - 1}."
        )

    def _create_module_error(self) -> BadInput:
        return BadInput(f"{self.run_directory}: this run's model is not a torch module. Use `predict` or `arrays`.")
