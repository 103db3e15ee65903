"""The losses of the on-policy learners. Every tensor argument has shape [n]."""

import torch
from torch import Tensor


def compute_policy_gradient_loss(log_probabilities: Tensor, advantages: Tensor) -> Tensor:
    """Return -mean(A log pi(a|s)), whose negative gradient is equation 9 of Xing et al."""
    return -(advantages * log_probabilities).mean()


def compute_clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's loss -mean(min(r A, clamp(r, 1 - clip, 1 + clip) A)), r = pi / pi_old (Schulman et al., 2017)."""
    ratios = log_ratios.exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


def compute_value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Return mean((targets - values)^2) / 2, which is equation 8 of Xing et al. averaged over the batch."""
    return torch.nn.functional.mse_loss(values, targets) / 2
