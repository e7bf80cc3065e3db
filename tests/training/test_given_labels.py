"""Labels for the target: over several rounds, and in the forms that users give them."""

import shutil

import pytest
from PIL import Image
from synthetic import CLASSES, TINY, flags, read_json, write_domain, write_labels
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.config import recipes
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training import labelling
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


def labels_of(run):
    return {label.path.name: (label.name, label.round) for label in StoredRun(run, "cpu").labels.values()}


def test_rounds_under_one_file_name_add_up_and_a_later_one_corrects(train, tcpl, images, tmp_path, caplog):
    sheet = write_labels(tmp_path / "sheet.csv", [(image, "kettle") for image in images[:3]])
    first = train(labels=sheet)
    run = train(from_run=first, labels=write_labels(sheet, [(images[2], "mug"), (images[3], "mug")]))
    sheet.unlink()
    expected = {"2-0.png": ("kettle", 1), "2-1.png": ("kettle", 1), "2-2.png": ("mug", 2), "2-3.png": ("mug", 2)}
    assert f"changes the earlier labels of these images:\n  {images[2]}" in caplog.text
    shutil.rmtree(first)
    moved = run.rename(tmp_path / "moved")
    later, again = train(from_run=moved), train(recipe=moved / "config.yaml", from_run=None)
    assert tcpl("prune", later, "--images", images[0], "--out", tmp_path / "pruned").status == 0
    for folder in (moved, later, again, tmp_path / "pruned"):
        assert labels_of(folder) == expected
        assert read_json(folder / "metrics.json")["target_images"] == 20
    assert "goes on without" not in caplog.text

    assert labels_of(train(from_run=moved, labels=[])) == {}
    assert "goes on without 4 of the earlier run's labels" in caplog.text
    assert "will be lost:\n  kettle" in caplog.text


@pytest.mark.parametrize("in_memory", [False, True])
def test_labels_are_trained_on_when_their_images_are_gone(train, tmp_path, in_memory):
    kettles = write_domain(tmp_path / "kettles", seed=2, classes=list("abcdef"), counts=[0, 0, 0, 6, 0, 0]) / "d"
    files, spare = sorted(kettles.iterdir())[:3], shutil.copytree(kettles, tmp_path / "spare")
    rows = [(Image.open(file).copy() if in_memory else file, "kettle") for file in files]
    earlier = train(labels=rows if in_memory else write_labels(tmp_path / "labels.csv", rows), freeze_backbone=True)
    shutil.rmtree(kettles)
    run = train(from_run=earlier, steps=60)
    assert [name for name, _ in labels_of(run).values()] == ["kettle"] * 3
    assert {item.label for item in tcpl_plugin.load(run).predict(spare)} == {"kettle"}


def test_overwriting_a_run_loses_none_of_its_labels(train, images, tmp_path):
    run = train(labels=write_labels(tmp_path / "sheet.csv", [(images[0], "mug")]))
    sheet = write_labels(tmp_path / "sheet.csv", [(images[1], "mug")])
    with pytest.raises(tcpl_plugin.TcplError, match="holds 1 labels that the new run would lose"):
        train(run, labels=sheet, overwrite=True)
    train(run, labels=[run, sheet], overwrite=True)
    tcpl_plugin.train(recipe=run / "config.yaml", out=run, overwrite=True)
    assert labels_of(run) == {"2-0.png": ("mug", 1), "2-1.png": ("mug", 2)}


def test_a_flag_given_twice_means_both(tcpl, source, target, images, tmp_path):
    first, second = (write_labels(tmp_path / f"{n}.csv", [(images[n], "mug")]) for n in range(2))
    other = write_domain(tmp_path / "other", seed=3, counts=1)
    data = ["--source", source, "--source", other, "--target", target / "mug", "--target", target / "back_pack"]
    assert tcpl("check", *data).out.split()[-2:] == ["27", "16"]
    assert (
        tcpl("train", *data, "--labels", first, "--labels", second, *flags(TINY), "--out", tmp_path / "run").status == 0
    )
    assert len(labels_of(tmp_path / "run")) == 2


def test_source_images_in_the_target_do_not_flatter_its_accuracy(read, source, target):
    task = read(target=[target, source / "mug", source / "back_pack"])
    assert (len(task.target), int((task.target_labels >= 0).sum())) == (40, 24)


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


def test_labels_in_memory_are_recognised_among_the_targets_files(read, target, images):
    task = read(Subset(ImageFolder(target), [0, 23]))
    assert sorted(task.given[task.given >= 0].tolist()) == [0, 2]
    assert (task.target_labels >= 0).sum() == 22
    task = read([(Image.open(images[0]), 2)])
    assert (task.classes.names, task.labelled.names, task.labelled.paths) == (CLASSES, ["mug"], images[:1])
    assert (task.target_labels >= 0).sum() == 23


@pytest.mark.parametrize(("label", "advice"), [("(unknown)", "add --unknown on"), ("unknown", "mean '(unknown)'")])
def test_a_label_of_no_class_that_would_not_work_gets_advice(read, images, tmp_path, caplog, label, advice):
    read(write_labels(tmp_path / "labels.csv", [(images[0], label)]))
    assert advice in caplog.text


def test_a_run_remembers_which_labels_were_corrections(train, target, tmp_path, monkeypatch):
    told, propose, (first, second, *_) = [], labelling.propose, sorted((target / "mug").iterdir())
    monkeypatch.setattr(
        labelling, "propose", lambda *arrays, **how: told.append(how["hints"]) or propose(*arrays, **how)
    )
    (tmp_path / "l.csv").write_text(f"path,label,drawn\n{first},mug,corrected\n{second},mug,chosen\n")
    train(from_run=train(labels=tmp_path / "l.csv", freeze_backbone=True))
    assert [(len(hints.corrected), len(hints.suggested)) for hints in told] == [(1, 1)] * 2
