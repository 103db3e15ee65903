"""The NumPy optimizers against torch.optim."""

from functools import partial

import numpy as np
import pytest
import torch

from squall_core.algorithms.optimizers import Adam, Sgd


@pytest.mark.parametrize(
    ("optimizer", "build_reference"),
    [(Adam(4), partial(torch.optim.Adam, eps=1e-6)), (Sgd(4, 0.7), partial(torch.optim.SGD, momentum=0.7))],
    ids=["adam", "momentum"],
)
def test_optimizer_matches_torch(optimizer, build_reference):
    expected, actual = torch.zeros(4), np.zeros(4)
    reference = build_reference([expected], lr=0.1)
    for gradient in np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32):
        expected.grad = torch.tensor(gradient)
        reference.step()
        actual = optimizer.apply_update(actual, -gradient, 0.1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
