"""The sparse implementation of the first two convolutions, against torch's dense layers."""

import numpy as np
import pytest
import torch

from learner_experiments import limit_torch_threads
from squall_agent.networks.cnn_encoder import CnnEncoder
from squall_agent.networks.sparse_convolution import apply_sparse_convolutions, find_nonzero_windows


@pytest.mark.parametrize("shape", [(4, 84, 84), (1, 45, 61), (3, 36, 39)])
@pytest.mark.parametrize("nonzero_fraction", [0, 0.002, 1])
@limit_torch_threads()
def test_sparse_convolutions_match_dense_outputs_and_gradients(shape, nonzero_fraction):
    rng, encoder = np.random.default_rng(0), CnnEncoder(shape, [6, 5])
    images = (rng.integers(256, size=(3, *shape)) * (rng.random((3, *shape)) < nonzero_fraction)).astype(np.uint8)

    dense = encoder[3](encoder[1](torch.from_numpy(images) / 255).relu())
    sparse = apply_sparse_convolutions(images, find_nonzero_windows(images), encoder[1], encoder[3])

    torch.testing.assert_close(sparse, dense, atol=1e-5, rtol=1e-4)
    output_gradient = torch.randn_like(dense)
    gradients = [torch.autograd.grad(output, list(encoder.parameters()), output_gradient) for output in (sparse, dense)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(encoder(torch.from_numpy(images)), dense.relu().flatten(1), atol=1e-5, rtol=1e-4)
