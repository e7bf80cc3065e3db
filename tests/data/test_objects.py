"""Datasets, PIL images, arrays and tensors in place of files."""

import dataclasses
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import CLASSES, differing, read_json
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from tcpl_plugin import TcplError, load
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.training.trainer import Trainer


class Arrays:
    """A dataset with no files behind it, and no base class."""

    def __init__(self, folder, label=lambda number: number):
        self.items = [(np.array(image), label(number)) for image, number in ImageFolder(folder)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.fixture(scope="module")
def run(trained):
    return load(trained("prototype"), device="cpu")


def answers(predictions):
    return [(item.label, pytest.approx(item.confidence, abs=1e-5)) for item in predictions]


@pytest.mark.parametrize(
    "form",
    [
        lambda image: image,
        np.array,
        lambda image: np.array(image) / 255,
        lambda image: np.array(image).transpose(2, 0, 1),
        lambda image: np.array(image.convert("RGBA")),
        lambda image: np.array(image).astype(np.uint16) * 257,
        pil_to_tensor,
        lambda image: to_tensor(image).requires_grad_(),
        lambda image: torch.tensor(np.array(image)),
    ],
    ids=["PIL", "HWC", "floats", "CHW", "RGBA", "16 bits", "uint8 tensor", "float tensor", "HWC tensor"],
)
def test_every_form_of_an_image_gets_the_answer_of_its_file(run, target, form):
    files = sorted(target.glob("*/*-0.png"))
    images, expected = [form(Image.open(file)) for file in files], answers(run.predict(files))
    assert answers(run.predict(images)) == expected
    assert answers(run.predict(images[1])) == expected[1:2]  # so it was not closed
    if not isinstance(images[0], Image.Image):
        stack = np.stack if isinstance(images[0], np.ndarray) else torch.stack
        assert answers(run.predict(stack(images))) == expected


def test_grey_and_turned_images_are_read_as_their_files_are(run, target, tmp_path):
    image, turned = Image.open(target / "mug" / "2-0.png"), Image.Exif()
    turned[0x0112] = 6
    image.convert("L").save(tmp_path / "grey.png")
    image.save(tmp_path / "turned.jpg", exif=turned)
    objects = [np.array(image.convert("L")), Image.open(tmp_path / "turned.jpg")]
    assert answers(run.predict(objects)) == answers(run.predict([tmp_path / "grey.png", tmp_path / "turned.jpg"]))


def test_a_mixed_list_keeps_its_order_and_names_each_image(run, target):
    folder, file = ImageFolder(target), target / "mug" / "2-0.png"
    predictions = run.predict([folder[0][0], file, Subset(folder, [8]), np.array(folder[9][0])[None], folder[1]])
    assert [item.label for item in predictions] == [CLASSES[number] for number in (0, 2, 1, 1, 0)]
    names = ["<images>/0", str(file), folder.samples[8][0], "<images>/3", "<images>/4"]
    assert [str(item.path) for item in pickle.loads(pickle.dumps(predictions))] == names


def test_evaluating_and_explaining_match_those_of_the_files(run, target, tmp_path):
    assert run.evaluate(Arrays(target)) == run.evaluate(ImageFolder(target)) == run.evaluate(target)
    file = target / "mug" / "2-0.png"
    (ours,), (theirs,) = run.explain(Image.open(file), out=tmp_path / "why"), run.explain(file, out=tmp_path / "file")
    assert dataclasses.replace(ours, path=file) == theirs
    assert read_json(tmp_path / "why" / "explanations.json")[0]["path"] == "<images>/0"
    assert ours._repr_png_() == theirs._repr_png_()


def test_the_model_and_its_transform_serve_a_loader(run, target):
    images, labels = next(iter(DataLoader(ImageFolder(target, pickle.loads(pickle.dumps(run.transform))), 24)))
    numbers = run.model(images).argmax(1)
    assert [run.classes[number] for number in numbers] == [item.label for item in run.predict(target)]
    assert (numbers == labels).float().mean() >= 0.9
    assert torch.equal(images, run._stored.views(read_domain(target).paths).clean(torch.arange(24)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "normalised already, leave Normalize out"),
        (np.full((8, 8), np.nan), "values from nan"),
        (np.zeros((5, 8, 8), np.uint8), r"the shape \(5, 8, 8\)"),
        (np.zeros((0, 8, 8, 3), np.uint8), "is an empty ndarray"),
        (DataLoader([1]), "of a DataLoader, its .dataset"),
        (Subset([{"image": 1}], [0]), "is of type dict"),
        (TensorDataset(torch.zeros(1, 3, 8, 8), torch.eye(3)[:1]), "A label is an integer"),
        (None, "cannot be read from a NoneType"),
    ],
    ids=["normalised", "NaN", "bands", "empty", "loader", "dictionaries", "one-hot", "None"],
)
def test_a_wrong_object_is_named(run, data, message):
    with pytest.raises(TcplError, match=message):
        run.predict(data)


