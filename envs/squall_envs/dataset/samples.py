"""Synthetic datasets for the bundled examples. Each agent's data comes from its own seeded random stream.

Stored experiments refer to these functions, and to their keyword arguments, by name.
"""

import numpy as np

from squall_core.arrays import Array
from squall_core.randomness import stream

_IMAGE_SIDE = 32
# The mean (height, width), in pixels, of the object of each class.
_OBJECT_SIZES = {"nothing": (0, 0), "person": (11, 4), "car": (6, 13), "parcel": (5, 5)}


def camera_frames(agent: int, frames: int = 1500) -> tuple[Array, Array]:
    """Return images, uint8 [frames, 1, 32, 32], and the class name of the object in each.

    The data is non-IID: each agent's camera has its own background and its own class distribution.
    """
    generator = stream(0, "camera", agent)
    background = np.kron(generator.uniform(30, 90, (4, 4)), np.ones((_IMAGE_SIDE // 4,) * 2))
    labels = generator.choice(list(_OBJECT_SIZES), frames, p=generator.dirichlet([3] * len(_OBJECT_SIZES)))
    images = background + generator.normal(0, 8, (frames, _IMAGE_SIDE, _IMAGE_SIDE))
    for image, label in zip(images, labels, strict=True):
        height, width = (round(side * generator.uniform(0.85, 1.15)) for side in _OBJECT_SIZES[label])
        top, left = generator.integers(_IMAGE_SIDE - height), generator.integers(_IMAGE_SIDE - width)
        image[top : top + height, left : left + width] = generator.uniform(150, 240)
    return images.clip(0, 255).astype(np.uint8)[:, None], labels


def compute_response_milliseconds(agent: int, loads: Array) -> Array:
    """Return the true mean response time [n] of the site `agent`, at CPU and network `loads` [n, 2] in [0, 1]."""
    base, cpu, network, interaction = stream(0, "site", agent).uniform([5, 10, 10, 0], [40, 120, 120, 60])
    return base + cpu * loads[:, 0] ** 2 + network * loads[:, 1] ** 2 + interaction * loads.prod(1)


def site_measurements(agent: int, count: int = 400) -> tuple[Array, Array]:
    """Return random loads [count, 2] of the site `agent`, and its noisy response times [count] in milliseconds."""
    generator = stream(0, "measurements", agent)
    loads = generator.random((count, 2))
    return loads, compute_response_milliseconds(agent, loads) + generator.normal(0, 3, count)
