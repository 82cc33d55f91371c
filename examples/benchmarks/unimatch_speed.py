"""Time a `unimatch` step beside a plain PyTorch loop of the same model and batch, and print the table as Markdown.

    python unimatch_speed.py DATA --out DIR [--backbone resnet50] [--crop 128] [--batch 4]

DATA holds labeled-24.txt and unlabeled-24.txt. The plain loop is in fp32 with Pillow's augmentation, as the paper's
code is. Both sides take the CutMix source from the same batch, and load in the training process.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from common import cucssod, print_table
from PIL import Image, ImageFilter, ImageOps
from torch import nn
from torchvision import transforms

CLASSES, WIDTH, THRESHOLD = 8, 256, 0.95
NORMALIZE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def build_conv_block(inputs: int, outputs: int, rate: int = 0) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3 if rate else 1, padding=rate, dilation=rate or 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))


class DeepLab(nn.Module):
    def __init__(self, backbone: str) -> None:
        super().__init__()
        net = torchvision.models.get_model(backbone, replace_stride_with_dilation=[False, False, True])
        self.early = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.late = nn.Sequential(net.layer2, net.layer3, net.layer4)
        self.branches = nn.ModuleList(build_conv_block(2048, WIDTH, rate) for rate in (0, 6, 12, 18))
        self.pooled, self.merge, self.skip = (
            build_conv_block(2048, WIDTH),
            build_conv_block(5 * WIDTH, WIDTH),
            build_conv_block(256, 48),
        )
        self.fuse = nn.Sequential(
            build_conv_block(WIDTH + 48, WIDTH, 1), build_conv_block(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, CLASSES, 1)
        )

    def forward(self, images: torch.Tensor, perturb_from: int | None = None) -> torch.Tensor:
        coarse = self.late(fine := self.early(images))
        if perturb_from is not None:
            fine, coarse = (torch.cat([maps, F.dropout2d(maps[perturb_from:], 0.5)]) for maps in (fine, coarse))
        parts = [branch(coarse) for branch in self.branches]
        parts.append(self.pooled(coarse.mean((2, 3), keepdim=True)).expand_as(parts[0]))
        context = F.interpolate(self.merge(torch.cat(parts, 1)), fine.shape[2:], mode="bilinear")
        return F.interpolate(self.fuse(torch.cat([self.skip(fine), context], 1)), images.shape[2:], mode="bilinear")


def make_weak_view(data: Path, line: str, crop: int) -> tuple[Image.Image, torch.Tensor]:
    paths = line.split()
    image = Image.open(data / paths[0]).convert("RGB")
    mask = Image.open(data / paths[1]) if paths[1:] else Image.new("L", image.size)
    zoom = random.uniform(0.5, 2)
    size = [round(side * zoom) for side in image.size]
    padding = (0, 0, *(max(0, crop - side) for side in size))
    x, y = (random.randint(0, max(0, side - crop)) for side in size)
    image = ImageOps.expand(image.resize(size, Image.Resampling.BILINEAR), padding).crop((x, y, x + crop, y + crop))
    mask = Image.fromarray(np.array(mask.resize(size, Image.Resampling.NEAREST)))
    mask = ImageOps.expand(mask, padding, 255).crop((x, y, x + crop, y + crop))
    if random.random() < 0.5:
        image, mask = ImageOps.mirror(image), ImageOps.mirror(mask)
    return image, torch.from_numpy(np.array(mask)).long()


def make_strong_view(image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
    """With its CutMix box."""
    if random.random() < 0.8:
        image = transforms.ColorJitter(0.5, 0.5, 0.5, 0.25)(image)
    image = transforms.RandomGrayscale(0.2)(image)
    if random.random() < 0.5:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    box = torch.zeros(image.size, dtype=torch.bool)
    if random.random() < 0.5:
        side = int(image.width * random.uniform(0.02, 0.4) ** 0.5)
        x, y = (random.randint(0, image.width - side) for _ in range(2))
        box[y : y + side, x : x + side] = True
    return NORMALIZE(image), box


def time_plain_step(data: Path, backbone: str, crop: int, batch: int, steps: int) -> float:
    lists = [(data / f"{name}-24.txt").read_text().splitlines() for name in ("labeled", "unlabeled")]
    model = DeepLab(backbone)
    optimizer, seconds = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4), []
    for _ in range(steps):
        started = time.perf_counter()
        labeled, unlabeled = (
            [make_weak_view(data, line, crop) for line in random.sample(lines, batch)] for lines in lists
        )
        truth, valid = (torch.stack([mask for _, mask in views]) for views in (labeled, unlabeled))
        images = torch.stack([NORMALIZE(image) for image, _ in labeled + unlabeled])
        known, weak, perturbed = model(images, perturb_from=batch).split(batch)
        confidence, labels = weak.detach().softmax(1).max(1)
        targets, mixed = [(labels, confidence, valid != 255)], []
        for _ in range(2):
            strong, boxes = map(torch.stack, zip(*(make_strong_view(image) for image, _ in unlabeled), strict=True))
            mixed.append(torch.where(boxes[:, None], strong.roll(1, 0), strong))
            targets.append(tuple(torch.where(boxes, values.roll(1, 0), values) for values in targets[0]))
        loss, outputs = (
            F.cross_entropy(known, truth, ignore_index=255),
            (perturbed, *model(torch.cat(mixed)).split(batch)),
        )
        for weight, logits, (labels, confidence, shown) in zip((0.5, 0.25, 0.25), outputs, targets, strict=True):
            entropy = F.cross_entropy(logits, labels, reduction="none")
            loss = loss + weight * (entropy * ((confidence >= THRESHOLD) & shown)).sum() / shown.sum()
        optimizer.zero_grad()
        (loss / 2).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", choices=["resnet50", "resnet101"], default="resnet50")
    parser.add_argument("--crop", type=int, default=128)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, since a machine's speed drifts")
    given = parser.parse_args()
    settings = [f"model.backbone.name={given.backbone}.tv_in1k", f"views.crop={given.crop}"]
    settings += [f"batch.labeled={given.batch}", f"batch.unlabeled={given.batch}"]
    options = ["--labeled", given.data / "labeled-24.txt", "--unlabeled", given.data / "unlabeled-24.txt"]
    options += ["--method", "unimatch", "--preset", "paper", "--steps", given.steps, "--device", "cpu"]
    options += [part for setting in settings for part in ("--set", setting)]
    plain, cucssod_seconds = [], {"bf16": [], "fp32": []}
    for number in range(given.rounds):
        plain.append(time_plain_step(given.data, given.backbone, given.crop, given.batch, given.steps))
        for precision, seconds in cucssod_seconds.items():
            run = cucssod("train", *options, "--precision", precision, "--out", given.out / f"{precision}-{number}")
            seconds.append(run.result["seconds_per_step"])
    rows = []
    for precision, seconds in cucssod_seconds.items():
        ratios = [reference / measured for reference, measured in zip(plain, seconds, strict=True)]
        speed = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        rows.append([precision, f"{statistics.median(plain):.2f}", f"{statistics.median(seconds):.2f}", speed])
    print_table(["Our precision", "Plain loop, s", "cucssod, s", "Speed"], rows)


if __name__ == "__main__":
    main()
