"""Lay MNIST and USPS out as tllib's `-d Digits` wants them: python digits_for_tllib.py FOLDER ROOT

FOLDER holds mnist.npz and usps.npz, each with uint8 x_train, y_train, x_test and y_test. ROOT/tail and ROOT/partial
are two more roots, in which MNIST has rare classes (1 to 20), and only three of the ten.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tcpl_plugin.compare.shapes import PARTIAL, TAIL, class_order, kept_rows


def write(pack: Path, root: Path) -> None:
    name, arrays = pack.stem, np.load(pack)
    (root / "image_list").mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        folder, lines = f"{name}_{split}_image", []
        (root / folder).mkdir(exist_ok=True)
        for number, (pixels, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
            Image.fromarray(pixels).save(root / folder / f"{number}.png", compress_level=1)
            lines.append(f"{folder}/{number}.png {label}\n")
        (root / "image_list" / f"{name}_{split}.txt").write_text("".join(lines))


def write_lopsided(root: Path, shape: str) -> None:
    """Both splits get the same class shares. The images are links."""
    mnist = root / shape / "MNIST"
    (mnist / "image_list").mkdir(parents=True)
    (root / shape / "USPS").symlink_to("../USPS")
    for split in ("train", "test"):
        (mnist / f"mnist_{split}_image").symlink_to(f"../../MNIST/mnist_{split}_image")
        listing = f"image_list/mnist_{split}.txt"
        lines = (root / "MNIST" / listing).read_text().splitlines(keepends=True)
        names = [line.split()[1] for line in lines]
        rows = kept_rows(shape, names, lines, class_order(shape, names, draw=0), draw=0)
        (mnist / listing).write_text("".join(lines[row] for row in rows))


if __name__ == "__main__":
    for name in ("mnist", "usps"):
        write(Path(sys.argv[1], f"{name}.npz"), Path(sys.argv[2], name.upper()))
    for shape in (TAIL, PARTIAL):
        write_lopsided(Path(sys.argv[2]), shape)
