"""The networked actor-critic with neural networks, for multi-agent tasks with vector states and discrete actions.

The critic is additive and discounted: Q(s, a) = V(s) + sum_j u_j(s, a_j), where u_j is the effect of agent j's action
in the global state s. The actor maps the agent's local observation to logits. Both train on a short replay buffer.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from squall_agent.learners.networked import losses
from squall_agent.learners.networked.networks import build_actor, build_critic, compute_logits
from squall_agent.networks import weight_loading
from squall_agent.networks.flat_parameters import FlatParameters
from squall_agent.networks.numpy_mlp import normalize_inputs, run_mlp
from squall_agent.rl.normalization import RunningMeanStd
from squall_agent.rl.replay_buffer import ReplayBuffer
from squall_core.arrays import Floats, Ints, NamedArrays, add_prefix, select_prefix
from squall_core.interfaces.learner import Learner, Policy, Shared, Snapshot, Update
from squall_core.interfaces.parameter_layout import Layout, Segment
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_core.randomness import restore_generator, serialize_generator, stream
from squall_envs.spaces import build_space_codecs
from squall_protos.wire_pb2 import Step

if TYPE_CHECKING:
    from squall_agent.learners.networked.settings import NetworkedSettings

_BASE_CRITIC_LEARNING_RATE, _BASE_ACTOR_LEARNING_RATE = 1e-3, 3e-4
_MAX_REPLAY_TRANSITIONS = 16_384
_MAX_REPLAY_ELEMENTS = 100_000_000
_MINIBATCH_SIZE = 256
_TRANSITIONS_PER_GRADIENT_STEP = 32
_MAX_GRADIENT_STEPS_PER_UPDATE = 64
_WARM_UP_TRANSITIONS = 2048
_MAX_PROBE_STATES = 64
_STATISTICS_WINDOW_TRANSITIONS = 10_000


class NeuralActorCritic(Learner):
    """The shared vector, which agents average with each other, holds the critic's weights and its `statistics`.

    Those are the moving averages of r, r^2 and the squared TD error, which set the scale of the critic's outputs.
    They are shared because agents that each normalized their local reward would not maximize the team's reward.
    """

    def __init__(self, settings: "NetworkedSettings", task: MultiAgentTask, agent: int, seed: int) -> None:
        self._settings, self._task, self._agent = settings, task, agent
        self._observation_size = build_space_codecs(task, agent)[0].size
        self._critic = build_critic(settings, task, stream(seed, "critic"))
        self._actor = build_actor(settings, task, agent, stream(seed, "actor", agent))
        self._state_normalizer = RunningMeanStd(task.state_size)
        self._observation_normalizer = RunningMeanStd(self._observation_size)
        # The index of each agent's u_j(s, 0) among the critic's outputs. Output 0 is V.
        self._effect_offsets = torch.tensor(np.cumsum((1, *task.action_counts[:-1])))
        self.layout = Layout(
            {"critic": Segment(self._critic.weights.shape), "statistics": Segment((3,), is_buffer=True)}
        )
        max_capacity = max(_MINIBATCH_SIZE, _MAX_REPLAY_ELEMENTS // (2 * task.state_size + self._observation_size))
        self._replay_buffer = ReplayBuffer(task, min(_MAX_REPLAY_TRANSITIONS, max_capacity))
        self._generator = stream(seed, "minibatches", agent)
        self._probe_states = np.zeros((0, task.state_size), np.float32)
        self._transition_count, self._local_td_mean_square = 0, 0.0
        self._initial_statistics = np.zeros(3)
        if settings.init:
            with weight_loading.open_weights(settings.init_path, agent) as (arrays, _):
                self._load_run_model(arrays)

    def initial(self) -> Floats:
        return np.concatenate((self._critic.weights, self._initial_statistics))

    def policy(self) -> Policy:
        if self._settings.model:
            actor = partial(compute_logits, copy.deepcopy(self._actor.module))
        else:
            actor = partial(run_mlp, self._export_actor())
        return partial(_sample_actions, actor, self._observation_size)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        if (transitions := self._replay_buffer.add(steps)) is None:
            return Update()
        if not len(self._probe_states):  # The states of the first tick, which are the same for every agent.
            env_count = len(np.frombuffer(steps[-1].reward))
            self._probe_states = transitions["state"][: min(env_count, _MAX_PROBE_STATES)]
        previous_step_count = self._transition_count // _TRANSITIONS_PER_GRADIENT_STEP
        shared_vector = shared.values.copy()
        views = self._load_critic(shared_vector)
        self._update_statistics(transitions, views["statistics"])
        due_step_count = self._transition_count // _TRANSITIONS_PER_GRADIENT_STEP - previous_step_count
        if self._replay_buffer.stored_count >= _WARM_UP_TRANSITIONS:
            for _ in range(min(due_step_count, _MAX_GRADIENT_STEPS_PER_UPDATE)):
                minibatch = self._replay_buffer.sample(_MINIBATCH_SIZE, self._generator)
                self._train_on_minibatch(minibatch, views["statistics"], shared.is_isolated)
        delta = shared_vector - shared.values
        delta[self.layout.slices["critic"]] = self._critic.weights - views["critic"].astype(np.float32)
        return Update(shared.trust * delta, 1.0, self.policy())

    def snapshot(self, values: Floats) -> Snapshot:
        """Return Q at the probe states, for the joint action in which every agent takes action 0."""
        if not len(self._probe_states):
            return Snapshot()
        statistics = self._load_critic(values)["statistics"]
        with torch.no_grad():
            state_values, outputs = self._evaluate_critic(self._probe_states, statistics)
            q_values = (state_values + _compute_rms(statistics[2]) * outputs[:, self._effect_offsets].sum(1)).numpy()
        return Snapshot({"q": float(q_values[0])}, {"estimates": q_values})

    def model(self, values: Floats) -> NamedArrays:
        statistics = self._load_critic(values)["statistics"]
        critic = self._critic.to_arrays() | self._state_normalizer.to_arrays() | {"statistics": statistics}
        return add_prefix("actor", self._export_actor()) | add_prefix("critic", critic)

    def state(self) -> NamedArrays:
        state = {
            "generator": serialize_generator(self._generator),
            "probe": self._probe_states,
            "scalars": np.array([self._transition_count, self._local_td_mean_square]),
        }
        for prefix, component in self._get_checkpoint_components().items():
            state |= add_prefix(prefix, component.state())
        return state

    def restore(self, state: NamedArrays) -> None:
        restore_generator(self._generator, state["generator"])
        self._probe_states = state["probe"]
        self._transition_count, self._local_td_mean_square = int(state["scalars"][0]), float(state["scalars"][1])
        for prefix, component in self._get_checkpoint_components().items():
            component.restore(select_prefix(prefix, state))

    def _get_checkpoint_components(self) -> dict[str, FlatParameters[torch.nn.Module] | RunningMeanStd]:
        return {
            "critic": self._critic,
            "actor": self._actor,
            "states": self._state_normalizer,
            "seen": self._observation_normalizer,
        }

    def _export_actor(self) -> NamedArrays:
        return self._actor.to_arrays() | self._observation_normalizer.to_arrays()

    def _load_critic(self, shared_vector: Floats) -> NamedArrays:
        """Load the critic's weights from `shared_vector`, and return views of that vector's segments."""
        views = self.layout.get_views(shared_vector)
        self._critic.load(views["critic"])
        return views

    def _load_run_model(self, arrays: NamedArrays) -> None:
        """Load the networks, normalizers and statistics that `model` returned in an earlier run."""
        for prefix, network, normalizer in (
            ("actor", self._actor, self._observation_normalizer),
            ("critic", self._critic, self._state_normalizer),
        ):
            shape = normalizer.to_arrays()["mean"].shape
            mean, scale = (weight_loading.remove_padding(arrays, f"{prefix}.{key}", shape) for key in ("mean", "scale"))
            weight_loading.load_weights(network.module, select_prefix(prefix, arrays))
            count = np.array(float(weight_loading.SAVED_NORMALIZER_SAMPLE_COUNT))
            normalizer.restore({"count": count, "mean": mean.astype(float), "variance": scale.astype(float) ** -2})
        self._initial_statistics = arrays["critic.statistics"].astype(float)
        self._transition_count = _STATISTICS_WINDOW_TRANSITIONS
        self._local_td_mean_square = float(self._initial_statistics[2])

    def _prepare_inputs(self, normalizer: RunningMeanStd, inputs: Floats) -> torch.Tensor:
        """Return `inputs` as a tensor: standardized for the built-in MLPs, and unchanged for the user's module."""
        return torch.from_numpy(inputs if self._settings.model else normalize_inputs(normalizer.to_arrays(), inputs))

    def _update_statistics(self, transitions: NamedArrays, statistics: Floats) -> None:
        """Add new `transitions` to the transition count, the input normalizers and, in place, `statistics`."""
        rewards = transitions["reward"]
        self._transition_count += len(rewards)
        self._state_normalizer.update(transitions["state"])
        self._observation_normalizer.update(transitions["observation"])
        averaging_rate = min(1.0, len(rewards) / min(self._transition_count, _STATISTICS_WINDOW_TRANSITIONS))
        statistics[:2] += averaging_rate * (np.array([rewards.mean(), np.square(rewards).mean()]) - statistics[:2])
        with torch.no_grad():
            td_mean_square = float(self._compute_td_errors(transitions, statistics)[0].square().mean())
        statistics[2] += averaging_rate * (td_mean_square - statistics[2])
        self._local_td_mean_square += averaging_rate * (td_mean_square - self._local_td_mean_square)

    def _evaluate_critic(self, states: Floats, statistics: Floats) -> tuple[torch.Tensor, torch.Tensor]:
        """Return V [n] in units of reward, and the critic's raw outputs [n, 1 + all agents' actions].

        V = (mean(r) + std(r) outputs[:, 0] / 2) / (1 - gamma). The other outputs are the u_j in units of the RMS
        TD error.
        """
        outputs = self._critic.module(self._prepare_inputs(self._state_normalizer, states))
        mean, mean_square, _ = statistics.tolist()
        effective_horizon = 1 / (1 - self._settings.discount)
        std = _compute_rms(max(mean_square - mean**2, 0.01 * mean_square))
        return effective_horizon * (mean + std / 2 * outputs[:, 0].double()), outputs

    def _compute_td_errors(self, batch: NamedArrays, statistics: Floats) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the TD errors [n] of `batch`, and the critic's raw outputs for its states."""
        values, outputs = self._evaluate_critic(batch["state"], statistics)
        with torch.no_grad():
            next_values, _ = self._evaluate_critic(batch["next_state"], statistics)
        rewards, terminated = torch.from_numpy(batch["reward"]), torch.from_numpy(batch["terminated"])
        return losses.compute_td_errors(rewards, values, next_values, terminated, self._settings.discount), outputs

    def _train_on_minibatch(self, batch: NamedArrays, statistics: Floats, is_isolated: bool) -> None:
        """Take an Adam step on the critic, and one on the actor unless the agent `is_isolated` from the others."""
        (td_errors, outputs), settings = self._compute_td_errors(batch, statistics), self._settings
        td_rms = _compute_rms(statistics[2])
        action_effects = outputs.gather(1, self._effect_offsets + torch.from_numpy(batch["actions"]))
        # Adam gives every agent the same step size. This factor restores the larger weight of a larger reward.
        relative_scale = min(_compute_rms(self._local_td_mean_square) / td_rms, math.sqrt(self._task.agents))
        self._critic.step_on_loss(
            losses.compute_critic_loss(td_errors / td_rms, action_effects),
            _BASE_CRITIC_LEARNING_RATE * settings.critic_learning_rate * relative_scale,
        )
        if settings.actor_learning_rate and not is_isolated:
            logits = self._actor.module(self._prepare_inputs(self._observation_normalizer, batch["observation"]))
            action_values = outputs.detach().narrow(1, int(self._effect_offsets[self._agent]), logits.shape[1])
            self._actor.step_on_loss(
                losses.compute_actor_loss(
                    logits, torch.from_numpy(batch["action_mask"]), action_values, settings.entropy
                ),
                _BASE_ACTOR_LEARNING_RATE * settings.actor_learning_rate,
            )


def _compute_rms(mean_square: float) -> float:
    """Return the square root of `mean_square`, bounded below so that it is safe to divide by."""
    return math.sqrt(max(mean_square, 1e-30))


def _sample_actions(
    actor: Callable[[Floats], Floats], observation_size: int, step: Step, generator: np.random.Generator
) -> Ints:
    """Sample a legal action for each environment copy from the logits of `actor`, with the Gumbel-max trick."""
    logits = actor(np.frombuffer(step.observation, np.float32).reshape(-1, observation_size))
    action_mask = np.frombuffer(step.allowed, bool).reshape(logits.shape)
    return np.where(action_mask, logits + generator.gumbel(size=logits.shape), -np.inf).argmax(1)
