"""Tables as tools and public datasets write them give the right classes, or a message that names the cause."""

import json
import shutil
import unicodedata

import pytest
from synthetic import write_domain

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.tables import Columns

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


def as_source(file, **options):
    domain = read_domain(file, is_source=True, **options)
    Classes.of_source(domain)
    return domain.names


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("File,Site,Class Name", "{path},{site},{label}"),
        ("image,id,labels", "{path},{i},{label}"),
        ("path,label,predicted", "{path},{label},dog"),
        ("path,class_id,class", "{path},7{n},{label}"),
        ("Filename;Width;Roi.X1;ClassId", "{path};4{i};5;{n}"),
        ("Width,Height,ClassId,Path", "4{i},41,{n},{path}"),
        ('"path" , "label" ', '"{path}" , "{label}" '),
        ("id,breed", "{id},{label}"),
        ("id_code,diagnosis", "{id},{label}"),
        ("lesion_id,image_id,dx,dx_type", "{i},{id},{label},{site}"),
        ("path,label,species", "{path},{label},{site}"),
        ("", "{id},{label}"),
        ("Bild,Tier", "{path},{label}"),
        ("Our animals", "{path},{label}"),
        ("sep=;", "{path};{label}"),
        ("filename,width,height,target", "{path},{i},24,{label}"),
        (",path,species", "{i},{path},{label}"),
        ("image,mask,label", "{path},/b/{i}.png,{label}"),
        ("image,id,choice,annotator", "{path},{i},{label},1"),
        ("image,choice", "/data/local-files/?d={path},{label}"),
        ("path,label", '{path},"{{""choices"": [""{label}""]}}"'),
        ("path,labels", "{path},['{label}']"),
        ("Our animals\n\npath,site,label", "{path},{site},{label}"),
        ("path,label,note", '{path},{label},"seen twice,\nat dusk"'),
        ("filename, cat, dog, fox", "{path}, {hot}"),
        ("image,cat,dog,fox,UNK", "{id},{hot}.0,0.0"),
    ],
)
def test_a_table_with_one_clear_reading(root, caplog, header, row):
    assert as_source(table(root, header, row)) == CLEAN
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "header", "row", "path", "label"),
    [
        ("a.csv", "path,category,label", "{path},{label},{site}", None, "category"),
        ("a.csv", "path,width,animal", "{path},{i},{label}", None, "animal"),
        ("a.csv", "Bild,Tier", "{id},{label}", "Bild", None),
        ("a.csv", "", "{path},{site},{label}", "1", "3"),
        ("a.csv", "", "{label},{path}", "2", "1"),
        ("a.csv", "path,species,breed", "{path},{label},{site}", None, "species"),
        ("a.txt", "", "{path}\t{label}\t{i}\t0\t30\t40", "1", "2"),
        ("a.txt", "", "{path} {label} {i} 0 30 40", "1", "2"),
        ("a.txt", "", "{path} {i} {n}", "1", "3"),
        ("a.txt", "", "{i} {path} {label}", "2", "3"),
    ],
)
def test_a_doubt_names_the_flags_that_settle_it(root, name, header, row, path, label):
    file = table(root, header, row, name)
    with pytest.raises(TcplError) as error:
        as_source(file)
    assert all(
        flag in str(error.value) for flag, given in [("--path-column", path), ("--label-column", label)] if given
    )
    assert as_source(file, columns=Columns(path, label)) == CLEAN


def test_a_number_before_each_path(root):
    file = table(root, "", "{i} {path}", "a.txt")
    with pytest.raises(TcplError, match="--path-column and --label-column"):
        read_domain(file)
    domain = read_domain(file, columns=Columns("2"))
    assert (domain.paths, domain.names) == (sorted(root.glob("img/*/*")), [None] * 6)


def test_a_target_needs_no_class_column(root, caplog):
    target = read_domain(table(root, "path,width,height", "{path},4{i},3"))
    assert Classes(NAMES, {}).labels(target).tolist() == [-1] * 6
    assert "Give --label-column one of 'width', 'height'" in caplog.text


@pytest.mark.parametrize("choice", [Columns(), Columns(label="3", required=False), Columns(label="predicted")])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,note,predicted", "{path},later,{label}"),
        ("path,label,predicted,note", "{path},,{label},later"),
        ("path,label,predicted,confidence,rejected", "{path},{label},{label},0.9,False"),
    ],
)
def test_a_models_answers_are_never_labels(root, header, row, choice):
    domain = read_domain(table(root, header, row), columns=choice)
    assert domain.names == [None] * 6
    with pytest.raises(TcplError, match=r"(?i)(no label|none) is filled in"):
        domain.check_labelled()


def test_an_empty_sheet_points_to_the_downloads_folder(root):
    with pytest.raises(TcplError, match="downloads folder"):
        Classes(NAMES, {}).required_labels(read_domain(table(root, "path,label,drawn", "{path},,random no. {i}")))


def test_how_each_image_was_drawn_stays_with_it(root):
    domain = read_domain([table(root, "path,label,drawn", "{path},,no. {i}"), root / "img" / "cat"])
    assert domain.subset([7, 4]).drawn == ["", "no. 4"]
    assert read_domain(root / "img").drawn == []


