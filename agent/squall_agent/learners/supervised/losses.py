"""Losses and related functions for n samples, d features and k outputs. Equation numbers refer to Tuor et al.

Each loss takes `outputs` w.x and `targets` y, both [n, k]. It returns each sample's loss [n], summed over the outputs,
and the gradient of that loss with respect to `outputs` [n, k]. A classification target is 1 or -1, or 0 to exclude the
sample from that output.
"""

from itertools import combinations

import numpy as np

from squall_core.arrays import Floats, Ints


def compute_hinge_loss(outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return max(0, 1 - y w.x) and its subgradient. This is equation 1 without the penalty."""
    losses = np.maximum(1 - targets * outputs, 0) * np.abs(targets)
    return losses.sum(1), -targets * (losses > 0)


def compute_logistic_loss(outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return log(1 + exp(-y w.x)) and its gradient. This is equation 2."""
    losses = np.logaddexp(0, -targets * outputs)
    return (losses * np.abs(targets)).sum(1), targets * np.expm1(-losses)


def compute_squared_loss(outputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return (w.x - y)^2 / 2 and its gradient."""
    errors = outputs - targets
    return np.square(errors).sum(1) / 2, errors


def build_class_codes(class_count: int, is_pairwise: bool) -> Floats:
    """Return each class's targets, [class_count, k].

    One-versus-all has one output per class. One-versus-one, which two classes always use, has one per pair of classes.
    """
    one_hot = np.eye(class_count, dtype=np.float32)
    if not is_pairwise and class_count > 2:
        return 2 * one_hot - 1
    return np.transpose([one_hot[second] - one_hot[first] for first, second in combinations(range(class_count), 2)])


def decode_classes(outputs: Floats, class_codes: Floats) -> Ints:
    """Return the class indices [n]: by the largest output, or for one-versus-one by the most votes."""
    confidence = outputs @ class_codes.T
    if (class_codes != 0).all():
        return confidence.argmax(1)
    # The confidence is squashed into (-1/3, 1/3), so that it only breaks ties between vote counts.
    return (np.sign(outputs) @ class_codes.T + confidence / (1 + np.abs(confidence)) / 3).argmax(1)


def compute_squared_distances(features: Floats, centers: Floats) -> Floats:
    """Return |x - w_j|^2, [n, k], for `features` x [n, d] and `centers` w [k, d]. See equation 3."""
    return np.maximum(np.square(features).sum(1)[:, None] - 2 * features @ centers.T + np.square(centers).sum(1), 0)


def expand_quadratic_features(features: Floats) -> Floats:
    """Return `features` x [n, d], followed by every product x_i x_j with i <= j: [n, d + d (d + 1) / 2]."""
    i, j = np.triu_indices(features.shape[1])
    return np.concatenate((features, features[:, i] * features[:, j]), 1)
