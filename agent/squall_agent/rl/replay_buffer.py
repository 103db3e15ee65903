"""The replay buffer of the neural networked actor-critic.

It is filled from Step messages, one per tick, sent by the world: the node that runs the B copies of a multi-agent
environment for all agents.
"""

from collections.abc import Sequence

import numpy as np

from squall_core.arrays import ACTION_DTYPE, NamedArrays
from squall_core.interfaces.task_protocols import MultiAgentTask
from squall_protos.wire_pb2 import Step


class ReplayBuffer:
    """A ring buffer of the latest transitions. Keep `capacity` small, since the other agents' policies change."""

    def __init__(self, task: MultiAgentTask, capacity: int) -> None:
        self._state_size, self._capacity = task.state_size, capacity
        self._arrays: NamedArrays = {}
        self._last_two_steps: list[Step] = []
        self.stored_count = 0
        """The transitions stored so far, including those that have been overwritten."""

    def add(self, steps: Sequence[Step]) -> NamedArrays | None:
        """Store and return the transitions that `steps` complete, if any. Each needs three consecutive ticks."""
        steps = [*self._last_two_steps, *steps]
        self._last_two_steps = steps[-2:]
        ticks = [
            self._decode_transitions(previous_step, step, next_step)
            for previous_step, step, next_step in zip(steps, steps[1:], steps[2:], strict=False)
            if previous_step.tick + 1 == step.tick == next_step.tick - 1
        ]
        if not ticks:
            return None
        transitions = {name: np.concatenate([tick[name] for tick in ticks]) for name in ticks[0]}
        kept_count = min(len(transitions["reward"]), self._capacity)
        indices = (self.stored_count + np.arange(kept_count)) % self._capacity
        for name, array in transitions.items():
            if name not in self._arrays:
                self._arrays[name] = np.zeros((self._capacity, *array.shape[1:]), array.dtype)
            self._arrays[name][indices] = array[-kept_count:]
        self.stored_count += kept_count
        return transitions

    def sample(self, batch_size: int, generator: np.random.Generator) -> NamedArrays:
        """Return `batch_size` transitions, drawn uniformly with replacement."""
        indices = generator.integers(min(self.stored_count, self._capacity), size=batch_size)
        return {name: array[indices] for name, array in self._arrays.items()}

    def _decode_transitions(self, previous_step: Step, step: Step, next_step: Step) -> NamedArrays:
        """Return the B transitions of one tick, as arrays [B, ...].

        `previous_step` has the observation that the agent acted on, `step` has the global state, joint action and
        reward, and `next_step` has the resulting state.
        """
        reward = np.frombuffer(step.reward)
        env_count, state_size = len(reward), self._state_size
        next_state = np.frombuffer(next_step.state, np.float32).reshape(env_count, state_size).copy()
        # Where an episode ended, `next_step.state` belongs to the next episode.
        done = np.frombuffer(step.ended, bool)
        next_state[done] = np.frombuffer(step.final_state, np.float32).reshape(-1, state_size)
        return {
            "observation": np.frombuffer(previous_step.observation, np.float32).reshape(env_count, -1),
            "action_mask": np.frombuffer(previous_step.allowed, bool).reshape(env_count, -1),
            "state": np.frombuffer(step.state, np.float32).reshape(env_count, state_size),
            "actions": np.frombuffer(step.actions, ACTION_DTYPE).reshape(env_count, -1).astype(np.int64),
            "reward": reward,
            "terminated": np.frombuffer(step.terminated, bool),
            "next_state": next_state,
        }
