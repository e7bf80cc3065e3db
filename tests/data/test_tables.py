"""Tables as tools and public datasets write them give the right classes, and no row goes missing unsaid."""

import csv
import io
import json
import logging
import re
import shutil
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import write_domain

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.lists import read_list

NAMES = ["cat", "dog", "fox"]
CLEAN = [name for name in NAMES for _ in range(2)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("tables") / "img", seed=0, classes=NAMES, counts=2, size=(4, 4)).parent


def table(root, header, row, name="table.csv"):
    lines = [header] if header else []
    for index, file in enumerate(sorted(root.glob("img/*/*"))):
        path, label = file.relative_to(root), file.parent.name
        hot = ",".join(str(int(label == other)) for other in NAMES)
        cells = {"i": index, "n": index // 2, "site": f"site{index % 2}", "hot": hot, "id": path.with_suffix("")}
        lines.append(row.format(path=path, label=label, **cells))
    (root / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root / name


@pytest.mark.parametrize(
    ("header", "row", "said"),
    [
        ("File,Site,Class Name", "{path},{site},{label}", ""),
        ("image,id,labels", "{path},{i},{label}", ""),
        ("path,label,predicted", "{path},{label},dog", ""),
        ("path,animal,class_id", "{path},{label},7{n}", ""),
        ("Filename;Width;Roi.X1;ClassId", "{path};4{i};5;{n}", ""),
        ("Width,Height,ClassId,Path", "4{i},41,{n},{path}", ""),
        ('"path" , "label" ', '"{path}" , "{label}" ', ""),
        ("id,label", "{id},{label}", ""),
        ("", "{id},{label}", "paths are taken from column 1"),
        ("Bild,Tier", "{id},{label}", "header is taken to be line 1"),
        (
            "filename,width,height,target",
            "{path},{i},24,{label}",
            "from 'target'. If that is wrong, give --label-column",
        ),
        ("path,category,label", "{path},{site},{label}", "from 'label'"),
        (",path,species", "{i},{path},{label}", "from 'species'"),
        ("image,id,choice,annotator", "{path},{i},{label},1", "from 'choice'"),
        ("path,width,animal", "{path},{i},{label}", "from 'animal'"),
        ("", "{path},{label},{site}", "from column 2"),
        ("img_id,img_filename,y,split,place_filename", "{i},{path},{n},0,/b/{i}.jpg", "give --path-column"),
        ("path,site,label\n(file),(where),(what)", "{path},{site},{label}", "line 2: (file)"),
        ("Our animals\n\npath,site,label", "{path},{site},{label}", "line 1: Our animals"),
        ("filename, cat, dog, fox", "{path}, {hot}", "one-hot columns 'cat', 'dog', 'fox'"),
        ("image,cat,dog,fox,UNK", "{id},{hot}.0,0.0", "one-hot"),
        ("path,label", "{path},{label},big", "more cells than the header"),
    ],
)
def test_the_class_column_is_found_and_a_guess_is_said(root, caplog, header, row, said):
    assert read_domain(table(root, header, row)).names == CLEAN
    assert said in caplog.text if said else not caplog.text


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.tsv", "path\tlabel", "{path}\t{label}"),
        ("a.txt", "", "{path} {label}"),
        ("a.txt", "path site label", "{path} {site} {label}"),
        ("metadata.jsonl", "", '{{"file_name": "{path}", "label": {n}}}'),
        ("metadata.jsonl", "", '{{"size": [4, 4], "labels": ["{label}"], "image": "{path}"}}'),
    ],
)
def test_other_kinds_of_file(root, name, header, row):
    assert read_domain(table(root, header, row, name)).names == CLEAN


def test_commas_in_a_table_of_semicolons(root):
    assert read_domain(table(root, "path;label", "{path};{label}, small, old")).names[0] == "cat, small, old"


def test_the_flags_choose_columns_and_a_run_remembers_them(tcpl, refused, train, root):
    file = table(root, "path,label,photo,animal", "gone/{i}.png,{site},{id},{label}")
    assert read_domain(file, columns=Columns("3", "Animal")).names == CLEAN
    assert "give --path-column" in refused("check", "--source", file, "--target", file)
    assert "Did you mean 'animal'?" in refused(
        "check", "--source", file, "--target", file, "--path-column=photo", "--label-column=animl"
    )
    run = train(
        source=file, target=table(root, "photo", "{id}", "bare.csv"), path_column="photo", label_column="animal"
    )
    assert list(json.loads(tcpl("evaluate", run, file).out)["by_class"]) == NAMES
    assert "has one of the run's classes" in refused("evaluate", run, file, "--label-column", "label")


