"""From pixel values that are deeper than 8 bits to a picture, by one scale for all the images of a domain."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

Range = tuple[float, float]
"""The values that become black and white."""
Kind = Literal["integers", "floats"]

SIXTEEN_BITS = (0, 2**16 - 1)
# No sensor has 15 bits, and taking a dim 16-bit domain for one would brighten it for nothing.
_DEPTHS: list[Range] = [(0, 2**bits - 1) for bits in (*range(8, 15), 16)]
USUAL_RANGES: dict[Kind, list[Range]] = {"integers": _DEPTHS, "floats": [(0, 1), (-1, 1), *_DEPTHS]}
OVERSHOOT = 0.05
"""The share of a range by which values may pass its ends and still count as within it."""
FEWEST_LEVELS = 16
"""Of 256. Values that reach fewer do not fill a range."""
FARTHEST_SPANS = 8
"""A value that lies this many times an image's span beyond its other values marks missing data."""
PIXELS_AT_A_TIME = 2**20

ODD_IMAGES, ODD_REACH = 0.1, 2
"""Up to this share of the images, such as flashes, do not set a range if they pass the rest by this many spans."""
KEPT_SHARE = 2 / 3
"""A range suits an image if it holds this much of its span. One with a bit too few holds half."""
FEWEST_TO_DOUBT_A_RUN = 10
"""Fewer images that a run's range does not suit may be dark frames of the same camera."""
_ADVICE = "To choose, give --pixel-range=LOW,HIGH"


class Levels(NamedTuple):
    """The darkest and the brightest of an image's values, outliers aside; NaN if none is finite."""

    kind: Kind
    low: float
    high: float

    def within(self, limits: Range) -> bool:
        slack = OVERSHOOT * (limits[1] - limits[0])
        return limits[0] - slack <= self.low and self.high <= limits[1] + slack


@dataclass(frozen=True)
class Scale:
    """A range for each kind of value. An image of a kind that has none is scaled as a domain of its own."""

    integers: Range | None = None
    floats: Range | None = None
    given: bool = field(default=False, compare=False)
    """Whether the user chose the ranges, which then hold whatever they do to an image."""
    others: tuple["Scale", ...] = ()
    """Where domains were joined, the scales that differ from the first one's."""
    plain: bool = False
    """Read files as torchvision's and tllib's datasets do: the first frame as RGB, whatever its EXIF orientation."""

    def __str__(self) -> str:
        ranges = [limits for scale in (self, *self.others) for limits in (scale.integers, scale.floats) if limits]
        return ", ".join(f"{low:g} to {high:g}" for low, high in ranges) or "8 bits"

    def of(self, path: Path) -> "Scale":
        """The scale of one of the domain's images."""
        return self

    def fault(self, levels: Levels) -> str | None:
        """What this scale does to an image, if that loses its picture."""
        if np.isnan(levels.low):
            return "has no finite value"
        black, white = limits = getattr(self, levels.kind)
        low, high = (255 * (value - black) / (white - black) for value in (levels.low, levels.high))
        values = f"its values are {levels.low:g} to {levels.high:g}, of {black:g} to {white:g}"
        if not levels.within(limits):
            return f"is clipped: {values}"
        is_flat = low < high and (high < FEWEST_LEVELS or high - low < FEWEST_LEVELS / 2)
        return f"comes out nearly flat: {values}" if is_flat else None


@dataclass(frozen=True)
class JoinedScale(Scale):
    """The scales of several domains, with the one that each deep image has. A run stores it without the paths."""

    by_path: Mapping[Path, Scale] = field(default_factory=dict, compare=False, repr=False)

    def of(self, path: Path) -> Scale:
        return self.by_path.get(path, self)


NO_SCALE = Scale()
PLAIN = Scale(plain=True)


def _kind(values: np.ndarray) -> Kind:
    return "floats" if values.dtype.kind == "f" else "integers"


def levels_of(values: np.ndarray) -> Levels | None:
    """None for 8-bit values, which need no scale. `values` is (H, W), or (H, W, C) with alpha as a fourth channel."""
    if values.dtype == np.uint8:
        return None
    stride = 1 + int((values.shape[0] * values.shape[1] / PIXELS_AT_A_TIME) ** 0.5)
    sample = np.atleast_3d(values)[::stride, ::stride, :3]
    ordered = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    if not len(ordered):
        return Levels(_kind(values), np.nan, np.nan)
    distinct = np.unique(ordered)
    if len(distinct) < FEWEST_LEVELS:
        return Levels(_kind(values), float(ordered[0]), float(ordered[-1]))
    # Hot pixels are few. A no-data mark may fill half the image, but it is one value, far from all the others.
    low, high = _trimmed_ends(ordered)
    inner_low, inner_high = _trimmed_ends(distinct)
    reach = FARTHEST_SPANS * (inner_high - inner_low)
    low = min(low, inner_low) if low >= inner_low - reach else inner_low
    high = max(high, inner_high) if high <= inner_high + reach else inner_high
    return Levels(_kind(values), low, high)


def _trimmed_ends(ordered: np.ndarray) -> Range:
    outliers = 1 + len(ordered) // 1000
    return float(ordered[outliers]), float(ordered[-1 - outliers])


def fitted_range(levels: Levels) -> Range:
    """The narrowest usual range that holds the values, if they fill enough of it; otherwise their own."""
    span = levels.high - levels.low
    for black, white in USUAL_RANGES[levels.kind]:
        # Rounding and resampling take floats a little past their range. An integer past it has another bit.
        if levels.within((black, white)) and (levels.kind == "floats" or levels.high <= white):
            if span == 0 or span / (white - black) >= FEWEST_LEVELS / 256:
                return black, white
            break
    return (levels.low, levels.high) if span else (levels.low - abs(levels.low), levels.high + abs(levels.high))


