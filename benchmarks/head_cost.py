"""What each head adds to a training step of ResNet-50, and what the default head costs with a source of 120,000."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from common import in_new_process, peak_gib, print_hardware, print_table, seconds_of
from safetensors.torch import save
from torch import nn

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.data.images import jpeg_bytes, thumbnail
from tcpl_plugin.labelers.suspects import suspect_labels
from tcpl_plugin.nn.heads import HEADS, ExampleHead
from tcpl_plugin.nn.heads.base import Step
from tcpl_plugin.nn.heads.evidence import Examples, evidence_images
from tcpl_plugin.training.labelling import SOURCE_SAMPLE
from tcpl_plugin.utils.devices import autocast, choose_device, choose_dtype, prepare_device
from tcpl_plugin.utils.sampling import sample_by_class

BATCH = 36
LARGE_SOURCE, MANY_CLASSES = 120_000, 345
CASES = {
    "linear, 31 classes": ("linear", 31, {}),
    "examples, 345 classes": ("examples", 345, {}),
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


def processor_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


@torch.no_grad()
def large_source(name: str, size: int, pictures: Path) -> None:
    """On the CPU, with random features. The run's large files are sized one by one, its pictures from `pictures`."""
    backbone = create_backbone(name, size, pretrained=False).placed(torch.device("cpu")).eval()
    labels, features = torch.arange(LARGE_SOURCE) % MANY_CLASSES, torch.randn(LARGE_SOURCE, backbone.out_features)
    head, source = (
        ExampleHead(backbone.out_features, MANY_CLASSES).eval(),
        Examples.of(features[..., None, None], labels),
    )
    seconds = [
        processor_seconds(work) for work in (lambda: suspect_labels(features, labels), lambda: head.project(source))
    ]
    print(f"Finding suspects takes {seconds[0]:.0f} s, and choosing the examples {seconds[1]:.0f} s.")

    def added(batch: int) -> float:
        images = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
        encoded = backbone.encode(images)
        parts = lambda: head.scores(head(encoded)), lambda: backbone.encode(images)
        return median(processor_seconds(parts[0]) / processor_seconds(parts[1]) for _ in range(3))

    print_table(["Batch", "The head's time, of the backbone's"], [[batch, f"{added(batch):.1%}"] for batch in (1, 16)])
    files = sorted(pictures.glob("*/*"))
    picture = mean(len(jpeg_bytes(thumbnail(file))) for file in files[:: len(files) // 200 + 1])
    weights = [len(save({k: v.contiguous() for k, v in part.state_dict().items()})) for part in (backbone, head)]
    sizes = {
        "model": sum(weights),
        "checkpoint, fine-tuned": sum(weights),
        f"{len(evidence_images(head)):,} pictures": len(evidence_images(head)) * picture,
        "source features": features[sample_by_class(labels, SOURCE_SAMPLE)].half().nbytes,
    }
    print_table([*sizes, "In all, MiB"], [[part / 2**20 for part in (*sizes.values(), sum(sizes.values()))]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--large-source", type=Path, metavar="FOLDER", help="measure that instead, with such pictures")
    arguments = parser.parse_args()
    if arguments.large_source:
        large_source(arguments.backbone, arguments.image_size, arguments.large_source)
        print_hardware()
        return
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
