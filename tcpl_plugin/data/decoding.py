"""From an image file, or an image in memory, to what it stores: a Pillow image of 8 bits, or a deeper array."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from tcpl_plugin.data.scaling import OVERSHOOT
from tcpl_plugin.utils.errors import TcplError

CHANNEL_COUNTS = (1, 3, 4)
Pixels = Image.Image | np.ndarray
"""A Pillow image of 8 bits a channel, or values shaped (H, W) or (H, W, C)."""

# Datasets are written for processes: few can be read by two threads, and two Subsets may share one open file.
_reading = threading.RLock()

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
# Phones, cameras' raw files and instruments.
UNREAD_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".jp2", ".exr", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
    | {".dcm", ".dicom", ".nii", ".fits", ".svs", ".ndpi", ".czi", ".nd2", ".tga", ".pbm", ".pnm", ".svg"}
)
MISSING = "does not exist"
MOST_PIXELS_IN_PARALLEL = 25_000_000
"""Larger images are decoded one at a time, or threads could fill the memory."""
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_REDUCED_OR_MASK = 0b101  # of a TIFF page's NewSubfileType
_FRAMES = "has several frames; save the one to classify, or each of them, as a file of its own"
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class NotAnImageError(TcplError):
    """A fault in how the data is made, which skipping one image would not cure."""


class Item(type(Path())):  # type: ignore[misc]  # Path itself takes subclasses only from Python 3.12
    """The image `dataset[index]`, read when it is needed. As a path it is only a name, such as <source>/12."""

    dataset: Any = None
    index = 0

    @classmethod
    def of(cls, dataset: Any, index: int, name: str | Path) -> "Item":
        item = cls(name)
        item.dataset, item.index = dataset, index
        return item

    def __eq__(self, other: object) -> bool:
        # Two datasets may make different images of one file.
        return super().__eq__(other) is True and getattr(other, "dataset", self.dataset) is self.dataset

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)  # a copy must not take a whole dataset along

    def read(self) -> tuple[Pixels, Any]:
        """The upright image, and whatever follows it in the item, or None."""
        with _reading:
            image, label = image_and_label(self.dataset[self.index])
            return _pixels(image, self), label


def image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, np.ndarray | Tensor) and value.ndim in (2, 3))


def _pixels(image: Any, name: Path) -> Pixels:
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)  # a copy, so closing it leaves the user's open
        return np.asarray(upright) if upright.mode[0] in "IF" else upright
    if not isinstance(image, np.ndarray | Tensor):
        raise NotAnImageError(
            f"{name} is of type {type(image).__name__}. Give a PIL image, an array or a tensor, or an (image, label) "
            "pair of one."
        )
    values = _channels_last(image, name)
    if values.dtype.kind in "iu":
        return values
    low, high = float(values.min()), float(values.max())
    if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
        raise NotAnImageError(
            f"{name} has values from {low:.3g} to {high:.3g}, and an image of floats must lie between 0 and 1. If it "
            "is normalised already, leave Normalize out of its transform: tcpl resizes and normalises images itself. "
            "If it runs to 255, convert it to uint8."
        )
    return (values.clip(0, 1) * 255).round().astype(np.uint8)


def _channels_last(image: np.ndarray | Tensor, name: Path) -> np.ndarray:
    shape = tuple(image.shape)
    first, last = (len(shape) == 3 and shape[axis] in CHANNEL_COUNTS for axis in (0, -1))
    if not (len(shape) == 2 or first or last) or 0 in shape:
        raise NotAnImageError(
            f"{name} has the shape {shape}. An image is (H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels. "
            "A batch has one more axis in front of the three."
        )
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        last = not first
    return np.moveaxis(image, 0, -1) if first and not last else image


class UnreadableImageError(TcplError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(path, fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.args[0]} {self.fault}."


def names_an_image(text: str) -> bool:
    """Whether it ends as an image's name does, in a format that we read or in another."""
    suffix = PurePosixPath(text).suffix.lower()
    return suffix in IMAGE_SUFFIXES or suffix in UNREAD_SUFFIXES


@cache
def _lock_of(process: int) -> Any:
    """One for each process, since a forked worker has none of the threads that may hold its parent's."""
    return threading.Lock()


def _room_for(pixels: int) -> Any:
    return _lock_of(os.getpid()) if pixels > MOST_PIXELS_IN_PARALLEL else nullcontext()


