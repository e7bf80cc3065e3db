"""Labels for the target: over several rounds, and in the forms that users give them."""

import pytest
from PIL import Image
from synthetic import CLASSES, TINY, read_json, read_rows, write_domain, write_labels
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.config import recipes
from tcpl_plugin.training.task import read_task


@pytest.fixture
def images(target):
    return sorted(target.glob("mug/*"))


@pytest.fixture
def read(source, target):
    def task(labels=None, **settings):
        config = recipes.resolve("tcpl", {"source": source, "target": target} | TINY | settings)
        return read_task(config, labels=labels)

    return task


def test_rounds_add_up_and_outlast_their_files(train, tcpl, images, tmp_path, caplog):
    first = write_labels(tmp_path / "1.csv", [(image, "kettle") for image in images[:3]])
    second = write_labels(tmp_path / "2.csv", [(images[2], "mug"), (images[3], "mug")])
    run = train(from_run=train(labels=first), labels=second)
    assert recipes.stored(run / "config.yaml").labels == (first, second)
    assert f"changes the earlier labels of these images:\n  {images[2]}" in caplog.text
    origins = tcpl_plugin.load(run)._stored.head.origins()
    assert (origins.images[-1] >= 0).all()
    assert "will be lost" not in caplog.text

    assert recipes.stored(train(from_run=run, labels=[]) / "config.yaml").labels is None
    assert "will be lost:\n  kettle" in caplog.text
    first.unlink()
    later = train(from_run=run, source=None)
    assert f"goes on without them:\n  {first}" in caplog.text
    assert tcpl("prune", later, "--fraction", 0.4, "--out", tmp_path / "pruned").status == 0
    for folder in (run, later, tmp_path / "pruned"):
        assert read_json(folder / "metrics.json")["target_images"] == 20
        assert tcpl("suggest", folder, "--count", 99, "--out", (asked := tmp_path / f"{folder.name}.csv")).status == 0
        assert {row["path"] for row in read_rows(asked)}.isdisjoint(map(str, images[:4]))
    assert "labels of 2 of these images" in tcpl("evaluate", later, second).err


def test_a_column_chosen_for_the_source_never_makes_labels_of_our_guesses(read, source, images, tmp_path):
    rows = "".join(f"x,{image},{image.parent.name}\n" for image in source.glob("*/*"))
    (tmp_path / "source.csv").write_text(f"site,file,species\n{rows}", encoding="utf-8")
    (tmp_path / "asked.csv").write_text(f"path,label,predicted\n{images[0]},mug,back_pack\n{images[1]},,back_pack\n")
    task = read(tmp_path / "asked.csv", source=tmp_path / "source.csv", path_column=2, label_column=3)
    assert (task.labelled.paths, task.labelled.names) == ([images[0]], ["mug"])


def test_numbers_are_never_named_after_the_folder_of_unlabelled_images(read, images, tmp_path, caplog):
    source = write_domain(tmp_path / "numbered", seed=0, classes=["0", "1", "2"], counts=2)
    files = [write_labels(tmp_path / f"{n}.csv", [(images[n], n)]) for n in (1, 3)]
    task = read(files, source=source)
    assert (task.classes.names, sorted(task.labelled.names)) == (["0", "1", "2", "3"], ["1", "3"])
    assert "different classes" not in caplog.text


def test_labels_in_memory(read, target, images, caplog):
    task = read(Subset(ImageFolder(target), [0, 23]))
    assert sorted(task.given[task.given >= 0].tolist()) == [0, 2]
    assert (task.target_labels >= 0).sum() == 22
    assert "recognised" not in caplog.text
    task = read([(Image.open(images[0]), 2)])
    assert (task.classes.names, task.labelled.names) == (CLASSES, ["mug"])
    assert "None of the labelled images was recognised" in caplog.text


@pytest.mark.parametrize(("label", "advice"), [("(unknown)", "add --unknown on"), ("unknown", "mean '(unknown)'")])
def test_a_label_of_no_class_that_would_not_work_gets_advice(read, images, tmp_path, caplog, label, advice):
    read(write_labels(tmp_path / "labels.csv", [(images[0], label)]))
    assert advice in caplog.text
