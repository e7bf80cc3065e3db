"""Time for each image, and peak memory, with ten times Office-31's images and with 345 classes.

Random images stream through a cache far smaller than they are, under a small network, so that anything which grows
with the data shows.
"""

import argparse
import tempfile
from pathlib import Path

from common import in_new_process, peak_gib, print_hardware, print_table, seconds_of, write_images

from tcpl_plugin.config import recipes
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.training.builder import assemble
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils.devices import choose_device

SIZES = [(4100, 31), (41000, 31), (41000, 345)]
TARGET_SHARE = 0.5
SETTINGS = {"backbone": "small-cnn", "pretrained": False, "image_size": 28, "image_cache_gib": 0.002}
STEPS = 30


def measure(source: Path, target: Path) -> list[object]:
    config = recipes.resolve("tcpl", SETTINGS | {"source": source, "target": target})
    trainer = assemble(config, read_task(config), choose_device("auto")).trainer
    training, consensus = trainer.training, trainer.training.callbacks[0]
    consensus.label(training)
    seconds_of(trainer.step, 5)
    per_image = [
        seconds_of(trainer.step, STEPS) / trainer.images_per_step,
        seconds_of(lambda: consensus.label(training)) / len(training.target),
        seconds_of(lambda: Projection.project(training)) / len(training.source),
        seconds_of(lambda: predict(training.classifier, training.target)) / len(training.target),
    ]
    return [*(f"{1000 * seconds:.2f}" for seconds in per_image), f"{peak_gib():.2f}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for images, classes in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            counts = {"source": round(images * (1 - TARGET_SHARE)), "target": round(images * TARGET_SHARE)}
            folders = [write_images(Path(scratch, name), count, classes, 32) for name, count in counts.items()]
            rows.append([f"{images:,}", classes, *in_new_process(measure, *folders)])
    print_table(
        ["Images", "Classes", "Training, ms an image", "Labelling", "Projection", "Prediction", "Peak GiB"], rows
    )
    print_hardware()


if __name__ == "__main__":
    main()
