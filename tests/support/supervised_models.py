"""Custom torch modules, a loss and a dataset for the supervised learners."""

import torch
from torch import nn


class StripesDataset(torch.utils.data.Dataset):
    """Noisy 4x4 images with mean 3. Class 0 has horizontal stripes, and class 1 vertical ones."""

    def __len__(self):
        return 400

    def __getitem__(self, index):
        stripes = torch.tensor([[1.0] * 4, [-1.0] * 4] * 2)
        noise = torch.randn(1, 4, 4, generator=torch.Generator().manual_seed(index))
        return 3 + (stripes.T if index % 2 else stripes) + noise / 2, index % 2


class BatchNormModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.head = nn.BatchNorm2d(1), nn.Dropout(0.1), nn.Linear(16, 2)

    def forward(self, images):
        return self.head(self.dropout(self.norm(images)).flatten(1))


def compute_smoothed_loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)


class ResidualModel(nn.Module):
    """A non-sequential module, with a skip connection that no cut may cross and an in-place activation."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(inputs, 8), nn.Linear(8, 8), nn.Linear(8, outputs)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, images):
        hidden = self.relu(self.first(images.view(images.size(0), -1)))
        return self.last(hidden + torch.tanh(self.inner(hidden)))


class DropoutModel(ResidualModel):
    def forward(self, images):
        return nn.functional.dropout(super().forward(images), training=self.training)


def build_block_list(inputs, outputs):
    """Return a list of blocks that starts with a plain function and has wide hidden layers."""
    wide = [nn.Linear(inputs, 2048), nn.ReLU(), nn.Linear(2048, 512), nn.Tanh(), nn.Linear(512, 4), nn.Tanh()]
    return [lambda images: images.flatten(1) - 3, *wide, nn.Linear(4, 1024), nn.ReLU(), nn.Linear(1024, outputs)]
