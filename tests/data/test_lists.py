"""Image lists as people really save them give the clean list's result, or a message that names the cause."""

import codecs
import shutil
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import CLASSES, write_domain

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.lists import read_list, table_text


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("my data")
    write_domain(root / "day", seed=0, counts=3)
    (root / "image_list").mkdir()
    return root


@pytest.fixture(scope="module")
def rows(root):
    return [(str(path.relative_to(root)), CLASSES.index(path.parent.name)) for path in sorted(root.glob("day/*/*"))]


def written(file, lines):
    file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return file


def seen(data, **options):
    domain = read_domain(data, **options).in_content_order()
    return list(zip(domain.digests, domain.names, strict=True))


@given(
    data=st.data(),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    place=st.sampled_from(["list.txt", "image_list/list.txt"]),
    first_number=st.sampled_from([0, 1]),
    final_newline=st.booleans(),
)
def test_every_spelling_of_a_list_reads_as_its_folder(
    root, rows, data, ending, encoding, place, first_number, final_newline
):
    padding, lines = st.sampled_from(["", " ", "\t", "  "]), []
    for path, number in data.draw(st.permutations(rows)):
        path = data.draw(st.sampled_from([path, f"./{path}", str(root / path), f'"{path}"']))
        path = path.replace("day/", "day" + data.draw(st.sampled_from(["/", "//", "\\"])))
        gap = data.draw(st.sampled_from([" ", "\t", "   ", ","]))
        lines += [f"{data.draw(padding)}{path}{gap}{number + first_number}{data.draw(padding)}"]
        lines += data.draw(st.sampled_from([[], [], [""], [" "], lines[-1:]]))
    (root / place).write_bytes((ending.join(lines) + ending * final_newline).encode(encoding))
    assert seen(root / place) == seen(root / "day")


@given(content=st.binary(max_size=60) | st.text('ab/\\.png ,;"\t\n\0-12#', max_size=60).map(str.encode))
@pytest.mark.parametrize("name", ["any.txt", "any.csv"])
def test_any_bytes_give_rows_or_a_message(root, name, content):
    (root / name).write_bytes(content)
    with suppress(TcplError):
        assert all(row.path.name for row in read_list(root / name)[0])
    with pytest.raises(TcplError, match=name):
        read_domain(root / name)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("header", [[], ["path{}label"]])
def test_a_csv_of_path_and_class_name(root, rows, delimiter, header):
    lines = [line.format(delimiter) for line in header] + [f'"{p}"{delimiter}{CLASSES[n]}' for p, n in rows]
    assert seen(written(root / "list.csv", lines)) == seen(root / "day")


@pytest.mark.parametrize("prefix", ["/home/ada/office/", "D:\\data\\office\\"])
def test_paths_from_another_machine_are_rerooted_as_the_error_suggests(root, rows, tmp_path, prefix):
    file = written(tmp_path / "list.txt", [f"{prefix}{path} {number}" for path, number in rows])
    with pytest.raises(TcplError, match="--data-root"):
        read_domain(file)
    assert seen(file, root=root) == seen(root / "day")


def test_a_list_that_is_not_utf8_is_named(root):
    (root / "wide.txt").write_bytes(codecs.BOM_UTF16_LE + "day/mug/2-0.png 2".encode("utf-16-le"))
    with pytest.raises(TcplError, match="is not UTF-8 text"):
        read_domain(root / "wide.txt")


@pytest.mark.parametrize("no_label", ["", " -1"])
def test_a_partly_labelled_target(root, rows, no_label):
    file = written(root / "some.txt", [f"{path} 2" if number == 2 else path + no_label for path, number in rows])
    assert Classes(CLASSES, {}).labels(read_domain(file)).tolist() == [-1] * 6 + [2] * 3


def test_classes_are_matched_by_name_whatever_their_numbers(root, rows):
    source = read_domain(written(root / "source.txt", [f"{path} {number}" for path, number in rows]))
    target = read_domain(written(root / "target.txt", [f"{path} {3 - number}" for path, number in rows]))
    assert Classes.of_source(source).labels(target).tolist() == [number for _, number in rows]


