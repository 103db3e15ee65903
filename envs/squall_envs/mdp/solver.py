"""Exact policy evaluation and policy iteration for a small multi-agent MDP, under the average-reward criterion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from squall_core.arrays import Floats

# Discount factors this close to 1 approximate the long-run average, also for periodic or reducible chains.
_EVALUATION_DISCOUNT = 1 - 1e-10
_PLANNING_DISCOUNT = 1 - 1e-7


@dataclass(frozen=True)
class Mdp:
    """An MDP with S states and A joint actions, indexed with the first agent's action varying slowest.

    `policies` have one table [S, A_i] of action probabilities per agent. The initial state is uniformly distributed.
    """

    transitions: Floats
    """The probabilities P(s'|s, a), shape [S, A, S]."""
    team_reward: Floats
    """R(s, a), the mean of the agents' rewards, shape [S, A]."""
    action_counts: tuple[int, ...]

    def compute_gain(self, policies: Sequence[Floats]) -> float:
        """Return the average reward per step: J = sum over s, a of d(s) pi(a|s) R(s, a).

        pi is the joint policy, and d is its long-run state distribution.
        """
        joint_policy = compute_joint_policy(policies)
        state_distribution = _compute_state_distribution(np.einsum("sa,sat->st", joint_policy, self.transitions))
        return float((state_distribution[:, None] * joint_policy * self.team_reward).sum())

    def build_uniform_policy(self) -> list[Floats]:
        return [np.full((len(self.team_reward), count), 1 / count) for count in self.action_counts]

    @cached_property
    def optimal_gain(self) -> float:
        """The highest average reward per step, from policy iteration over joint actions.

        Independent policies can attain it, because a deterministic joint policy factorizes over the agents.
        """
        states = np.arange(len(self.team_reward))
        rewards = self.team_reward - self.team_reward.mean()
        tolerance = 1e-7 * np.abs(rewards).max()
        actions = rewards.argmax(1)
        for _ in range(1000):
            chain = self.transitions[states, actions]
            values = np.linalg.solve(np.eye(len(states)) - _PLANNING_DISCOUNT * chain, rewards[states, actions])
            q_values = rewards + _PLANNING_DISCOUNT * self.transitions @ (values - values.mean())
            can_improve = q_values.max(1) > q_values[states, actions] + tolerance
            if not can_improve.any():
                break
            actions = np.where(can_improve, q_values.argmax(1), actions)
        return float(_compute_state_distribution(self.transitions[states, actions]) @ self.team_reward[states, actions])


def compute_joint_policy(policies: Sequence[Floats]) -> Floats:
    """Return pi(a|s) = product over i of pi_i(a_i|s), shape [S, A], from one table [S, A_i] per agent."""
    joint_policy = np.ones((len(policies[0]), 1))
    for policy in policies:
        joint_policy = (joint_policy[:, :, None] * policy[:, None, :]).reshape(len(joint_policy), -1)
    return joint_policy


def _compute_state_distribution(chain: Floats) -> Floats:
    """Return the long-run state distribution [S] of the transition matrix `chain` [S, S], from a uniform start."""
    visits = np.linalg.solve(np.eye(len(chain)) - _EVALUATION_DISCOUNT * chain.T, np.ones(len(chain)))
    return visits / visits.sum()
