"""What each head adds to a training step of ResNet-50 at 224 pixels, with full banks, up to the papers' sizes."""

import argparse
from typing import Any

import torch
from common import in_new_process, peak_gib, print_hardware, print_table, seconds_of
from torch import nn

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.base import Step
from tcpl_plugin.utils.devices import autocast, choose_device, choose_dtype, prepare_device

BATCH = 36
CASES = {
    "linear, 31 classes": ("linear", 31, {}),
    "memory, 31 × 512, k = 3": ("memory", 31, {}),
    "memory, 12 × 8,192, k = 64": ("memory", 12, {"slots": 8192, "neighbours": 64}),
    "memory, 345 × 512, k = 3": ("memory", 345, {}),
    "prototype, 31 × 3": ("prototype", 31, {}),
    "prototype, 345 × 3": ("prototype", 345, {}),
}


def backbone_cost(name: str, size: int, repeats: int) -> tuple[float, torch.Size]:
    """Seconds for a step, and the shape of an image's maps."""
    device = choose_device("auto")
    prepare_device(device)
    backbone = create_backbone(name, size, pretrained=False).placed(device)
    images = torch.randn(2 * BATCH, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)

    def step() -> None:
        with autocast(device, choose_dtype("auto", device)):
            maps = backbone(images)
        maps.float().mean().backward()

    step()
    return seconds_of(step, repeats), backbone(images[:2]).shape[1:]


def head_cost(name: str, classes: int, options: dict[str, Any], shape: torch.Size, repeats: int) -> tuple[float, float]:
    """Seconds for a step, and GiB for the head's state and its work together."""
    device = choose_device("auto")
    maps = torch.randn(2 * BATCH, *shape, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    before, head = peak_gib(), HEADS[name](shape[0], classes, HEADS[name].options_type(**options)).to(device)
    if bank := getattr(head, "bank", None):
        bank.keys.normal_(std=bank.keys.shape[2] ** -0.5)
        bank.images.copy_(torch.arange(bank.images.numel()).view_as(bank.images))

    def step() -> None:
        output, labels = head(maps), torch.randint(classes, (BATCH,), device=device)
        seen = Step(
            output.rows(0, BATCH), labels, torch.randint(2**30, (BATCH,), device=device), output.rows(BATCH, 2 * BATCH)
        )
        sum(head.losses(seen).values(), nn.functional.cross_entropy(seen.source.logits, labels)).backward()
        head.observe(seen)

    step()
    return seconds_of(step, repeats), peak_gib() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--image-size", type=int, default=224)
    arguments = parser.parse_args()
    repeats = 50 if torch.cuda.is_available() else 1
    backbone, shape = in_new_process(backbone_cost, arguments.backbone, arguments.image_size, repeats)
    costs = {title: in_new_process(head_cost, *case, shape, 5 * repeats) for title, case in CASES.items()}
    rows = [
        [title, 1000 * seconds, f"{seconds / backbone:.1%}", f"{gib:.2f}"] for title, (seconds, gib) in costs.items()
    ]
    print_table(["Head", "ms a step", "Of the backbone's step", "GiB"], rows)
    print(f"The backbone's forward and backward pass on {2 * BATCH} images: {1000 * backbone:.0f} ms, uncompiled.")
    print_hardware()


if __name__ == "__main__":
    main()
