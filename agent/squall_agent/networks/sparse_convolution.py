"""The first two convolutions of CnnEncoder on mostly black images, at a cost proportional to the nonzero area.

A window is the receptive field of one output position of the first convolution.
"""

from functools import reduce

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from squall_core.arrays import Array, Bools

KERNELS_AND_STRIDES = (8, 4), (4, 2), (3, 1)
"""The kernel size and stride of each convolution. `apply_sparse_convolutions` requires (4, 2) for the second."""


def find_nonzero_windows(images: Array) -> Bools:
    """Return which windows of uint8 `images` [n, channels, height, width] have a nonzero pixel: [n, rows, columns]."""
    (kernel_size, stride), pooled = KERNELS_AND_STRIDES[0], np.bitwise_or.reduce(images, 1)
    for _ in "rows", "columns":  # Pool along axis 1 with bitwise OR, then swap the spatial axes.
        position_count = pooled.shape[1] - kernel_size + 1
        shifts = (pooled[:, offset : offset + position_count : stride] for offset in range(kernel_size))
        pooled = np.ascontiguousarray(reduce(np.bitwise_or, shifts).swapaxes(1, 2))
    return pooled > 0


def apply_sparse_convolutions(images: Array, is_nonzero: Bools, conv1: nn.Conv2d, conv2: nn.Conv2d) -> Tensor:
    """Return conv2(relu(conv1(images / 255))), with the dense value and gradient, from the nonzero windows alone.

    `is_nonzero` is `find_nonzero_windows(images)`. On a black window the first layer outputs the constant background
    relu(bias). `conv2` is affine, so its output is its response to the background plus its linear response to the
    residuals, which are 0 on black windows. Its 4 x 4 kernel with stride 2 covers 2 x 2 cells of 2 x 2 windows, so
    a cell with a nonzero window contributes to four outputs.
    """
    assert conv1.bias is not None
    assert conv2.bias is not None
    (kernel_size, stride), image_count = KERNELS_AND_STRIDES[0], len(images)
    height, width = is_nonzero.shape[1] // 2, is_nonzero.shape[2] // 2  # In cells.
    image_indices, rows, columns = is_nonzero[:, : 2 * height, : 2 * width].nonzero()
    all_windows = sliding_window_view(images, (kernel_size, kernel_size), (2, 3))
    windows = torch.from_numpy(all_windows[image_indices, :, stride * rows, stride * columns]).flatten(1).float()
    background = conv1.bias.relu()
    residuals = torch.addmm(conv1.bias, windows, conv1.weight.flatten(1).T, alpha=1 / 255).relu() - background

    # Cells are indexed on a grid [n, height + 1, width + 1], whose border absorbs contributions outside the output.
    cells, cell_of_window = np.unique(
        (image_indices * (height + 1) + rows // 2) * (width + 1) + columns // 2, return_inverse=True
    )
    packed_indices = torch.from_numpy(4 * cell_of_window + 2 * (rows % 2) + columns % 2)
    packed = residuals.new_zeros(4 * len(cells), len(background)).index_copy_(0, packed_indices, residuals)
    # [4 windows of a cell * input channels, 4 outputs of a cell * output channels]
    kernel = conv2.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(3, 5, 1, 2, 4, 0).flatten(3).flatten(0, 2)
    contributions = (packed.view(-1, len(kernel)) @ kernel).view(-1, conv2.out_channels)
    grid_indices = torch.from_numpy((cells[:, None] + np.array([width + 2, width + 1, 1, 0])).ravel())
    background_response = conv2.bias + conv2.weight.sum((2, 3)) @ background
    grid = contributions.new_zeros(image_count * (height + 1) * (width + 1), conv2.out_channels)
    grid = grid.index_add_(0, grid_indices, contributions).view(image_count, height + 1, width + 1, -1)
    return (grid[:, 1:-1, 1:-1] + background_response).permute(0, 3, 1, 2)
