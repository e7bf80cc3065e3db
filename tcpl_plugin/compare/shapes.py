"""Cutting a labelled task into the shapes that real targets have."""

import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageEnhance

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.sampling import UNSET, generator_for

SHAPES = WHOLE, TAIL, PARTIAL, DOMINANT, SINGLE, SMALL, BURSTS, OPEN = (
    "whole",
    "tail",
    "partial",
    "dominant",
    "single",
    "small",
    "bursts",
    "open",
)
FEWEST_CLASSES = {TAIL: 2, DOMINANT: 2, PARTIAL: 3, OPEN: 3}
IMBALANCE = 20
"""A tail's largest class has this many times the images of its smallest."""
DOMINANCE = 9
"""A dominant class has this many times the images of all the others together."""
SMALL_SIZE, BURST_LENGTH = 40, 4
BURST_CHANGE = 0.03
"""The most by which a frame of a burst is cropped on each side, and brightened or darkened."""


def _drawn(words: Sequence[str], draw: int) -> list[int]:
    """A random order that, unlike a generator's, is the same in every version of Python and NumPy."""
    return sorted(range(len(words)), key=lambda index: digest_of([draw, words[index]]))


def class_order(shape: str, names: Sequence[str], draw: int) -> list[str]:
    """The classes among the images' `names`, in random order. A class that is to stand alone is not a rare one."""
    counts = Counter(names)
    classes = sorted(counts)
    order = [classes[index] for index in _drawn(classes, draw)]
    if shape in (DOMINANT, SINGLE):
        order.sort(key=lambda name: 3 * counts[name] < max(counts.values()))
    return order


def kept_rows(shape: str, names: Sequence[str], digests: Sequence[str], order: Sequence[str], draw: int) -> list[int]:
    """The images that a cut keeps, of the source for `open` and otherwise of the target. A burst repeats its image."""
    rows, counts = _drawn(digests, draw), Counter(names)
    if shape == WHOLE:
        return sorted(rows)
    if shape == SMALL:
        return sorted(rows[:SMALL_SIZE])
    if shape == BURSTS:
        return sorted(rows[: max(1, len(rows) // BURST_LENGTH)] * BURST_LENGTH)
    if shape in (DOMINANT, SINGLE):
        others = [row for row in rows if names[row] != order[0]] if shape == DOMINANT else []
        return sorted([row for row in rows if names[row] == order[0]] + others[: max(1, counts[order[0]] // DOMINANCE)])
    count, largest = len(order), max(counts.values())
    if shape == TAIL:
        room = {name: max(1, round(largest / IMBALANCE ** (rank / (count - 1)))) for rank, name in enumerate(order)}
    else:
        room = dict.fromkeys(order[: max(2, round(count * (2 if shape == OPEN else 1) / 3))], largest)
    taken, kept = Counter[str](), []
    for row in rows:
        taken[names[row]] += 1
        if taken[names[row]] <= room.get(names[row], 0):
            kept.append(row)
    return sorted(kept)


def cut(config: Config, task: Task, shape: str, folder: Path, output: Output) -> Config:
    """Write `task`, in that shape, as lists in `folder`, and return `config` with those. Its seed draws the cut."""
    if shape == WHOLE:
        return config
    if task.labelled is not None or (task.target_labels == UNSET).any():
        raise TcplError("--shapes cuts a task by its classes, so every target image needs one, and --labels none.")
    labelled = {"source": (task.source, task.labels), "target": (task.target, task.target_labels)}
    labelled |= {"test": task.test} if task.test else {}
    names = {role: _names(domain, labels.tolist(), task.classes.names) for role, (domain, labels) in labelled.items()}
    # Test images follow the target's class shares, but there is no reason to have few of them, or copies.
    roles = {OPEN: ["source"], SMALL: ["target"], BURSTS: ["target"]}.get(shape, ["target", "test"])
    order, lists = class_order(shape, names[roles[0]], config.seed), {}
    fewest = FEWEST_CLASSES.get(shape, 1)
    if len(order) < fewest:
        raise TcplError(f"The shape '{shape}' needs {fewest} classes or more, and the {roles[0]} has {len(order)}.")
    for role, (domain, _) in labelled.items():
        rows = kept_rows(shape if role in roles else WHOLE, names[role], domain.digests, order, config.seed)
        paths = [domain.paths[row] for row in rows]
        if shape == BURSTS and role in roles:
            paths = _write_frames(domain, rows, config.seed, folder / "frames", output)
        lists[role] = folder / f"{role}.csv"
        output.write_csv(lists[role], ["path", "label"], zip(paths, (names[role][row] for row in rows), strict=True))
    return config.model_copy(update=lists | {"path_column": None, "label_column": None})


def burst_frame(image: Image.Image, number: int, draw: int) -> Image.Image:
    """`image` as the next frame of a camera might show it: slightly moved, and slightly brighter or darker."""
    left, top, right, bottom, light = torch.rand(5, generator=generator_for(draw, "burst", number)).tolist()
    across, down = (BURST_CHANGE * side for side in image.size)
    box = left * across, top * down, image.width - right * across, image.height - bottom * down
    return ImageEnhance.Brightness(image.resize(image.size, box=box)).enhance(1 + BURST_CHANGE * (2 * light - 1))


def _write_frames(domain: Domain, rows: list[int], draw: int, folder: Path, output: Output) -> list[Path]:
    files = [folder.resolve() / f"{domain.digests[row][:16]}-{number}.jpg" for number, row in enumerate(rows)]
    for number, (row, file) in enumerate(zip(rows, files, strict=True)):
        if not file.exists():  # every method of a comparison asks for the same frames
            content = io.BytesIO()
            burst_frame(open_image(domain.paths[row], domain.scale), number, draw).save(content, "JPEG", quality=95)
            output.write_bytes(file, content.getvalue())
    return files


def _names(domain: Domain, labels: list[int], classes: list[str]) -> list[str]:
    """As the source calls each class, since a list may have been matched to it by number."""
    pairs = zip(labels, domain.names, strict=True)
    return [classes[label] if 0 <= label < len(classes) else name or "" for label, name in pairs]
