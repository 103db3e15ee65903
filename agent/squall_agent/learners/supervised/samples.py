"""The model of the `cameras` example. Stored experiments refer to `camera_model` by this module path."""

from torch import nn


def camera_model(inputs: int, outputs: int) -> nn.Sequential:
    """Return a CNN that maps one-channel images of any size to `outputs` logits. `inputs` is unused."""

    def build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
        return [nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=2, padding=1), nn.ReLU()]

    layers = [*build_block(1, 8), *build_block(8, 16), *build_block(16, 32), nn.AdaptiveMaxPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, outputs))