def test_ids_are_found_under_the_root_that_the_message_asks_for(root, tmp_path):
    file = shutil.copy(table(root, "image,choice", "/data/upload/{id},{label}"), tmp_path)
    with pytest.raises(TcplError, match="--data-root"):
        read_domain(file)
    assert read_domain(file, root).names == CLEAN


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("img/cat/a.heic,cat", r"a\.heic does not exist \(line 2\)"),
        ("img/cat/7,cat", r"7 does not exist \(line 2\)"),
        ('img/cat/0-0.png,"cat', "opens on line 2"),
        ('img/cat/0-0.png,"cat\nimg/cat/0-1.png,cat"', "on the same line:\n  line 2"),
    ],
)
def test_a_bad_first_row_is_named(root, rows, message):
    with pytest.raises(TcplError, match=message):
        read_domain(table(root, f"path,label\n{rows}", "{path},{label}"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [("1,1,0", "two labels: cat on line 2 and dog on line 2"), ("#REF!,0,0", "'#REF!' under 'cat'")],
)
def test_a_row_that_is_not_one_hot_is_named(root, cells, message):
    file = table(root, "path,cat,dog,fox", "{path},{hot}")
    file.write_text(file.read_text().replace("1,0,0", cells, 1))
    with pytest.raises(TcplError, match=message):
        read_domain(file)


def test_gaps_and_other_case(root, caplog):
    file = table(root, "path,label", "{path},{label}")
    file.write_text(file.read_text().replace(",cat", ",#N/A", 1).replace(",dog", ",NA", 1).replace(",fox", ",Fox", 1))
    assert read_domain(file).names == [None, "cat", None, "dog", "Fox", "fox"]
    assert all(words in caplog.text for words in ("line 2: #N/A", "line 4: NA", "'Fox' and 'fox'"))


def test_composed_accents_find_decomposed_names(tmp_path):
    (file,) = write_domain(tmp_path, seed=0, classes=[unicodedata.normalize("NFD", "größe")], counts=1).glob("*/*")
    file = file.rename(file.with_stem(unicodedata.normalize("NFD", "é")))
    (tmp_path / "list.csv").write_text("größe/é.png,größe", encoding="utf-8")
    assert read_domain(tmp_path / "list.csv").paths == [file]


def numbered(folder, name, rows):
    (folder / name).write_text("".join(f"{path} {number}\n" for path, number in rows))
    return folder / name


@pytest.mark.parametrize("in_target", [[1, 2], [0, 2]], ids=["both folders", "only the other"])
def test_a_number_that_covers_two_folders_is_matched_by_number(tmp_path, in_target):
    def listed(name, counts):
        files = sorted(write_domain(tmp_path / name, seed=len(name), classes=NAMES, counts=counts).glob("*/*"))
        return read_domain(numbered(tmp_path, f"{name}.txt", [(f, int(f.parent.name != "cat")) for f in files]))

    labels = Classes.of_source(listed("source", [3, 2, 1])).labels(listed("t", [3, *in_target]))
    assert labels.tolist() == [0] * 3 + [1] * sum(in_target)


@pytest.mark.parametrize("first", [0, 1])
def test_a_source_of_numbers_takes_the_names_of_another(root, tmp_path, caplog, first):
    files = [shutil.copy(file, tmp_path) for file in sorted(root.glob("img/*/*"))]
    flat = numbered(tmp_path, "flat.txt", [(file, first + index // 2) for index, file in enumerate(files)])
    joined = read_domain([table(root, "", "{path} {n}", "named.txt"), flat])
    assert (joined.names == CLEAN * 2, "count as different classes" in caplog.text) == (not first, bool(first))


CELLS = st.sampled_from(["", "cat", "dog", "1", "0", "NA", "a, b; c", '5"', '"', '"dog', "x.png", "label", "a\tb"])


@settings(max_examples=200)
@given(
    header=st.lists(st.sampled_from(["path", "label", "id", "cat", "dog", "site", ""]), max_size=4),
    rows=st.lists(
        st.tuples(st.sampled_from(["a/{}.png", "{}.JPG", "{}.heic", "a/{}", "id{}", ""]), st.lists(CELLS, max_size=3)),
        min_size=1,
        max_size=7,
    ),
    place=st.integers(0, 1),
    delimiter=st.sampled_from(",;\t"),
    quoted=st.booleans(),
)
def test_every_row_of_any_table_is_read_or_named(root, header, rows, place, delimiter, quoted):
    records = [header] + [[*cells[:place], path.format(n), *cells[place:]] for n, (path, cells) in enumerate(rows)]
    text, said = io.StringIO(), io.StringIO()
    if quoted:
        csv.writer(text, delimiter=delimiter).writerows(records)
    else:
        text.writelines(delimiter.join(cells) + "\n" for cells in records)
    (root / "any.csv").write_text(text.getvalue(), newline="")
    logging.getLogger("tcpl_plugin").addHandler(handler := logging.StreamHandler(said))
    try:
        accounted = {row.line for row in read_list(root / "any.csv").rows}
    except TcplError as error:
        assert re.search(r"any\.csv.*(line \d|' under ')", str(error), re.DOTALL)  # noqa: PT017
        return
    finally:
        logging.getLogger("tcpl_plugin").removeHandler(handler)
    for first, last in re.findall(r"lines? (\d+)(?: to (\d+))?", said.getvalue()):
        accounted |= set(range(int(first), int(last or first) + 1))
    filled = {line for line, cells in enumerate(records[1:], 2) if re.search(r"\w", "".join(cells))}
    # Under no header, a row that bears a title is one.
    titles = {line for line, cells in enumerate(records, 1) if "label" in "".join(cells)}
    assert filled - accounted <= titles
    assert len(filled - accounted) <= 1
