"""Lay MNIST and USPS out as tllib's `-d Digits` wants them: python digits_for_tllib.py FOLDER ROOT

FOLDER holds mnist.npz and usps.npz, each with uint8 x_train, y_train, x_test and y_test.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image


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


if __name__ == "__main__":
    for name in ("mnist", "usps"):
        write(Path(sys.argv[1], f"{name}.npz"), Path(sys.argv[2], name.upper()))
