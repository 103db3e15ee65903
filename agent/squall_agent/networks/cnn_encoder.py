"""The image encoder of Mnih et al. (2015), the "Nature CNN", with a fast path for mostly black images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from squall_agent.networks.sparse_convolution import (
    KERNELS_AND_STRIDES,
    apply_sparse_convolutions,
    find_nonzero_windows,
)

# Dense convolutions are faster once more than this fraction of the first layer's windows has a nonzero pixel.
_MAX_NONZERO_FRACTION = 0.35


class ToChannelsFirst(nn.Module):
    """Reshapes flat images to [n, channels, height, width].

    `image_shape` is 2-D for one channel. Otherwise the channel axis is the shorter of its first and last.
    """

    def __init__(self, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self._image_shape = (1, *image_shape)[-3:]

    def forward(self, observations: Tensor) -> Tensor:
        images = observations.reshape(-1, *self._image_shape)
        return images.permute(0, 3, 1, 2) if self._image_shape[2] < self._image_shape[0] else images


class CnnEncoder(nn.Sequential):
    """Maps flat uint8 images, which it divides by 255, to features [n, output_size]. Appended layers run last."""

    def __init__(self, image_shape: tuple[int, ...], filters: Sequence[int]) -> None:
        """`filters` holds the output channel count of each of the two or three convolutions."""
        super().__init__(ToChannelsFirst(image_shape))
        dummy_features = self[0](torch.zeros(image_shape))
        for channel_count, (kernel_size, stride) in zip(filters, KERNELS_AND_STRIDES, strict=False):
            self.extend([nn.Conv2d(dummy_features.shape[1], channel_count, kernel_size, stride), nn.ReLU()])
            dummy_features = self[-2](dummy_features)
        self.append(nn.Flatten())
        self.output_size: int = dummy_features.numel()

    def forward(self, observations: Tensor) -> Tensor:
        to_channels_first, conv1, _, conv2, *remaining_layers = self
        assert isinstance(conv1, nn.Conv2d)
        assert isinstance(conv2, nn.Conv2d)
        images, device = to_channels_first(observations), conv1.weight.device
        if (
            device.type == "cpu"
            and (is_nonzero := find_nonzero_windows(images.numpy())).mean() <= _MAX_NONZERO_FRACTION
        ):
            features = apply_sparse_convolutions(images.numpy(), is_nonzero, conv1, conv2)
        else:
            pixels = images.to(device).contiguous(memory_format=torch.channels_last).float()
            features = conv2(nn.functional.conv2d(pixels, conv1.weight / 255, conv1.bias, conv1.stride).relu_())
        for layer in remaining_layers:
            features = layer(features)
        return features
