"""Reading a script's transforms, so that our own passes see an image as its validation does."""

from typing import Any

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.errors import TcplError

RGB_ONLY = (
    "Our heads take RGB images, so the data, the backbone, --norm-mean and --norm-std all need three channels. "
    "For digits, use the domains MNISTRGB, USPSRGB and SVHNRGB with: "
    "-a dtn --resize-size 32 --norm-mean 0.5 0.5 0.5 --norm-std 0.5 0.5 0.5"
)


def steps_of(transform: Any) -> list[Any]:
    if type(transform).__name__ == "Compose":
        return [step for part in transform.transforms for step in steps_of(part)]
    return [transform]


def mirrors(transform: Any) -> bool:
    return any(type(step).__name__ == "RandomHorizontalFlip" for step in steps_of(transform))


def preprocessing_of(val_transform: Any) -> Preprocessing:
    """By class name, which covers tllib's transforms and both versions of torchvision's."""
    steps = {type(step).__name__: step for step in steps_of(val_transform)}
    resize, normalize = steps.get("ResizeImage", steps.get("Resize")), steps.get("Normalize")
    crop = steps.get("CenterCrop", resize)
    understood = {"ResizeImage", "Resize", "CenterCrop", "ToTensor", "ToImage", "ToDtype", "Normalize"}
    if resize is None or normalize is None or steps.keys() - understood or not _square(resize) or not _square(crop):
        raise TcplError(
            "The validation transform must be a resize to a square, perhaps a centre crop, ToTensor and Normalize, "
            f"as tllib's get_val_transform makes it. This one is {val_transform}."
        )
    if len(normalize.mean) != 3 or len(normalize.std) != 3:
        raise TcplError(RGB_ONLY)
    bicubic = "ResizeImage" in steps or "bicubic" in str(resize.interpolation).lower()
    statistics = tuple(normalize.mean), tuple(normalize.std)
    assert crop is not None
    return Preprocessing(resize.size[0], crop.size[0], *statistics, "bicubic" if bicubic else "bilinear")


def _square(step: Any) -> bool:
    return isinstance(step.size, list | tuple) and len(step.size) == 2 and step.size[0] == step.size[1]
