"""From an image file to what it stores: a Pillow image of 8 bits a channel, or an array of deeper values."""

import mimetypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLESPERPIXEL, TiffImageFile

from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import strips
from tcpl_plugin.utils.errors import TcplError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
)
# Phones, cameras' raw files and instruments. Python's own table of types has some, and which depends on the system.
_UNREAD_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".jp2", ".exr", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
    | {".dcm", ".dicom", ".nii", ".fits", ".svs", ".ndpi", ".czi", ".nd2"}
)
MISSING = "does not exist"
PIXELS_IN_MEMORY = 100_000_000
"""Of all the images that threads are decoding at one time. A larger image is decoded alone."""
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnreadableImageError(TcplError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(path, fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.args[0]} {self.fault}."


def in_another_format(path: PurePath) -> bool:
    """Whether its name is that of an image which we do not read."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return False
    return suffix in _UNREAD_SUFFIXES or (mimetypes.guess_type(f"a{suffix}")[0] or "").startswith("image/")


class _Budget:
    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):  # a loader's worker has none of the threads that hold a share
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._taken, self._changed = 0, threading.Condition()

    @contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + pixels <= PIXELS_IN_MEMORY)
            self._taken += pixels
        try:
            yield
        finally:
            with self._changed:
                self._taken -= pixels
                self._changed.notify_all()


_budget = _Budget()


@contextmanager
def stored_pixels(path: Path, draft: bool = False) -> Iterator[Image.Image | np.ndarray]:
    """Upright. Other threads' large images wait until the block ends. A `draft` may be smaller, and comes sooner."""
    if isinstance(path, Item):
        yield path.read()[0]
        return
    if in_another_format(path) and path.exists():
        raise UnreadableImageError(path, "is in a format that is not read; convert it to JPEG, PNG or TIFF")
    try:
        with _pillow_image(path) as image, _by_tifffile(path) if image is None else _by_pillow(path, image, draft) as p:
            yield p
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
def _pillow_image(path: Path) -> Iterator[Image.Image | None]:
    """None for a TIFF that Pillow cannot open, or of whose bands it would lose some."""
    try:
        image = Image.open(path)
    except UnidentifiedImageError:
        with path.open("rb") as stream:
            if stream.read(4) not in _TIFF_STARTS:
                raise
        yield None
        return
    with image:
        tags: Any = image.tag_v2 if isinstance(image, TiffImageFile) else {}
        one_of_several = tags.get(SAMPLESPERPIXEL, 1) > 2 and len(image.getbands()) == 1
        deep_planes = tags.get(PLANAR_CONFIGURATION) == 2 and image.mode[:3] == "RGB" and tags[BITSPERSAMPLE][0] > 8
        # tifffile needs another package for LZW.
        yield None if one_of_several or (deep_planes and image.info["compression"] != "tiff_lzw") else image


@contextmanager
def _by_pillow(path: Path, image: Any, draft: bool) -> Iterator[Image.Image | np.ndarray]:
    with _budget.room_for(image.width * image.height):
        if draft:
            image.draft(None, (1, 1))
        low_bytes = _low_byte_tiles(image)
        ImageOps.exif_transpose(image, in_place=True)
        if not low_bytes and image.mode[0] not in "IF":
            yield image
            return
        values = _values(image, np.uint16 if low_bytes else None)
        image.close()
        if low_bytes:
            values <<= 8
            with Image.open(path) as again:
                again.tile = low_bytes
                ImageOps.exif_transpose(again, in_place=True)
                for rows in strips(*again.size):
                    values[rows] |= _rows(again, rows)
            again.close()
        yield values


def _low_byte_tiles(image: Any) -> list[Any]:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    tiles = []
    for tile in image.tile:
        layout, *others = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        if deep := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(layout)):
            swapped = deep[1] + _OTHER_BYTE[deep[2]]
            tiles.append(tile._replace(args=(swapped, *others) if others else swapped))
    return tiles


def _rows(image: Image.Image, rows: slice) -> np.ndarray:
    return np.asarray(image.crop((0, rows.start, image.width, rows.stop)))


def _values(image: Image.Image, dtype: Any) -> np.ndarray:
    """`np.asarray` would hold two more copies."""
    first = _rows(image, slice(0, 1))
    values = np.empty((image.height, *first.shape[1:]), dtype or first.dtype)
    for rows in strips(*image.size):
        values[rows] = _rows(image, rows)
    return values


@contextmanager
def _by_tifffile(path: Path) -> Iterator[np.ndarray]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        bands, pixels = page.samplesperpixel, page.imagewidth * page.imagelength * page.imagedepth
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        if bands not in (1, 3) and not (is_rgb and bands == 4):
            raise UnreadableImageError(path, f"has {bands} bands; save one as grey, or three as red, green and blue")
        if not is_rgb and page.photometric != tifffile.PHOTOMETRIC.MINISBLACK:
            raise UnreadableImageError(path, "is neither grey nor RGB; convert it")
        if pixels > _most_pixels():
            raise Image.DecompressionBombError
        with _budget.room_for(pixels * bands):
            values = page.asarray(squeeze=False)[:, 0]  # planes, rows, columns, samples
            values = np.moveaxis(values[..., 0], 0, -1) if len(values) > 1 else values[0]
            yield values if tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples else values[..., :3]
