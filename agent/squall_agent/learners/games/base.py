"""The base class of the tabular game learners, for S states, A actions of this player, and N players.

The world (the node that steps the environment) sends one Step per tick, for a batch of B environments.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from squall_core.arrays import ACTION_DTYPE, Floats, Ints, NamedArrays
from squall_core.interfaces.learner import Learner, Policy, Shared, Snapshot, Update
from squall_core.interfaces.observability import TabularPolicy
from squall_core.interfaces.parameter_layout import Layout
from squall_envs.games.interface import HasPayoffs
from squall_envs.mdp.base import DiscreteTask
from squall_protos.wire_pb2 import Step


class Transitions(NamedTuple):
    """A batch of B transitions."""

    states: Ints
    """[B]"""
    actions: Ints
    """[B, N] if this player observes all actions, and otherwise [B, 1]."""
    rewards: Floats
    """[B, N] if this player observes all rewards, and otherwise [B, 1]."""
    next_states: Ints
    """[B]"""
    discounts: Floats
    """[B, 1]: gamma, or 0 where the episode terminated."""

    def compute_targets(self, values: Floats) -> Floats:
        """Return the TD targets r + gamma V(s'), shaped like `rewards`, for state `values` [S, N] or [S, 1]."""
        return self.rewards + self.discounts * values[self.next_states]


class TabularGameLearner(Learner):
    """Holds a policy table and state values, and converts the world's steps to transitions for a subclass."""

    layout = Layout({})
    runs_inline = True

    def __init__(self, task: DiscreteTask, agent: int, discount: float, table_count: int = 1) -> None:
        """`table_count` is 1 to estimate only this player's values, or N to estimate every player's."""
        self._task, self._agent, self._discount = task, agent, discount
        self._action_count = task.action_counts[agent]
        self.probabilities = np.full((task.state_count, self._action_count), 1 / self._action_count)
        """The policy without exploration, [S, A]."""
        self.values = np.zeros((task.state_count, table_count))
        self._value_column = agent if table_count > 1 else 0
        self._previous_step: list[Step] = []
        """The last step of the previous update, if any, which starts the first transition of the next."""

    @abstractmethod
    def train_on_ticks(self, ticks: Sequence[Transitions]) -> bool:
        """Train on one batch of transitions per tick. Return whether the behavior policy must be rebuilt."""

    def initial(self) -> Floats:
        return np.zeros(0)

    def policy(self) -> Policy:
        return TabularPolicy(self.probabilities)

    def improve(self, shared: Shared, steps: Sequence[Step]) -> Update:
        history = [*self._previous_step, *steps]
        self._previous_step = history[-1:]
        ticks = [
            self._parse_transitions(previous, step)
            for previous, step in pairwise(history)
            if step.tick == previous.tick + 1
        ]
        return Update(policy=self.policy() if ticks and self.train_on_ticks(ticks) else None)

    def snapshot(self, values: Floats) -> Snapshot:
        return Snapshot({"value": float(self.values[0, self._value_column])}, {"policy": self.probabilities})

    def model(self, values: Floats) -> NamedArrays:
        """Return the policy and the state values. A matrix game has one state, so its arrays omit the state axis."""
        model = {"policy": self.probabilities, "value": self.values[:, self._value_column]}
        return {name: table[0] for name, table in model.items()} if isinstance(self._task, HasPayoffs) else model

    def state(self) -> NamedArrays:
        """Return the learner's arrays without copying them, because `restore` writes into them."""
        return {"probabilities": self.probabilities, "values": self.values}

    def restore(self, state: NamedArrays) -> None:
        for name, array in self.state().items():
            array[...] = state[name]

    def _parse_transitions(self, previous: Step, step: Step) -> Transitions:
        env_count = len(states := np.frombuffer(previous.observation, np.int64))
        terminated = np.frombuffer(step.terminated or bytes(env_count), bool)
        return Transitions(
            states,
            np.frombuffer(step.actions, ACTION_DTYPE).reshape(env_count, -1),
            np.frombuffer(step.rewards or step.reward).reshape(-1, env_count).T,
            np.frombuffer(step.observation, np.int64),
            self._discount * ~terminated[:, None],
        )