def to_picture(values: np.ndarray, scale: Scale = NO_SCALE) -> Image.Image:
    """An 8-bit image of mode L, RGB or RGBA, from values shaped as for `levels_of`. NaN becomes black."""
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype == np.uint8:
        return Image.fromarray(values)
    kind, picture = _kind(values), np.empty(values.shape, np.uint8)
    limits = getattr(scale, kind)
    if limits is None:
        levels = levels_of(values)
        limits = fitted_range(levels) if levels and not np.isnan(levels.low) else (0, 1)
    step = max(1, PIXELS_AT_A_TIME // values.shape[1])  # so that the copies in float64 stay small
    for rows in (slice(top, top + step) for top in range(0, len(values), step)):
        picture[rows] = _to_bytes(values[rows], limits)
        if values.shape[2:] == (4,):
            picture[rows, :, 3] = _to_bytes(values[rows, :, 3:], (0, 1) if kind == "floats" else SIXTEEN_BITS)[..., 0]
    return Image.fromarray(picture)


def _to_bytes(values: np.ndarray, limits: Range) -> np.ndarray:
    """Floats and 16-bit colour are rounded down, as Pillow does it."""
    black, white = limits
    if values.ndim == 3 and values.dtype == np.uint16 and (black, white) == SIXTEEN_BITS:
        return values >> 8
    scaled = np.nan_to_num((values.astype(np.float64).clip(black, white) - black) * (255 / (white - black)))
    return np.floor(scaled.astype(np.float32)) if _kind(values) == "floats" else scaled.round()


def domain_scale(
    parts: Mapping[Path, Mapping[Path, Levels]], given: Range | None, known: Sequence[Scale], may_measure: bool
) -> Scale:
    """The scale of a domain, with ranges of its own for each part.

    Args:
        parts: for each origin, the levels of its deep images.
        given: the user's range, which is taken as it is.
        known: a run's scales, in the order of preference. The first that suits a typical image is taken.
        may_measure: whether images that no known scale suits get a range of their own, in place of an error.
    """
    by_path = dict[Path, Scale]()
    for origin, deep in parts.items():
        found = {
            kind: _range(origin, [own for own in deep.values() if own.kind == kind], given, known, may_measure)
            for kind in sorted({levels.kind for levels in deep.values()})
        }
        ranges = {kind: limits for kind, (limits, _) in found.items()}
        scale = Scale(ranges.get("integers"), ranges.get("floats"), any(chosen for _, chosen in found.values()))
        _check_pictures(origin, deep, scale, 2 if not known else FEWEST_TO_DOUBT_A_RUN)
        by_path |= dict.fromkeys(deep, scale)
    first, *others = dict.fromkeys(by_path.values()) or [NO_SCALE]
    return JoinedScale(first.integers, first.floats, first.given, tuple(others), by_path=by_path) if others else first


def _range(
    origin: Path, images: list[Levels], given: Range | None, known: Sequence[Scale], may_measure: bool
) -> tuple[Range, bool]:
    """The range for images of one kind, and whether the user chose it."""
    if given:
        return given, True
    kind = images[0].kind
    finite = [levels for levels in images if not math.isnan(levels.low)] or [Levels(kind, 0, 1)]
    _, lows, highs = zip(*finite, strict=True)
    typical = Levels(kind, statistics.median_high(lows), statistics.median_low(highs))
    measured = fitted_range(Levels(kind, *_without_odd_images(sorted(lows), sorted(highs))))
    for scale in known:
        for limits in sorted(_ranges(scale, kind), key=lambda ends: (ends != measured, ends[1] - ends[0])):
            inside = min(typical.high, limits[1]) - max(typical.low, limits[0])
            if scale.given or typical.within(limits) or inside > KEPT_SHARE * (typical.high - typical.low):
                return limits, scale.given
    expected = [limits for scale in known for limits in _ranges(scale, kind)]
    if expected and not may_measure:
        raise TcplError(
            f"The pixel values in {origin} do not fit the run's range of {expected[0][0]:g} to {expected[0][1]:g}. "
            f"If they are from another camera, give --pixel-range={measured[0]:g},{measured[1]:g}. To clip them, give "
            "the run's range."
        )
    if expected or measured != (SIXTEEN_BITS if kind == "integers" else (0, 1)):
        logger.warning("In %s, pixel values of %g to %g are taken for black to white. %s.", origin, *measured, _ADVICE)
    return measured, False


def _ranges(scale: Scale, kind: Kind) -> list[Range]:
    return [limits for part in (scale, *scale.others) if (limits := getattr(part, kind))]


def _without_odd_images(lows: list[float], highs: list[float]) -> Range:
    """The ends of a domain's values, from its images' ends in ascending order."""
    spare = math.ceil(ODD_IMAGES * len(lows)) if len(lows) > 3 else 0
    low, high = lows[spare], highs[-1 - spare]
    reach = ODD_REACH * (high - low) if high > low else math.inf
    return min(end for end in lows if end >= low - reach), max(end for end in highs if end <= high + reach)


def _check_pictures(origin: Path, deep: Mapping[Path, Levels], scale: Scale, fewest: int) -> None:
    lost = [f"{path} {fault}" for path, levels in deep.items() if (fault := scale.fault(levels))]
    if not scale.given and len(lost) >= max(fewest, len(deep) / 2):
        raise TcplError(
            f"Pixel values of {scale} do not suit the images in {origin}. If they are from several cameras, give a "
            f"folder or a list for each. {_ADVICE}:{bulleted(lost)}"
        )
    if lost:
        logger.warning("The scale of %s does not suit these images. %s:%s", origin, _ADVICE, bulleted(lost))
