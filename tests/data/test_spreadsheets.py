"""Our own CSV files, opened in a spreadsheet and saved again, give the clean result or a message. Never another."""

import csv
import io
import random
import re

import pytest
from synthetic import write_domain

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.tables import Columns
from tcpl_plugin.utils.files import csv_text

CLASS_SETS = [
    ["bar", "dot", "ring"],
    ["01", "02", "10"],
    ["007", "0.50", "other"],
    ["café", "größe", "猫"],
    ["+ve", "=a", "@home"],
    ["-1", "+1", "0"],
    ["tench, Tinca", 'a 5" disk', "x; y"],
]
HEADERS = {
    "saved labels": ["path", "label"],
    "sheet": ["path", "label", "drawn", "predicted"],
    "empty sheet": ["path", "label", "drawn", "predicted"],
    "answers": ["path", "label", "confidence", "rejected"],
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sheets") / "été, 2024; b"
    return sorted(write_domain(folder, seed=0, classes=["roll 1", "roll 2"], counts=3, size=(4, 4)).glob("*/*"))


def our_file(kind, images, names, rng):
    """Its text, and the labels that a person gave in it."""
    given = [-1 if kind in ("empty sheet", "answers") else rng.randrange(-1, len(names)) for _ in images]
    rows = []
    for place, (image, label) in enumerate(zip(images, given, strict=True)):
        guess = rng.choice(names)
        cells = {"path": str(image), "label": guess if kind == "answers" else [*names, ""][label], "predicted": guess}
        cells |= {"drawn": f"random no. {place}", "confidence": rng.random(), "rejected": False}
        rows.append([cells[title] for title in HEADERS[kind]])
    return csv_text(HEADERS[kind], rows), given


def saved_again(text, rng):
    """The file's bytes, and whether the change was one that may leave a doubt."""
    header, *rows = csv.reader(io.StringIO(text.removeprefix("\ufeff")))
    if rng.random() < 0.5:  # cells that look like numbers become numbers
        rows = [[f"{float(cell):g}" if re.fullmatch(r"[\d.]+", cell) else cell for cell in row] for row in rows]
    if rng.random() < 0.3:  # the apostrophe is taken for the mark of a text
        rows = [[cell.removeprefix("'") for cell in row] for row in rows]
    added = rng.sample(["note", "checked by", "", "Unnamed: 0", "category"], rng.randrange(3))
    header, rows = header + added, [row + [rng.choice(["", "1", "later, maybe", "dot"]) for _ in added] for row in rows]
    order = rng.sample(range(len(header)), len(header)) if rng.random() < 0.5 else range(len(header))
    rng.shuffle(rows)
    table = [[row[n] for n in order] for row in [list(map(rng.choice([str, str.title]), header)), *rows]]
    empty = [""] * len(header)
    table = [["Round two", *empty[1:]], empty] * (rng.random() < 0.2) + table + [empty] * rng.randrange(3)
    out, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(out, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator=rng.choice(["\n", "\r\n"])).writerows(
        table
    )
    encoding = rng.choice(["utf-8", "utf-8-sig"] * 4 + ["cp1252", "utf-16"])
    return out.getvalue().encode(encoding, "replace"), "category" in added or not encoding.startswith("utf-8")


@pytest.mark.parametrize("kind", HEADERS)
def test_a_file_saved_by_a_spreadsheet(images, tmp_path, kind):
    for seed in range(150):
        rng = random.Random(seed)
        names = rng.choice(CLASS_SETS)
        text, given = our_file(kind, images, names, rng)
        contents, may_be_refused = saved_again(text, rng)
        (file := tmp_path / "sheet.csv").write_bytes(contents)
        classes, remembered = Classes(names, {}), Columns(label=rng.choice([None, "label", "3"]), required=False)
        try:
            domain = read_domain(file, columns=remembered)
            found = dict(zip(domain.paths, classes.given_names(domain), strict=True))
        except TcplError:
            assert may_be_refused or max(given) < 0, seed
        else:
            assert found == {image: [*names, None][n] for image, n in zip(images, given, strict=True)}, seed
