"""What `tcpl figure` draws."""

from dataclasses import dataclass

from PIL import Image

from tcpl_plugin.data.images import Box


@dataclass(frozen=True)
class Panel:
    image: Image.Image
    """The square that the model sees."""
    caption: str
    box: Box | None = None
    other_class: str = ""
    """The image's label, if it has one and that is not the row's class."""


Row = list[list[Panel]]
"""The panels of each group of columns."""


@dataclass(frozen=True)
class Plate:
    groups: list[tuple[str, int]]
    """Each group's title, and how many columns it has."""
    rows: dict[str, list[Row]]
    """By the class's name."""
