"""The demo's two domains: printed digits, which are drawn here, and handwritten ones, which scikit-learn ships.

The typefaces are DejaVu, STIX and Computer Modern, which come with Matplotlib. scikit-learn's 1,797 digits are the test
set of Alpaydin and Kaynak's Optical Recognition of Handwritten Digits, scanned and reduced to 8×8 pixels.
"""

import io
import random
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits

from tcpl_plugin.utils.outputs import Output

TYPEFACES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSerif", "DejaVuSerif-Italic"),
    *("STIXGeneral", "STIXGeneralItalic", "STIXGeneralBolIta", "cmss10", "cmtt10", "cmti10"),
)
PRINTS_OF_EACH = 10
SIDE = 20


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Write folders of class folders, and return the source's and the target's."""
    domains = {folder / "printed": printed_digits(), folder / "handwritten": handwritten_digits()}
    for domain, digits in domains.items():
        for number, (image, digit) in enumerate(digits):
            buffer = io.BytesIO()
            image.save(buffer, "png")
            Output("demo").write_bytes(domain / str(digit) / f"{number}.png", buffer.getvalue())
    source, target = domains
    return source, target


def handwritten_digits() -> Iterator[tuple[Image.Image, int]]:
    digits = load_digits()
    for values, digit in zip(digits.images, digits.target, strict=True):
        yield Image.fromarray((values * 255 / 16).round().astype(np.uint8)), int(digit)


def printed_digits() -> Iterator[tuple[Image.Image, int]]:
    """Each digit in each typeface, with several weights, tilts and widths. They are the same on every call."""
    rng = random.Random(0)
    for typeface in TYPEFACES:
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{typeface}.ttf"), 64)
        for digit in [*range(10)] * PRINTS_OF_EACH:
            page = Image.new("L", (96, 96))
            ImageDraw.Draw(page).text((48, 48), str(digit), 255, font, anchor="mm", stroke_width=rng.randint(1, 3))
            page = page.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
            ink = page.crop(page.getbbox())
            # As tall as the picture, like the handwritten ones.
            width = min(SIDE, round(SIDE * ink.width / ink.height * rng.uniform(0.75, 1.05)))
            image = Image.new("L", (SIDE, SIDE))
            image.paste(ink.resize((width, SIDE), Image.Resampling.BILINEAR), ((SIDE - width) // 2, 0))
            yield image, digit