@contextmanager
def stored_pixels(path: Path, draft: bool = False, plain: bool = False) -> Iterator[Image.Image | np.ndarray]:
    """Upright. Other threads' large images wait until the block ends. A `draft` may be smaller, and comes sooner.

    With `plain`, it is what torchvision's loader gives, which is not turned upright.
    """
    if isinstance(path, Item):
        yield path.read()[0]
        return
    if path.suffix.lower() in UNREAD_SUFFIXES and path.exists():
        raise UnreadableImageError(path, "is in a format that is not read; convert it to JPEG, PNG or TIFF")
    try:
        if plain:
            with Image.open(path) as image, _room_for(image.width * image.height):
                converted = image.convert("RGB")
                converted.info.clear()  # of any transparent colour
                yield converted
            return
        with path.open("rb") as stream:
            is_tiff = stream.read(4) in _TIFF_STARTS
        with _tiff(path, draft) if is_tiff else _by_pillow(path, draft) as pixels:
            yield pixels
    except UnreadableImageError:
        raise
    except FileNotFoundError as error:
        raise UnreadableImageError(path, MISSING) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(path, "is empty or is not an image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, f"has more than {_most_pixels():,} pixels; shrink it") from error
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own
        raise UnreadableImageError(path, f"cannot be read ({error})") from error


def _most_pixels() -> int:
    return 2 * (Image.MAX_IMAGE_PIXELS or sys.maxsize)


@contextmanager
def _by_pillow(path: Path, draft: bool) -> Iterator[Image.Image | np.ndarray]:
    with Image.open(path) as image, _room_for(image.width * image.height):
        # The further images in a camera's JPEG (MPO) are previews.
        if image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False):
            raise UnreadableImageError(path, _FRAMES)
        if draft:
            image.draft(None, (1, 1))
        low_bytes = _low_byte_tiles(image)
        ImageOps.exif_transpose(image, in_place=True)
        if not low_bytes and image.mode[0] not in "IF":
            yield image
            return
        values = np.asarray(image)
        image.close()
        if low_bytes:
            values = np.left_shift(values, 8, dtype=np.uint16)
            with Image.open(path) as again:
                again.tile = low_bytes
                ImageOps.exif_transpose(again, in_place=True)
                values |= np.asarray(again)
        yield values


def _low_byte_tiles(image: Any) -> list[Any]:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    tiles = []
    for tile in image.tile:
        layout, *others = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        deep = re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(layout))
        if deep:
            swapped = deep[1] + _OTHER_BYTE[deep[2]]
            tiles.append(tile._replace(args=(swapped, *others) if others else swapped))
    return tiles


@contextmanager
def _tiff(path: Path, draft: bool) -> Iterator[Image.Image | np.ndarray]:
    """Pillow knows more compressions and colour spaces, and tifffile more layouts of bands and types of number."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        bands, pixels = page.samplesperpixel, page.imagewidth * page.imagelength
        # A smaller page is a thumbnail, or a level of a pyramid.
        later: Iterator[Any] = (other.aspage() for other in islice(file.pages, 1, None))
        if page.imagedepth > 1 or any(
            other.imagewidth * other.imagelength >= pixels and not other.subfiletype & _REDUCED_OR_MASK
            for other in later
        ):
            raise UnreadableImageError(path, _FRAMES)
        is_rgb, is_grey = (
            page.photometric == kind for kind in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.MINISBLACK)
        )
        if (is_grey and bands > 3) or (is_rgb and bands > 4) or (bands == 2 and page.bitspersample > 8):
            raise UnreadableImageError(path, f"has {bands} bands; save one as grey, or three as red, green and blue")
        is_deep = (is_grey or is_rgb) and page.bitspersample in (16, 32, 64)
        has_codec = page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS
        is_upright = page.tags.valueof("Orientation", 1) == 1
        # Of three grey bands, Pillow would keep one.
        if not (is_deep and has_codec and is_upright) and not (is_grey and bands == 3):
            with _by_pillow(path, draft) as found:
                yield found
            return
        if pixels > _most_pixels():
            raise Image.DecompressionBombError
        with _room_for(pixels * bands):
            values = page.asarray(squeeze=False)[:, 0]  # planes, rows, columns, samples
            values = np.moveaxis(values[..., 0], 0, -1) if len(values) > 1 else values[0]
            yield values if tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples else values[..., :3]