def test_a_number_that_contradicts_its_folder_is_pointed_out(root, rows, caplog):
    read_domain(written(root / "list.txt", [f"{rows[0][0]} 2", *(f"{path} {number}" for path, number in rows[1:])]))
    assert "line 1: day/back_pack/0-0.png has number 2, which elsewhere means 'mug'" in caplog.text


def test_lists_of_flat_folders_are_matched_by_number(root, rows, tmp_path):
    for path, _ in rows:
        shutil.copy(root / path, tmp_path)
    flat = read_domain(written(tmp_path / "flat.txt", [f"{path.split('/')[-1]} {number}" for path, number in rows]))
    named = read_domain(written(root / "named.txt", [f"{path} {number}" for path, number in rows]))
    for source, target in [(flat, named), (named, flat), (flat, flat)]:
        assert Classes.of_source(source).labels(target).tolist() == [number for _, number in rows]


def test_all_faults_are_listed_together_and_can_be_skipped(root, rows, tmp_path, caplog):
    (tmp_path / "cut.png").write_bytes((root / rows[0][0]).read_bytes()[:200])
    (tmp_path / "empty.png").touch()
    lines = [f"{root / path} {number}" for path, number in rows]
    file = written(tmp_path / "list.txt", [*lines, "cut.png -1", "empty.png", "gone.png", f"{root / rows[0][0]} 1"])
    faults = ["cut.png cannot be read", "empty.png is empty", "gone.png does not exist", "0 and 1, on line 1 and 13"]
    with pytest.raises(TcplError, match="--skip-bad") as error:
        read_domain(file)
    assert read_domain(file, skip_bad=True).paths == [root / path for path, _ in rows[1:]]
    assert all(fault in text for fault in faults for text in (str(error.value), caplog.text))


def test_a_list_whose_paths_are_right_does_not_follow_the_root(root, rows, tmp_path):
    write_domain(tmp_path / "day", seed=7, counts=3)
    file = written(root / "list.txt", [f"{path} {number}" for path, number in rows])
    assert seen(file, root=tmp_path) == seen(root / "day")


@pytest.mark.parametrize(
    ("header", "row"),
    [("Label,file", "{name},{path}"), (",path,class", "7,{path},{name}"), ("path,width,label", "{path},640,{name}")],
)
def test_a_header_says_which_column_is_the_class(root, rows, header, row):
    lines = [header] + [row.format(path=path, name=CLASSES[number]) for path, number in rows]
    assert seen(written(root / "list.csv", lines)) == seen(root / "day")


def test_a_column_before_the_path_is_not_guessed_to_be_the_class(root, rows):
    domain = read_domain(written(root / "list.csv", ["row,path"] + [f"{number},{path}" for path, number in rows]))
    assert domain.names == [None] * 9
    assert "Give --label-column one of 'row'" in domain.why_unlabelled


def test_numbers_saved_by_pandas(root, rows):
    assert seen(written(root / "list.csv", [f"{path},{number}.0" for path, number in rows])) == seen(root / "day")


def test_names_that_look_like_formulas_come_back_as_they_were(root, rows):
    names = ["+ve", "=a", "'tis"]
    (root / "list.csv").write_text(table_text([root / path for path, _ in rows[:3]], names), encoding="utf-8")
    assert read_domain(root / "list.csv").names == names


def test_a_nameless_list_that_counts_from_one_is_named(root, rows, tmp_path):
    for path, _ in rows:
        shutil.copy(root / path, tmp_path)
    source, target = (
        read_domain(written(tmp_path / "flat.txt", [f"{path.split('/')[-1]} {n + first}" for path, n in rows]))
        for first in (0, 1)
    )
    with pytest.raises(TcplError, match="counts its classes from 1 and the source from 0"):
        Classes.of_source(source).labels(target)
