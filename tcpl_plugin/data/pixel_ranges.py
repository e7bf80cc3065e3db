"""Choosing which values of a domain's deep images are black and white."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from tcpl_plugin.data.scaling import NO_SCALE, SIXTEEN_BITS, JoinedScale, Kind, Levels, Range, Scale, fitted_range
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)

ODD_IMAGES, ODD_REACH = 0.1, 2
"""Up to this share of the images, such as flashes, do not set a range if they pass the rest by this many spans."""
KEPT_SHARE = 2 / 3
"""A range suits an image if it holds this much of its span. One with a bit too few holds half."""
FEWEST_TO_DOUBT_A_RUN = 10
"""Fewer images that a run's range does not suit may be dark frames of the same camera."""
_ADVICE = "To choose, give --pixel-range=LOW,HIGH"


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
