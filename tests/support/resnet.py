"""ResNet-18 (He et al., 2016) with timm's parameter names, and a split inference experiment for it."""

import collections
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn

MODEL_REPOSITORY = "timm/resnet18.a1_in1k"


class BasicBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        projection = [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
        self.downsample = nn.Sequential(*projection * (stride > 1))

    def forward(self, features):
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        return (residual + self.downsample(features)).relu()


def normalize_images(images):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / std


def build_resnet():
    from squall_agent.learners.supervised.torch_module import FunctionModule

    layers = {
        "scale": FunctionModule(normalize_images),
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
    }
    layers |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for number, (in_channels, out_channels) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(
            BasicBlock(in_channels, out_channels), BasicBlock(out_channels, out_channels)
        )
    layers |= {"mean": FunctionModule(lambda features: features.mean((2, 3))), "fc": nn.Linear(512, 1000)}
    return nn.Sequential(collections.OrderedDict(layers))


def write_resnet_inputs(crop_count=12):
    """Write the input files to the working directory. Return the experiment and the unsplit model's outputs.

    The images are `crop_count` crops of scikit-learn's two photographs (CC BY 2.0, by danielbuechele and vultilion).
    The
    labels are the model's predictions, not ground truth.
    """
    import safetensors.torch
    from huggingface_hub import hf_hub_download
    from sklearn.datasets import load_sample_images

    shutil.copy(hf_hub_download(MODEL_REPOSITORY, "model.safetensors"), "resnet.safetensors")
    shutil.copy(__file__, Path.cwd())
    photos = load_sample_images().images
    images = np.array([photos[n % 2][100:324, 130 + 10 * n :][:, :224].transpose(2, 0, 1) for n in range(crop_count)])
    model = build_resnet().eval()
    model.load_state_dict(safetensors.torch.load_file("resnet.safetensors"))
    outputs = model(torch.tensor(images) / 255).numpy(force=True)
    np.savez("images.npz", x=images, y=outputs.argmax(1))
    return {
        "task": {"kind": "dataset", "file": "images.npz", "label": "y", "test": 0},
        "learner": {"kind": "torch", "model": "resnet:build_resnet", "init": "resnet.safetensors", "batch": 1},
        "exchange": {"kind": "split", "mode": "score", "window": 1},
        "speeds": [0.1, 1],
        "network": {"delay": "10ms", "rate": "20Mbit/s", "queue": "10MB"},
    }, outputs