@pytest.mark.parametrize(
    "cell", ["cat|dog", "dog; fox", '"dog,fox"', '"[""cat"", ""dog""]"', '"{""choices"": [""cat"", ""dog""]}"']
)
def test_two_classes_in_a_cell(root, cell):
    file = table(root, "path,label", "{path},{label}")
    file.write_text(file.read_text().replace(",cat", f",{cell}", 1))
    with pytest.raises(TcplError, match=r"on line 2\. Give one class an image"):
        read_domain(file)


def test_label_studios_uploads_are_found_by_their_first_names(root, tmp_path):
    files = [shutil.copy(file, tmp_path / f"my {file.name}") for file in sorted(root.glob("img/*/*"))]
    rows = [f"/data/upload/4/0726d44a-my_{file.name[3:]},{name}" for file, name in zip(files, CLEAN, strict=True)]
    (root / "export.csv").write_text("\n".join(["image,choice", *rows]))
    domain = read_domain(root / "export.csv", tmp_path)
    assert (domain.paths, domain.names) == (files, CLEAN)


@pytest.mark.parametrize(("name", "words"), [("a.npz", "NumPy"), ("a.json", "JSON file"), ("a.parquet", "Parquet")])
def test_another_format_is_named(tmp_path, name, words):
    (tmp_path / name).write_bytes(b"\x93PK")
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(TcplError, match=f"{words}.* Save it"):
            read_domain(data)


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
    assert "--path-column" in refused("check", "--source", file, "--target", file)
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
        ('img/cat/0-0.png,"cat\nimg/cat/0-1.png,cat"', "opens on line 2"),
        ("img/cat/0-0.png,cat\x00", "tab in a cell:\n  line 2"),
        ("img/cat/0-0.png,cat, small", "more cells than the header"),
    ],
)
def test_a_bad_first_row_is_named(root, rows, message):
    with pytest.raises(TcplError, match=message):
        read_domain(table(root, f"path,label\n{rows}", "{path},{label}"))


@pytest.mark.parametrize("cells", ["1,1,0", "#REF!,0,0"])
def test_a_row_that_is_not_one_hot_is_refused(root, cells):
    file = table(root, "path,cat,dog,fox", "{path},{hot}")
    file.write_text(file.read_text().replace("1,0,0", cells, 1))
    with pytest.raises(TcplError, match="One-hot columns need only 0 and 1"):
        as_source(file)


def test_a_first_row_with_a_mistyped_path_is_no_header(root):
    with pytest.raises(TcplError, match=r"a\.pgn does not exist \(line 1\)"):
        read_domain(table(root, "a.pgn,cat", "{path},{label}"))


def test_gaps_and_other_case(root, caplog):
    file = table(root, "path,label", "{path},{label}")
    file.write_text(file.read_text().replace(",cat", ",#REF!", 1).replace(",dog", ",NA", 1).replace(",fox", ",Fox", 1))
    assert read_domain(file).names == [None, "cat", None, "dog", "Fox", "fox"]
    assert "#REF!, NA is taken for no label" in caplog.text
    with pytest.raises(TcplError, match=r"(?s)only in case.*'Fox'"):
        Classes.of_source(read_domain(file).subset([1, 3, 4, 5]))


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


def test_a_source_of_numbers_takes_the_names_of_another(root, tmp_path):
    files = [shutil.copy(file, tmp_path) for file in sorted(root.glob("img/*/*"))]
    named = table(root, "", "{path} {n}", "named.txt")
    assert as_source([named, numbered(tmp_path, "0.txt", [(f, n // 2) for n, f in enumerate(files)])]) == CLEAN * 2
    with pytest.raises(TcplError, match="do not match them"):
        as_source([named, numbered(tmp_path, "1.txt", [(f, 1 + n // 2) for n, f in enumerate(files)])])


@pytest.mark.parametrize(
    ("classes", "cells"),
    [
        (["01", "02", "03"], ["1", "2", "3"]),
        (["1", "2", "3"], ["01", "2.00E+00", "3.0"]),
        (["0.50", "1.0", "x"], ["0.5", "1", "x"]),
    ],
)
def test_numbers_that_a_spreadsheet_respelt_are_matched(root, classes, cells):
    files = sorted(root.glob("img/*/*"))[::2]
    (root / "a.csv").write_text("".join(f"{file},{cell}\n" for file, cell in zip(files, cells, strict=True)))
    assert Classes(classes, {}).labels(read_domain(root / "a.csv")).tolist() == [0, 1, 2]


@pytest.mark.parametrize("cells", [["0", "1", "2"], ["1", "2", "3"]], ids=["its numbers", "its names"])
def test_a_source_list_whose_folders_are_other_numbers(root, tmp_path, cells):
    files = [shutil.copy(file, tmp_path) for file in sorted(root.glob("img/*/*"))[::2]]
    classes = Classes(["01", "02", "03"], {"01": 0, "02": 1, "03": 2})
    domain = read_domain(numbered(tmp_path, "flat.txt", zip(files, cells, strict=True)))
    assert (classes.labels(domain).tolist(), classes.given_names(domain)) == ([0, 1, 2], classes.names)
