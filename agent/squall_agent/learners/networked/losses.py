"""The losses of the neural networked actor-critic, whose critic is additive: Q(s, a) = V(s) + sum_j u_j(s, a_j).

u_j is the effect of agent j's action. There are N agents, and agent i has A_i actions. Tensors are [n] unless stated.
"""

import torch
from torch import Tensor


def compute_td_errors(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, discount: float
) -> Tensor:
    """Return delta = r + gamma (1 - terminated) V(s') - V(s). A truncated episode still bootstraps."""
    return rewards + discount * torch.where(terminated, 0.0, next_values.detach()) - values


def compute_critic_loss(td_errors: Tensor, action_effects: Tensor) -> Tensor:
    """Return mean(delta^2 + (sum_j u_j(s, a_j) - delta)^2) / 2, with no gradient through the second delta.

    `action_effects` [n, N] holds u_j(s, a_j) for the actions taken. V fits the mean over the actions,
    and the u_j fit the residual.
    """
    return (td_errors.square() + (action_effects.sum(1) - td_errors.detach()).square()).mean() / 2


def compute_actor_loss(logits: Tensor, action_mask: Tensor, action_values: Tensor, entropy_weight: float) -> Tensor:
    """Return -mean(sum_b pi(b) A(b) / rms(A) + entropy_weight H(pi)), with the advantage A(b) = u_i(b) - pi . u_i.

    All three tensors are [n, A_i], and `action_values` is u_i. Summing over the actions b gives the exact
    expectation of A(a) grad log pi(a), without sampling noise.
    """
    log_policy = logits.masked_fill(~action_mask, -1e9).log_softmax(1)
    policy = log_policy.exp()
    advantages = (action_values - (policy * action_values).sum(1, keepdim=True)).detach() * action_mask
    advantages = advantages / (advantages.square().mean().sqrt() + 1e-12)
    return -(policy * (advantages - entropy_weight * log_policy)).sum(1).mean()
