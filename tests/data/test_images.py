"""Folders and image files as they are found in the wild."""

import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from synthetic import CLASSES, differing, read_json, write_domain

from tcpl_plugin import TcplError, load
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.images import image_size, open_image
from tcpl_plugin.data.tables import Columns
from tcpl_plugin.nn.registry import HEADS

RED, GREY = (200, 30, 30), (100, 100, 100)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((f"a.{suffix}", Image.new("RGB", (9, 7), RED), RED) for suffix in ("JPG", "png", "webp", "bmp", "tif")),
        *((f"a.{suffix}", Image.new("RGB", (9, 7), RED), RED) for suffix in ("jfif", "gif", "ppm")),
        *(("float.tif", Image.new("F", (9, 7), value), GREY) for value in (100, 100 / 255)),
        ("grey.jpeg", Image.new("L", (9, 7), 100), GREY),
        ("palette.png", Image.new("RGB", (9, 7), RED).quantize(), RED),
        ("opaque.png", Image.new("RGBA", (9, 7), (*RED, 255)), RED),
        ("clear.png", Image.new("LA", (9, 7), (0, 0)), (255, 255, 255)),
        ("cmyk.jpg", Image.new("RGB", (9, 7), RED).convert("CMYK"), RED),
        *((f"deep.{suffix}", Image.new("I;16", (9, 7), 100 * 257), GREY) for suffix in ("png", "tiff")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_and_modes(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    (path,) = read_domain(tmp_path).paths
    assert np.abs(np.asarray(open_image(path), dtype=int) - expected).max() <= 3


def test_a_photograph_on_its_side_is_explained_upright(trained, target, tmp_path):
    upright, exif = Image.open(target / "mug" / "2-0.png").resize((30, 50)), Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.rotate(90, expand=True).save(tmp_path / "b.png", exif=exif)
    first, second = load(trained("prototype")).explain(tmp_path)
    assert [term.box for term in first.evidence] == [term.box for term in second.evidence]
    assert first.score == pytest.approx(second.score)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_tiny_and_oblong_images(trained, tmp_path, size):
    Image.new("RGB", size, (0, 0, 255)).save(tmp_path / "a.png")
    (explanation,) = load(trained("prototype")).explain(tmp_path / "a.png", out=tmp_path / "pages")
    assert explanation.label == "mug"
    for left, top, right, bottom in (term.box for term in explanation.evidence):
        assert 0 <= left < right <= size[0]
        assert 0 <= top < bottom <= size[1]


def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "vast.png")
    stored = (tmp_path / "vast.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + stored[24:29]
    (tmp_path / "vast.png").write_bytes(stored[:12] + header + struct.pack(">I", zlib.crc32(header)) + stored[33:])
    with pytest.raises(TcplError, match=r"vast\.png has more than 178,956,970 pixels"):
        read_domain(tmp_path)


def test_litter_links_and_an_extra_level_change_nothing(train, source, tmp_path):
    images = shutil.copytree(source, tmp_path / "day" / "images")
    for litter in [".DS_Store", "mug/._2-0.png", "mug/Thumbs.db", ".ipynb_checkpoints/a.png", "../__MACOSX/._a.png"]:
        (images / litter).parent.mkdir(exist_ok=True)
        (images / litter).write_bytes(b"litter")
    (images / "mug" / "2-1.png").rename(images / "mug" / "2-1.PNG")
    (images / "café chair").rename(images / unicodedata.normalize("NFD", "café chair"))
    (images / "back_pack").rename(tmp_path / "elsewhere")
    (images / "back_pack").symlink_to(tmp_path / "elsewhere")
    messy = train(source=images.parent)
    assert differing(messy, train()) == []
    assert load(messy).classes == CLASSES


def test_a_link_back_to_its_own_folder_adds_nothing(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "day")
    (copy / "mug" / "again").symlink_to(copy)
    assert read_domain(copy).digests == read_domain(source).digests


@pytest.mark.parametrize("nested", [False, True])
def test_a_target_without_labels(train, target, tmp_path, nested):
    for number, image in enumerate(target.glob("*/*")):
        (folder := tmp_path / "shots" / (f"roll{number % 2}" if nested else "")).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder)
    run = train(target=tmp_path / "shots", report=True)
    assert read_json(run / "metrics.json")["target_accuracy"] is None
    with pytest.raises(TcplError, match="has one of the run's classes" if nested else "has a label"):
        load(run).evaluate(tmp_path / "shots")


@pytest.mark.parametrize(("kept", "labels"), [(["mug"], [2]), (["back_pack", "mug"], [0, 2])])
def test_a_target_that_lacks_classes(tmp_path, kept, labels):
    target = read_domain(write_domain(tmp_path, seed=2, classes=kept, counts=1))
    assert Classes(CLASSES, {}).labels(target).tolist() == labels


def test_a_misspelt_class_is_named_with_the_nearest_match(refused, source, tmp_path):
    write_domain(tmp_path, seed=2, classes=["backpack", "mug"], counts=1)
    assert "'backpack'. Did you mean 'back_pack'?" in refused("check", "--source", source, "--target", tmp_path)


def test_a_new_class_is_named_and_counts_as_wrong(trained, target, tmp_path, caplog):
    shutil.copytree(target / "mug", tmp_path / "mug")
    shutil.copytree(target / "mug", tmp_path / "zebra")
    assert load(trained("linear")).evaluate(tmp_path)["by_class"] == {"mug": 100, "(another class)": 0}
    assert "'zebra'" in caplog.text


def test_check_counts_classes_and_skips_images_that_are_in_both_domains(tcpl, source, tmp_path):
    write_domain(tmp_path, seed=2, counts=[1, 2, 3])
    shutil.copy(source / "mug" / "2-7.png", tmp_path / "mug")
    for flags, shared in [([], ["(no label) 0 1"]), (["--skip-bad"], [])]:
        ended = tcpl("check", "--source", source, "--target", tmp_path, *flags)
        lines = [" ".join(line.split()) for line in ended.out.splitlines()]
        assert lines[1:] == ["back_pack 8 1", "café chair 8 2", "mug 8 3", *shared, f"(all) 24 {6 + len(shared)}"]
        assert "in the source too" in ended.err
        assert "2-7.png" in ended.err


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("counts", [[1, 1], [60, 1, 2]], ids=["smaller than a batch", "imbalanced"])
def test_small_and_lopsided_domains_train(train, tmp_path, head, counts):
    classes = CLASSES[: len(counts)]
    source = write_domain(tmp_path / "s", seed=4, classes=classes, counts=counts)
    target = write_domain(tmp_path / "t", seed=5, classes=classes[:1], counts=1)
    run = train(source=source, target=target, head=head, alignment="cdan", holdout=0.1, report=True)
    assert load(run).predict(target)[0].label in classes


def test_images_in_other_formats_are_pointed_out(source, tmp_path, caplog):
    copy = shutil.copytree(source, tmp_path / "day")
    for name in ("phone.heic", "notes.txt"):
        (copy / "mug" / name).touch()
    assert len(read_domain(copy)) == 24
    assert "phone.heic" in caplog.text
    assert "notes.txt" not in caplog.text


def test_splits_are_not_taken_for_classes(refused, target, tmp_path):
    for seed, split in enumerate(["train", "Val"], 5):
        write_domain(tmp_path / split, seed=seed, counts=1)
    assert "(Val, train) are splits" in refused("check", "--source", tmp_path, "--target", target)


def test_names_that_are_not_utf8(tcpl, train, tmp_path):
    source = write_domain(tmp_path / "day", seed=0, classes=["caf\udce9", "mug"], counts=2)
    run = train(source=source, report=True)
    assert load(run).classes == ["caf\\udce9", "mug"]
    assert tcpl("predict", run, source, "--out", tmp_path / "answers.csv").status == 0
    assert tcpl("explain", run, source, "--out", tmp_path / "why").status == 0
    assert len(read_json(tmp_path / "why" / "explanations.json")) == 4


@pytest.mark.parametrize("name", ["caf\udce9.png", "back\\slash.png"])
def test_our_lists_name_the_real_file(tcpl, train, tmp_path, name):
    source, target = (write_domain(tmp_path / folder, seed=len(folder), counts=2) for folder in ("day", "dusk"))
    for folder in (source, target):
        (folder / "mug" / "2-0.png").rename(folder / "mug" / name)
    run = train(source=source, target=target)
    commands = {
        "answers.csv": (target, "predict", run, target),
        "sample.csv": (target, "suggest", run, "--random", "--count", 6),
        "chosen.txt": (source, "select", run, "--fraction", 1),
    }
    for out, (folder, *command) in commands.items():
        assert tcpl(*command, "--out", tmp_path / out).status == 0
        assert sorted(read_domain(tmp_path / out).paths) == sorted(folder.glob("*/*"))
    written = (tmp_path / "answers.csv").read_bytes()
    assert os.fsencode(target / "mug" / name) in written
    (tmp_path / "resaved.csv").write_text(written.decode(errors="replace"), encoding="utf-8")
    assert target / "mug" / name in read_domain(tmp_path / "resaved.csv").paths


@pytest.mark.parametrize("name", ["two\nlines.png", "two\rlines.png", "a\ttab.png"])
def test_a_name_that_no_list_can_hold_is_refused_at_the_start(refused, source, tmp_path, name):
    target = write_domain(tmp_path / "dusk", seed=1, counts=2)
    (target / "mug" / "2-0.png").rename(target / "mug" / name)
    assert "rename it" in refused("train", "--source", source, "--target", target, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert len(read_domain(target, skip_bad=True)) == 5


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".png", ".tif"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_size_in_the_header_is_that_of_the_picture(tmp_path, suffix, orientation):
    exif, file = Image.Exif(), tmp_path / f"photo{suffix}"
    exif[0x0112] = orientation
    Image.new("RGB", (12, 8)).save(file, exif=exif)
    assert image_size(file) == open_image(file).size


@pytest.mark.parametrize("tops", [["seg_train/seg_train", "seg_test"], ["train", "dev", "test"], ["images", "masks"]])
def test_splits_by_other_names_are_known_by_their_sub_folders(refused, target, tmp_path, tops):
    for seed, top in enumerate(tops, 5):
        write_domain(tmp_path / top, seed=seed, counts=1)
    assert "the same sub-folders lie under each" in refused("check", "--source", tmp_path, "--target", target)


def test_folders_that_share_sub_folders_need_the_level_of_the_classes(tmp_path):
    for year in (2023, 2024):
        write_domain(tmp_path / "all" / str(year), seed=year, classes=["cat", "dog"], counts=1)
    with pytest.raises(TcplError, match="If those are the classes, add --class-level 2"):
        read_domain(tmp_path, is_source=True)

    def names(folder, level):
        return read_domain(folder, columns=Columns(class_level=level), is_source=True).names

    assert names(tmp_path, 1) == ["2023", "2023", "2024", "2024"]
    assert names(tmp_path, 2) == ["cat", "dog"] * 2
    assert names(tmp_path / "all" / "2023", 2) == ["cat", "dog"]


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabelled"])
def test_a_folder_of_unlabelled_images_is_no_class(tmp_path, name):
    domain = read_domain(write_domain(tmp_path, seed=0, classes=["x", "y", name], counts=1))
    assert Classes(["x", "y"], {}).labels(domain).tolist() == [-1, 0, 1]
    with pytest.raises(TcplError, match=f"these are unlabelled:\n.*{name}"):
        Classes.of_source(domain)


@pytest.mark.parametrize(
    ("name", "header", "row", "expected"),
    [
        ("metadata.csv", "file_name,label", "{path},{label}", "table"),
        ("metadata.csv", "image_id,class", "{path.stem},{label}", "table"),
        ("metadata.jsonl", "", '{{"file_name": "{path}", "label": "{label}"}}', "table"),
        ("metadata.csv", "file_name,text", "{path},a picture called {path.stem}", "folders"),
        ("metadata.csv", "folder,photographer", "part-0,{label}", "folders"),
        ("metadata.csv", "file_name,animal", "{path},{label}", "a message"),
    ],
)
def test_a_table_beside_the_folders(tmp_path, name, header, row, expected):
    files = sorted(write_domain(tmp_path, seed=0, classes=["part-0", "part-1"], counts=2).glob("*/*"))
    names = {"table": ["cat", "dog"] * 2, "folders": [file.parent.name for file in files]}
    rows = [row.format(path=f.relative_to(tmp_path), label=n) for f, n in zip(files, names["table"], strict=True)]
    (tmp_path / name).write_text("\n".join([header, *rows]).strip())
    if expected in names:
        assert read_domain(tmp_path, is_source=True).names == names[expected]
    else:
        with pytest.raises(TcplError, match="--label-column"):
            read_domain(tmp_path, is_source=True)
        assert read_domain(tmp_path, columns=Columns(label="animal"), is_source=True).names == names["table"]


@pytest.mark.parametrize("suffix", ["gif", "tif", "png", "webp"])
def test_a_file_of_several_frames_is_refused(tmp_path, suffix):
    first, second = (Image.new("RGB", (9, 7), colour) for colour in (GREY, RED))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(TcplError, match="has several frames"):
        read_domain(tmp_path)


def test_thumbnails_pyramid_levels_and_previews_are_no_frames(tmp_path):
    picture = Image.new("RGB", (16, 16), RED)
    picture.save(tmp_path / "a.jpg", "mpo", save_all=True, append_images=[picture])
    picture.save(tmp_path / "b.tif", save_all=True, append_images=[picture.reduce(4)])
    with tifffile.TiffWriter(tmp_path / "c.tif") as file:
        file.write(np.asarray(picture))
        file.write(np.asarray(picture.reduce(2)), subfiletype=1)
    assert [open_image(path).size for path in read_domain(tmp_path).paths] == [(16, 16)] * 3


def test_runs_and_thumbnails_inside_a_domain_are_no_data(request, trained, source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "day")
    shutil.copytree(trained("memory"), copy / "run")
    shutil.copytree(request.path.parents[1] / "stored" / "format-1" / "memory", copy / "mug", dirs_exist_ok=True)
    shutil.copytree(source / "mug", copy / "mug" / "@eaDir" / "2-0.png")
    assert read_domain(copy).digests == read_domain(source).digests


def test_a_class_folder_that_is_out_of_reach_is_not_left_out_unasked(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "day")
    (copy / "fox").symlink_to(tmp_path / "unplugged")
    with pytest.raises(TcplError, match="fox is a link that leads nowhere"):
        read_domain(copy)
    assert len(read_domain(copy, skip_bad=True)) == 24


def test_what_a_folder_loses_or_repeats_is_named(source, tmp_path, caplog):
    copy = shutil.copytree(source, tmp_path / "day")
    shutil.copy(copy / "mug" / "2-0.png", copy / "back_pack" / "copy.png")
    for name in ("scan.dcm", "raw.DNG"):
        (copy / "mug" / name).touch()
    assert len(read_domain(copy)) == 25
    assert all(words in caplog.text for words in ("copy.png and ", "scan.dcm", "raw.DNG"))


@pytest.mark.parametrize(
    ("absent", "new", "hinted"),
    [("defect_03", "defect_04", False), ("basophil", "eosinophil", False), ("keyboard", "keybord", True)],
)
def test_a_new_class_beside_an_absent_one_gets_a_warning(tmp_path, caplog, absent, new, hinted):
    target = read_domain(write_domain(tmp_path, seed=2, classes=["a", new], counts=1))
    assert Classes(["a", absent], {}).labels(target).tolist() == [0, 2]
    assert (f"'{new}'" in caplog.text, absent in caplog.text) == (True, hinted)
