"""A model's own preprocessing, as timm or transformers resolves it.

It travels in the keys of timm's `pretrained_cfg`, so that a checkpoint's values can be laid over a model's.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import TypeAdapter
from torch import Tensor

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.progress import announce

TORCHVISION = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
"""For a module that says nothing of its input."""
_COPIED = ("mean", "std", "interpolation", "crop_mode", "resizer", "crop_rounding")
KEYS = ("input_size", "crop_pct", *_COPIED)
_PROBE_SIZES = [(301, 200), (211, 263)]


def from_config(config: Mapping[str, Any], size: int | None = None) -> Preprocessing:
    """What timm's `create_transform` does to an image at prediction, at the model's own size or at `size`."""
    from timm.data import resolve_data_config

    try:
        resolved = dict(config) | resolve_data_config({"img_size": size}, dict(config))
        _, height, width = resolved["input_size"]
        values = {key: resolved[key] for key in _COPIED if key in resolved}
        for key in ("mean", "std"):
            values[key] = tuple(np.broadcast_to(values[key], 3).tolist())
        values |= {"size": width, "resize": math.floor(width / resolved["crop_pct"])}
        preprocessing = TypeAdapter(Preprocessing).validate_python(values)
    except (ValueError, TypeError) as error:
        raise TcplError(f"The model's description of its input cannot be used. ({error})") from error
    if height != width:
        raise TcplError(
            f"The model's own input is {width} by {height}, and only squares are read. Give {flag('--image-size')}."
        )
    return preprocessing


def as_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """The inverse of `from_config`."""
    size, resize = preprocessing.size, preprocessing.resize + 1e-6  # timm rounds down
    copied = {key: getattr(preprocessing, key) for key in _COPIED}
    return copied | {"input_size": (3, size, size), "crop_pct": size / resize}


def from_processor(processor: Any, name: str) -> Preprocessing:
    """The `Preprocessing` that gives what a transformers image processor gives.

    Each processor reads its own settings in its own way: EfficientNet's divides by the deviation twice, and
    ConvNeXt's crops only below 384 pixels. So the processor is run, and its output decides between the readings.
    """

    def process(image: Image.Image) -> Tensor:
        pixels = processor(images=image, return_tensors="pt")["pixel_values"][0].double()
        return pixels.flip(0) if getattr(processor, "do_flip_channel_order", False) else pixels

    black, white = (process(Image.new("RGB", (224, 224), colour)) for colour in ("black", "white"))
    size = min(black.shape[-2:])
    black, white = black[:, size // 2, size // 2], white[:, size // 2, size // 2]
    mean, std = (tuple((part / (white - black)).round(decimals=6).tolist()) for part in (0 - black, 1))
    interpolation: Any = Image.Resampling(getattr(processor, "resample", None) or 0).name.lower()
    plain = Preprocessing(size, size, mean, std, interpolation)

    random = np.random.default_rng(0)
    probes = [Image.fromarray(random.integers(256, size=(h, w, 3), dtype=np.uint8)) for w, h in _PROBE_SIZES]
    wanted = [process(probe) for probe in probes]

    def grey_levels_apart(reading: Preprocessing) -> float:
        errors = [(reading(probe) - pixels).abs().mean() for probe, pixels in zip(probes, wanted, strict=True)]
        return 255 * max(std) * float(torch.stack(errors).max())

    if all(pixels.shape == (3, size, size) for pixels in wanted):
        best = min(_readings(processor, plain), key=grey_levels_apart)
        if grey_levels_apart(best) < 1:
            return best
    announce(f"The image processor of '{name}' takes no central square, so whole images are resized to one.")
    return plain if getattr(processor, "do_resize", False) else replace(plain, interpolation="bilinear")


def _readings(processor: Any, plain: Preprocessing) -> list[Preprocessing]:
    sizes = dict(getattr(processor, "size", None) or {})
    edge = sizes.get("shortest_edge") or sizes.get("height") or plain.size
    resizes = sorted({edge, int(edge / (getattr(processor, "crop_pct", None) or 0.875))})
    on_tensors = getattr(processor, "backend", None) == "torchvision" or type(processor).__name__.endswith("Fast")
    if on_tensors and plain.interpolation in ("nearest", "bilinear", "bicubic"):
        plain = replace(plain, resizer="torchvision")
    choices: Any = product(resizes, ("squash", "center"))
    return [replace(plain, resize=resize, crop_mode=mode, crop_rounding="down") for resize, mode in choices]