def test_random_transforms_and_an_unlabelled_source_are_refused(train, source, tmp_path):
    with pytest.raises(TcplError, match="Leave the random transforms out"):
        train(tmp_path / "run", source=ImageFolder(source, transforms.RandomCrop(16)))
    with pytest.raises(TcplError, match=r"must be an \(image, label\) pair"):
        train(tmp_path / "run", source=[image for image, _ in Arrays(source).items])
    assert not (tmp_path / "run").exists()


def test_an_item_that_raises_is_listed_or_skipped(trained, target, tmp_path):
    dataset = ImageFolder(shutil.copytree(target, tmp_path / "target"))
    (tmp_path / "target" / "mug" / "2-3.png").write_text("not an image")
    with pytest.raises(TcplError, match=r"1 of the 24 images(.|\n)*2-3.png cannot be read"):
        load(trained("prototype")).predict(dataset)
    assert len(load(trained("prototype"), skip_bad=True).predict(dataset)) == 23


def test_classes_are_named_and_ordered_as_the_dataset_has_them(source):
    def classes(dataset):
        return Classes.of_source(read_domain(dataset)).names

    named = Arrays(source)
    named.classes = ["z", "y", "x"]
    assert classes(Subset(ConcatDataset([named]), range(8, 24))) == ["y", "x"]
    assert classes(Arrays(source, lambda number: 5 * number)) == ["0", "5", "10"]
    assert classes(Arrays(source, "cba".__getitem__)) == ["a", "b", "c"]
    assert classes(ImageFolder(source, target_transform=torch.tensor)) == CLASSES
    assert classes(ImageFolder(source, target_transform=lambda number: min(number, 1))) == ["0", "1"]


def test_a_target_transform_decides_the_labels(source, target):
    classes = Classes.of_source(read_domain(ImageFolder(source)))
    turned = read_domain(ImageFolder(target, target_transform=lambda number: (number + 1) % 3))
    assert classes.labels(turned).tolist() == [1] * 8 + [2] * 8 + [0] * 8


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_of_datasets_is_whole_without_them(train, refused, source, target, tmp_path, frozen):
    data = {"source": Subset(ImageFolder(source), range(1, 24)), "target": Arrays(target), "test": Arrays(target)}
    out = train(tmp_path / "run", **data, freeze_backbone=frozen, report=frozen, image_cache_gib=0)
    run, metrics = load(out), read_json(out / "metrics.json")
    assert run.classes == CLASSES
    assert metrics["test_accuracy"] == metrics["target_accuracy"] == run.evaluate(target)["accuracy"]
    assert (out / "report" / "index.html").exists() == frozen
    for term in run.explain(target / "mug" / "2-0.png")[0].evidence:
        shown = np.array(Image.open(term.picture.file).resize((24, 24)), float)
        known = term.domain == "source"
        original = np.array(Image.open(term.origin)) if known else data["target"][int(term.origin.name)][0]
        assert np.abs(shown - original).mean() < 12
    assert "source is not on record" in refused("select", out, "--fraction", 0.5, "--out", tmp_path / "list.txt")


def test_resuming_takes_the_same_images_in_any_order_and_target_labels_do_not_count(
    train, source, target, tmp_path, monkeypatch
):
    whole, step = train(source=Arrays(source), target=Arrays(target)), Trainer.step

    def interrupted(trainer):
        if trainer.training.steps_done == 3:
            raise KeyboardInterrupt
        return step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, source=Arrays(source), target=Arrays(target, lambda number: 2 - number))
    with pytest.raises(TcplError, match="the target was 24 images"):
        train(tmp_path, source=Arrays(source), target=Arrays(target).items[1:], resume=True)
    train(tmp_path, source=Arrays(source).items[::-1], target=np.stack([x for x, _ in Arrays(target)]), resume=True)
    assert read_json(tmp_path / "metrics.json")["resumed_from_step"] == 3
    assert differing(whole, tmp_path) == []


def test_labels_of_shape_one():
    images = np.arange(2 * 4 * 4 * 3, dtype=np.uint8).reshape(2, 4, 4, 3)
    for labels in (np.array([[1], [0]]), torch.tensor([[1], [0]])):
        assert read_domain(list(zip(images, labels, strict=True))).names == ["1", "0"]
