"""What the default head costs with ResNet-50 and a source of 120,000 images."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import torch
from common import print_hardware, print_table
from safetensors.torch import save

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.data.images import jpeg_bytes, thumbnail
from tcpl_plugin.labelers.suspects import suspect_labels
from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import Examples, evidence_images
from tcpl_plugin.training.labelling import SOURCE_SAMPLE
from tcpl_plugin.utils.sampling import sample_by_class

LARGE_SOURCE, MANY_CLASSES = 120_000, 345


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
    parser.add_argument("pictures", type=Path, help="a folder of class folders, whose pictures stand for the source's")
    arguments = parser.parse_args()
    large_source(arguments.backbone, arguments.image_size, arguments.pictures)
    print_hardware()


if __name__ == "__main__":
    main()
