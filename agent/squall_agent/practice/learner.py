"""The learner of Practice, an auxiliary task that trains the first two convolutions of the A3C workers' network.

It minimizes mean((f(s, a) - (s' - s))^2), equation 3.2 of Pattnaik (2021), over the pixels of the newest frame.
"""

import math
from collections import deque
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from squall_agent.networks.actor_critic import ActorCriticNetwork
from squall_agent.networks.cnn_encoder import CnnEncoder
from squall_agent.networks.factory import build_network, find_encoder_slice, select_device
from squall_agent.networks.flat_parameters import FlatParameters, OutputLayer, build_hidden_layers
from squall_agent.practice.experience import build_record_dtype, build_transition_records, extract_last_channel
from squall_agent.rl.env_runner import EnvRunner
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.auxiliary_learner import AuxiliaryLearner
from squall_core.interfaces.task_protocols import EnvTask
from squall_core.randomness import restore_generator, serialize_generator, stream

if TYPE_CHECKING:
    from squall_agent.learners.on_policy.settings import A3cSettings

_LOSS_WINDOW_BATCHES = 16


class FrameDifferencePredictor(nn.Module):
    """f(s, a): a CNN with the workers' architecture, and an MLP head on its features and the action."""

    def __init__(self, settings: "A3cSettings", policy_network: ActorCriticNetwork, frame_size: int) -> None:
        super().__init__()
        self.cnn = CnnEncoder(policy_network.encoder.space.shape or (), settings.filters)
        sizes = [self.cnn.output_size + policy_network.decoder.size, *settings.hidden]
        self.head = nn.Sequential(*build_hidden_layers(sizes, nn.ReLU), OutputLayer(sizes[-1], frame_size))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        features = self.cnn(observations)
        return self.head(torch.cat((features, actions.to(features.device)), 1))


class PracticeLearner(AuxiliaryLearner):
    """Trains a FrameDifferencePredictor. Its copy of the workers' network only selects actions."""

    def __init__(self, settings: "A3cSettings", task: EnvTask, seed: int) -> None:
        assert settings.practice is not None
        self._settings, self._generator = settings.practice, stream(seed, "practice")
        self._policy = build_network(settings, task, seed)
        self._record_dtype = build_record_dtype(self._policy.module)
        predictor = FrameDifferencePredictor(settings, self._policy.module, self._record_dtype["next_frame"].itemsize)
        # `build_network` uses the same random stream, so these convolutions get the workers' initial weights.
        self._predictor = FlatParameters(predictor, stream(seed, "network"), gain=settings.gain)
        # Only a few of thousands of pixels change per step, so gradients are too small for the default epsilon.
        self._predictor.optimizer.epsilon = 1e-8
        for flat_parameters in (self._predictor, self._policy):
            flat_parameters.move_to(select_device(settings, self._policy.module))
        self._encoder_slice = find_encoder_slice(self._predictor, predictor.cnn)
        # One runner per subtask, so that every batch covers all of them.
        subtask_agents = [agents[0] for agents in task.get_subtask_agents().values()] or [0]
        env_count = math.ceil(self._settings.batch / len(subtask_agents))
        self._env_runners = [EnvRunner(task, agent, env_count, 1, self._generator) for agent in subtask_agents]
        self._replay_buffer, self._stored_count = np.empty(self._settings.replay, self._record_dtype), 0
        self._recent_losses: deque[float] = deque(maxlen=_LOSS_WINDOW_BATCHES)
        self._negative_gradient: Floats | None = None
        self.policy_parameter_count, self.step_count, self.loss = len(self._policy.weights), 0, None

    def train_on_rollouts(self, batch_count: int, policy_parameters: Floats | None) -> None:
        """Collect and train on `batch_count` batches, acting with `policy_parameters`, or randomly if that is None."""
        network = self._policy.module
        if policy_parameters is not None:
            self._policy.load(policy_parameters)

        def select_random_actions(observations: Array, noise: Array) -> Array:
            return network.select_from_outputs(torch.zeros(noise.shape), noise)

        for _ in range(batch_count):
            rollouts = [
                runner.collect_rollout(network, 1, 0, select_random_actions if policy_parameters is None else None)
                for runner in self._env_runners
            ]
            records = np.concatenate(
                [build_transition_records(network, rollout, np.flatnonzero(rollout.valid)) for rollout in rollouts]
            )
            self.step_count += len(records)
            self._train_on_records(records)

    def train_on_transitions(self, payload: bytes | memoryview) -> None:
        """Train on a worker's records. Ignore a `payload` that is not a whole number of records."""
        if len(payload) % self._record_dtype.itemsize == 0:
            self._train_on_records(np.frombuffer(payload, self._record_dtype))

    def get_encoder_weights(self) -> Floats:
        return self._predictor.weights[self._encoder_slice].copy()

    def get_negative_gradient(self) -> Floats | None:
        return self._negative_gradient

    def state(self) -> NamedArrays:
        return {
            "steps": np.array(self.step_count),
            "generator": serialize_generator(self._generator),
            **self._predictor.state(),
        }

    def restore(self, state: NamedArrays) -> None:
        self.step_count = int(state["steps"])
        restore_generator(self._generator, state["generator"])
        self._predictor.restore(state)

    def _train_on_records(self, records: Array) -> None:
        """Take one Adam step on `records`, or on a sample of the replay buffer if there is one."""
        if not len(records):
            return
        records = self._store_and_sample(records) if len(self._replay_buffer) else records
        observations, actions = records["observation"].copy(), torch.from_numpy(records["action"].copy())
        frames = extract_last_channel(self._policy.module, observations)
        targets = torch.from_numpy(np.subtract(records["next_frame"], frames, dtype=np.float32) / 255)
        predictions = self._predictor.module(torch.from_numpy(observations), actions)
        loss = nn.functional.mse_loss(predictions, targets.to(predictions.device))
        negative_gradient = self._predictor.compute_negative_gradient(loss)
        self._predictor.apply_negative_gradient(negative_gradient, self._settings.learning_rate)
        self._negative_gradient = negative_gradient[self._encoder_slice].copy()
        self._recent_losses.append(loss.item())
        self.loss = float(np.mean(self._recent_losses))

    def _store_and_sample(self, records: Array) -> Array:
        """Add `records` to the replay buffer, and return a uniform sample of the same size."""
        capacity = len(self._replay_buffer)
        self._replay_buffer[(self._stored_count + np.arange(len(records))) % capacity] = records
        self._stored_count += len(records)
        return self._replay_buffer[self._generator.integers(min(self._stored_count, capacity), size=len(records))]
