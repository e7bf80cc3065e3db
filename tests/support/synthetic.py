"""Tiny domains that a small network learns in a few steps: each class is a coloured square on a noisy ground."""

import colorsys
import csv
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from tcpl_plugin import Callback

CLASSES = ["back_pack", "café chair", "mug"]
TINY = {
    "backbone": "small-cnn",
    "pretrained": False,
    "image_size": 16,
    "crop_fraction": 1,
    "batch_size": 6,
    "steps": 6,
    "device": "cpu",
    "report": False,
    "committee.refreshes": 2,
    "prototype.channels": 16,
    "memory.slots": 16,
    **{f"{head}.width": 16 for head in ("linear", "memory")},
    **{f"{alignment}.hidden": 16 for alignment in ("dann", "cdan", "mdd")},
}

COMMITTEE = {"committee.threshold": 0.3}


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, training):
        if training.steps_done == self.step:
            raise KeyboardInterrupt


def flags(settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def out_of(words):
    return Path(words[words.index("--out") + 1])


def write_domain(folder, *, seed, ground=60, classes=CLASSES, counts=8, size=(24, 24)):
    random = np.random.default_rng(seed)
    (width, height), side = size, min(size) // 2
    for position, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        colour = 255 * np.array(colorsys.hsv_to_rgb(position / len(classes), 1, 1))
        for number in range(counts if isinstance(counts, int) else counts[position]):
            pixels = random.normal(ground, 15, (height, width, 3))
            top, left = random.integers(height - side), random.integers(width - side)
            pixels[top : top + side, left : left + side] = colour
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{position}-{number}.png")
    return folder


def read_json(file):
    return json.loads(file.read_text(encoding="utf-8"))


def write_labels(file, rows):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("path", "label"), *rows])
    return file


def read_rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


def differing(first, second):
    """The names of the tensors that differ between two state dictionaries, or two runs' models."""
    first, second = (
        state if isinstance(state, dict) else load_file(state / "model.safetensors") for state in (first, second)
    )
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
