"""What the pages say of each head, and of the marks that they draw."""

from typing import NamedTuple

NO_GRID = "This backbone gives one vector for a whole image, and no grid of patches, so no picture has a box or a tint."


class Wording(NamedTuple):
    answers: str = ""
    """How the head answers."""
    unit: str = ""
    """What a card calls a piece of evidence, before its number. An example is just its image."""
    tint: str = "Pink marks where the likeness is above its average, so an even likeness has none."
    box: str = "A box marks the fifth of a picture with the most likeness, if one stands out."


_HEADS = {
    "examples": Wording("A class scores by the image's likeness to the nearest labelled images of that class."),
    "prototype": Wording(
        "A prototype is a patch of a training image that stands for its class, and a class scores by how well each "
        "of its prototypes matches a patch of the image.",
        unit="prototype",
        tint="Pink, on the image alone, marks parts that are more like the prototype than the rest, if any are. It can "
        "be strongest outside the box, as where another prototype has taken that patch.",
        box="Boxes mark the prototype and the match that counts.",
    ),
    "memory": Wording(
        "A slot holds one whole labelled image and a value, and a class scores by the image's likeness to "
        "its nearest slots, each weighted by its value.",
        unit="slot",
    ),
    "linear": Wording("A class scores by a weighted sum of the image's features, so there are no pictures to cite."),
}


def wording_of(head: str) -> Wording:
    return _HEADS.get(head, Wording())


def head_in_words(head: str) -> str:
    return f"This run has the {head} head. {wording_of(head).answers}".strip()
