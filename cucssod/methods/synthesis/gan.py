"""A small generator and discriminator of crops, after DCGAN. Pixels are in [-1, 1], and sizes are (width, height)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LATENT_DIM, COMPONENT_COUNT = 64, 160
COMPONENT_STD = 0.25
MAX_BLEND = 0.25  # the largest weight with which another component of the same class is mixed in
STRIDE = 8  # of the coarsest feature map


class Generator(nn.Module):
    """The latent distribution is a mixture of Gaussians with one component per reference crop, after DeLiGAN.

    With a single Gaussian, a hundred instances and a minute of training give no recognizable object.
    """

    owners: Tensor  # [K] the class of each component

    def __init__(self, size: tuple[int, int], num_classes: int, width: int) -> None:
        super().__init__()
        self.num_classes, self.grid = num_classes, (size[1] // STRIDE, size[0] // STRIDE)
        self.means = nn.Parameter(torch.randn(COMPONENT_COUNT, LATENT_DIM))
        self.register_buffer("owners", torch.arange(COMPONENT_COUNT) % num_classes)
        self.seed = nn.Linear(LATENT_DIM + num_classes, 4 * width * self.grid[0] * self.grid[1], bias=False)
        layers: list[nn.Module] = []
        for inputs, outputs in ((4 * width, 2 * width), (2 * width, width), (width, 3)):
            layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
        self.layers = nn.Sequential(*layers, nn.Tanh()).to(memory_format=torch.channels_last)

    def forward(self, labels: Tensor) -> Tensor:
        """Generate crops [N, 3, h, w] of the classes labels [N] from new noise."""
        is_same_class = labels[:, None] == self.owners
        random_keys = torch.rand(2, len(labels), COMPONENT_COUNT, device=labels.device) + is_same_class
        first, second = self.means[random_keys.argmax(2)]
        return self.generate_from_means(torch.lerp(first, second, MAX_BLEND * torch.rand_like(first[:, :1])), labels)

    def generate_from_means(self, means: Tensor, labels: Tensor) -> Tensor:
        """Generate crops [N, 3, h, w] of the classes labels [N] from noise around means [N, LATENT_DIM]."""
        noise = means + COMPONENT_STD * torch.randn_like(means)
        one_hot_labels = labels[:, None] == torch.arange(self.num_classes, device=labels.device)
        maps = self.seed(torch.cat([noise, 2.0 * one_hot_labels], 1)).view(len(labels), *self.grid, -1)
        return self.layers(maps.permute(0, 3, 1, 2)).float()


class Discriminator(nn.Module):
    """With `num_classes`, it scores a crop together with its label, by projection (Miyato and Koyama, 2018)."""

    def __init__(self, size: tuple[int, int], width: int, num_classes: int = 0) -> None:
        super().__init__()
        channels = (3, width, 2 * width, 4 * width)
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 4, 2, 1) for pair in pairwise(channels))
        self.judge = nn.Linear(4 * width * size[0] * size[1] // STRIDE**2, 1 + num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the logits [N] that crops [N, 3, h, w] with labels [N] are real."""
        for conv in self.convs:
            crops = F.leaky_relu(conv(crops), 0.2)
        logits = self.judge(crops.permute(0, 2, 3, 1).flatten(1)).float()
        return logits[:, 0] if labels is None else logits[:, 0] + logits.gather(1, 1 + labels[:, None])[:, 0]
