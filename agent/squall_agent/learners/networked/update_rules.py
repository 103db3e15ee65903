"""The update rules and schedules of the linear networked actor-critic. Equation numbers are Lin et al.'s (2019).

The MDP has S states, and agent i has A_i actions. a^-i is the joint action of the other agents.
"""

import math

import numpy as np

from squall_core.arrays import Floats, Ints


def compute_critic_rate(elapsed_batch_count: float) -> float:
    """Return the fraction of Q's error that one batch should remove. The exponent is the paper's."""
    return 0.3 * (1 + elapsed_batch_count / 300) ** -0.65


def compute_actor_rate(elapsed_batch_count: float) -> float:
    """Return the change of a logit per batch, for an advantage equal to the advantages' RMS."""
    return 0.012 * (1 + elapsed_batch_count / 1000) ** -0.5


def compute_logit_bound(elapsed_batch_count: float) -> float:
    """Return the bound on the logits. It grows slowly, so that every action is explored until the critic knows it."""
    return 2 + math.log1p(elapsed_batch_count / 30)


def compute_td_errors(rewards: Floats, mean_reward: float, q_values: Floats, next_q_values: Floats) -> Floats:
    """Return the average-reward TD errors delta = r - mu + Q(s', a') - Q(s, a) (equation 9). All arrays are [n]."""
    return rewards - mean_reward + next_q_values - q_values


def compute_safe_step_fraction(td_errors: Floats, q_deltas: Floats, push_sum_weight: float) -> float:
    """Return the fraction of a critic step to take, min(1, y (delta . dQ) / |dQ|^2). Both arrays are [n].

    Push-sum divides the step by the agent's weight y, so it moves Q by dQ / y. A larger fraction would overshoot the
    TD targets. For a single transition, this is the cap step size <= y / |phi|^2.
    """
    limit, squared_norm = push_sum_weight * float(td_errors.dot(q_deltas)), float(q_deltas.dot(q_deltas))
    return limit / squared_norm if limit < squared_norm else 1.0


def compute_boltzmann_policy(logits: Floats) -> Floats:
    """Return pi(a|s) = exp(logits[s, a]) / sum_b exp(logits[s, b]), shape [S, A_i]."""
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def compute_local_advantages(action_values: Floats, policy: Floats) -> Floats:
    """Return A(b) = Q(s, b, a^-i) - sum_c pi(c|s) Q(s, c, a^-i) for every action b of agent i (equation 11).

    All arrays are [n, A_i], with one row per state or per transition.
    """
    return action_values - np.vecdot(action_values, policy)[:, None]


def compute_sampled_gradient(advantages: Floats, policy: Floats, states: Ints, actions: Ints) -> Floats:
    """Return the policy gradient for the logits, [S, A_i]: mean(A(a) (1[b = a] - pi(b|s))) (equations 10 and 12).

    `advantages` is [n, A_i] and `policy` is [S, A_i]. `states` and agent i's `actions` are [n].
    """
    log_policy_gradients = np.eye(policy.shape[1])[actions] - policy[states]
    gradient = np.zeros_like(policy)
    np.add.at(gradient, states, advantages[np.arange(len(actions)), actions, None] * log_policy_gradients)
    return gradient / len(actions)
