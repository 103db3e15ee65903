"""Builds one agent's rollouts in a multi-agent task.

The input is one Step message per tick from the world: the node that runs the B copies of the environment for all
agents.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from squall_agent.rl.rollout import EpisodeStatistics, Rollout
from squall_core.arrays import Array, Floats, NamedArrays
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_envs.spaces import build_space_codecs
from squall_protos.wire_pb2 import Step

_MASKED_LOGIT = np.float32(-1e9)


@dataclass
class MaskedRollout(Rollout):
    logit_mask: Floats
    """[T, B, logits]: 0 for a legal action, and -1e9 otherwise. The last axis is empty for continuous actions."""


class StepCollector(EpisodeStatistics):
    """Buffers transitions until `pop_rollout`. Its length is the number of buffered ticks."""

    def __init__(self, task: MultiAgentTask, agent: int, discount: float) -> None:
        super().__init__(task.copies, discount)
        self._encoder, self._decoder = build_space_codecs(task, agent)
        self._action_dtype = task.action_dtype
        self._last_step: Step | None = None
        self._ticks: list[NamedArrays] = []

    def __len__(self) -> int:
        return len(self._ticks)

    def add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if self._last_step is not None and step.reward and step.tick == self._last_step.tick + 1:
                self._ticks.append(self._decode_transitions(self._last_step, step))
            elif self._ticks:  # Ticks are missing, so the next transition does not continue the buffered ones.
                self._ticks[-1]["precedes_gap"][:] = True
            self._last_step = step

    def pop_rollout(self, now: float) -> MaskedRollout:
        """Empty the buffer, and return its valid transitions as a rollout with B = 1.

        The rollout concatenates all environments' segments, which are maximal runs of valid transitions within one
        episode. As under next-step autoreset, a segment ends with `done`, followed by an invalid tick that holds
        its final observation.
        """
        arrays = {name: np.stack([tick[name] for tick in self._ticks]) for name in self._ticks[0]}
        self._ticks = []
        valid, rewards = arrays["valid"], arrays["rewards"]
        if not np.isfinite(arrays["observations"]).all():
            raise ValueError("the environment returned an observation that is not finite (NaN or infinity)")
        discounted_returns = self._accumulate_returns(rewards, arrays["done"], now)
        is_next_valid = np.concatenate((valid[1:], np.zeros_like(valid[:1])))
        ends_segment = valid & (arrays["done"] | arrays["precedes_gap"] | ~is_next_valid)
        is_kept = np.stack((valid.T, ends_segment.T), 2)
        self.step_count += int(valid.sum())

        def pack_segments(array: Array, final_entries: Array | None = None) -> Array:
            """Map `array` [T, B, ...] to [n, 1, ...], inserting `final_entries` (or zeros) after each segment."""
            pairs = np.stack((array, np.zeros_like(array) if final_entries is None else final_entries), 2)
            return pairs.swapaxes(0, 1)[is_kept][:, None]

        return MaskedRollout(
            observations=pack_segments(arrays["observations"], arrays["next_observations"]),
            actions=pack_segments(arrays["actions"])[:-1],
            rewards=pack_segments(rewards)[:-1],
            terminated=pack_segments(arrays["terminated"])[:-1],
            done=pack_segments(ends_segment)[:-1],
            valid=pack_segments(valid)[:-1],
            discounted_returns=pack_segments(discounted_returns)[:-1],
            logit_mask=pack_segments(arrays["logit_mask"])[:-1],
        )

    def _decode_transitions(self, previous_step: Step, step: Step) -> NamedArrays:
        """Return the B transitions from the observations in `previous_step` to the outcomes in `step`."""
        env_done, agent_terminated, is_present, was_present = (
            np.frombuffer(data, bool) for data in (step.ended, step.retired, step.present, previous_step.present)
        )
        next_observations = self._decode_observations(step.observation).copy()
        next_observations[env_done] = self._decode_observations(step.final_observation)
        action_mask = np.frombuffer(previous_step.allowed, bool).reshape(self._env_count, sum(self._decoder.counts))
        # The world repeats a late agent's previous action, which may be illegal by then. That transition is invalid.
        reported_actions = np.frombuffer(step.actions, self._action_dtype).reshape(self._env_count, -1)
        actions = self._decoder.replace_masked_actions(reported_actions, action_mask)
        return {
            "observations": self._decode_observations(previous_step.observation),
            "next_observations": next_observations,
            "actions": actions,
            "logit_mask": _MASKED_LOGIT * ~action_mask,
            "rewards": np.frombuffer(step.reward) * was_present,
            "terminated": agent_terminated,
            "done": was_present & (env_done | ~is_present),
            "valid": was_present & (actions == reported_actions).all(1),
            "precedes_gap": np.zeros(self._env_count, bool),
        }

    def _decode_observations(self, data: bytes) -> Array:
        return np.frombuffer(data, np.float32).reshape(-1, self._encoder.size).astype(self._encoder.dtype, copy=False)
