"""The drop-in classifiers with users' own datasets, transforms and backbones."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from loops import AUTO, COMMITTEE, TRANSFORM, Loop, build
from synthetic import CLASSES, write_domain
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tcpl_plugin import TcplError, load
from tcpl_plugin.data.images import Preprocessing, open_image
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.transforms import preprocessing_of

NORMALISE = TRANSFORM.transforms[1:]
SHORT_SIDE = T.Compose([T.Resize(20), T.CenterCrop(16), *NORMALISE])


class Arrays(Dataset):
    def __init__(self, folder, transform):
        self.items, self.transform = [(np.array(image), label) for image, label in ImageFolder(folder)], transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index][0]), self.items[index][1]


class Secretive(Arrays):
    """It augments by means that cannot be switched off."""

    def __init__(self, folder):
        self.items = list(ImageFolder(folder))

    def __getitem__(self, index):
        return TRANSFORM(T.RandomHorizontalFlip()(self.items[index][0])), self.items[index][1]


def tensors(folder, transform=TRANSFORM):
    return TensorDataset(*next(iter(DataLoader(ImageFolder(folder, transform), 24))))


def colour_of(picture):
    """The class whose square is in a picture: red, green or blue."""
    pixels = np.array(open_image(picture), dtype=float)
    return int((pixels - pixels.mean(2, keepdims=True)).max((0, 1)).argmax())


FROM_ARRAYS = T.Compose([T.ToTensor(), T.Resize(16), NORMALISE[1]])
GREY = T.Compose([T.Grayscale(3), TRANSFORM])
AUGMENTED = T.Compose([T.RandomCrop(20), T.RandomHorizontalFlip(), TRANSFORM])
KINDS_OF_DATA = {
    "subsets": (lambda f: Subset(ConcatDataset([ImageFolder(f, AUGMENTED)] * 2), range(47, 23, -1)), TRANSFORM),
    "arrays": (lambda folder: Arrays(folder, FROM_ARRAYS), FROM_ARRAYS),
    "inputs from 0 to 1": (lambda folder: tensors(folder, T.ToTensor()), None),
    "inputs of a known transform": (tensors, TRANSFORM),
    "hidden augmentation": (Secretive, TRANSFORM),
    "short side": (lambda folder: ImageFolder(folder, SHORT_SIDE), SHORT_SIDE),
}


@pytest.mark.parametrize(("dataset", "transform"), KINDS_OF_DATA.values(), ids=KINDS_OF_DATA)
def test_evidence_is_of_the_right_pictures_in_any_dataset(source, target, tmp_path, dataset, transform):
    loop = Loop(build("PrototypeClassifier"), dataset(source), dataset(target), 2, transform).run()
    loop.classifier.save(tmp_path / "run")
    run = load(tmp_path / "run")
    for why in [
        *loop.classifier.explain(sorted(target.glob("*/*-0.png"))),
        *run.explain(sorted(target.glob("*/*-0.png"))),
    ]:
        assert {colour_of(term.picture.file) for term in why.evidence} == {run.classes.index(why.label)}


@pytest.mark.parametrize("kind", ["PrototypeClassifier", "MemoryBankClassifier"])
def test_a_target_transform_is_followed(kind, source, target):
    turned = ImageFolder(source, TRANSFORM, target_transform=lambda label: (label + 1) % 3)
    loop = Loop(build(kind), turned, target).run()
    images = loop.classifier.eval().head.origins().images
    assert [{turned[image][1] for image in row[row >= 0]} for row in images] == [{0}, {1}, {2}]
    for why in loop.classifier.explain(sorted(target.glob("*/*-0.png"))):
        assert {term.origin.parent.name for term in why.evidence} == {why.label}


@pytest.mark.parametrize("transform", [SHORT_SIDE, GREY, lambda image: SHORT_SIDE(image).flip(0)])
def test_any_deterministic_transform_is_followed_exactly(tmp_path, transform):
    source, target = (write_domain(tmp_path / str(seed), seed=seed, size=(48, 24)) for seed in (0, 1))
    loop = Loop(build("PrototypeClassifier"), source, target, 2, transform, COMMITTEE).run()
    scores, explanations = loop.scores(), loop.classifier.explain(target)
    assert [why.score for why in explanations] == pytest.approx(scores.amax(1).tolist(), abs=1e-4)
    head, dataset = loop.classifier.head, ImageFolder(source, transform)
    for label, images in enumerate(head.origin_images):
        maps = loop.classifier.backbone(torch.stack([dataset[image][0] for image in images]))
        cosines = head._own_class_cosines(maps, torch.full((3,), label))[1].amax(1).diagonal()
        assert cosines.tolist() == pytest.approx([1] * 3, abs=1e-4)
    boxes = np.array([term.box for why in explanations for term in why.evidence])
    if transform is SHORT_SIDE:  # 48×24 becomes 40×20, of which the central 16×16 is seen
        assert explanations[0].seen == pytest.approx((0.3, 0.1, 0.7, 0.9), abs=0.02)
        assert 48 * 0.3 - 1.5 <= boxes[:, 0].min() < boxes[:, 2].max() <= 48 * 0.7 + 1.5
    else:  # the pictures are the inputs
        assert open_image(explanations[0].path).size == (16, 16)
        assert boxes.max() <= 16


def test_items_that_are_inputs_already_are_not_cropped_a_second_time(source, target):
    loop = Loop(build("DropInClassifier"), tensors(source, SHORT_SIDE), target, 2, SHORT_SIDE).run()
    head, inputs = loop.classifier.eval().head, tensors(source, SHORT_SIDE).tensors[0]
    seen, kept = F.normalize(loop.classifier.backbone(inputs).mean((2, 3))), head.images >= 0
    torch.testing.assert_close(head.own_keys[head.rows[kept]], seen[head.images[kept]], atol=1e-3, rtol=0)


def test_a_transform_that_gives_one_oblong_channel_self_trains(source, target):
    backbone, transform = nn.Conv2d(1, 8, 4, 4), T.Compose([T.Grayscale(), T.Resize((16, 24)), T.ToTensor()])
    backbone.out_features = 8
    loop = Loop(build("DropInClassifier", backbone=backbone), source, target, 2, transform, AUTO).run()
    assert loop.scores().isfinite().all()
    with pytest.raises(TcplError, match="that makes a square"):
        loop.classifier.explain(target)


def test_what_a_run_can_hold_of_a_transform(tmp_path):
    def read(transform):
        return preprocessing_of(transform, [LoopDataset(dataset, "source", transform)])

    def composed(*steps):
        return read(T.Compose([*steps, T.ToTensor(), T.Normalize(mean, std)]))

    dataset = ImageFolder(write_domain(tmp_path, seed=0, size=(48, 24)))
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    bicubic, short_side = T.InterpolationMode.BICUBIC, Preprocessing(256, 224, mean, std, crop_mode="center")
    assert composed(T.Resize((256, 256), bicubic), T.CenterCrop(224)) == Preprocessing(256, 224, mean, std, "bicubic")
    assert composed(T.Resize(256), T.CenterCrop(224), lambda image: image.convert("RGB")) == short_side
    assert read(timm.data.create_transform()) == short_side
    assert read(torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()) == short_side
    steps = [v2.ToImage(), v2.Resize(256), v2.CenterCrop(224), v2.ToDtype(torch.float32, True), v2.Normalize(mean, std)]
    assert read(v2.Compose(steps)) == short_side
    assert composed(T.Resize((16, 32))) is composed(T.Resize((16, 16)), T.Grayscale(3)) is None
    with pytest.raises(TcplError, match="another result each time"):
        composed(T.Resize((16, 16)), T.RandomHorizontalFlip())


def test_a_run_that_would_answer_otherwise_is_not_saved(source, target, tmp_path):
    loop = Loop(build("MemoryBankClassifier"), tensors(source), tensors(target), transform=None).run(1)
    with pytest.raises(TcplError, match="Give `save` a preprocessing="):
        loop.classifier.save(tmp_path / "run")
    loop.classifier.save(tmp_path / "run", preprocessing=Preprocessing(16, 16, [0.5] * 3, [0.5] * 3))
    scores = loop.scores()
    loop = Loop(build("MemoryBankClassifier", pool_layer=nn.AdaptiveMaxPool2d(1)), source, target).run(1)
    with pytest.raises(TcplError, match="cannot hold this pool_layer"):
        loop.classifier.save(tmp_path / "run", overwrite=True)
    torch.testing.assert_close(load(tmp_path / "run").model(loop.target_images), scores, atol=1e-3, rtol=0)


def headless(network):
    network.forward = lambda x: nn.Sequential(*list(network.children())[:-2])(x)
    network.out_features = 512
    return network


def own_module():
    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    module.out_features = 8
    return module


@pytest.mark.parametrize(
    ("backbone", "needs_its_code"),
    [
        (lambda: timm.create_model("test_resnet"), False),
        (lambda: timm.create_model("test_vit", img_size=16, patch_size=4), True),
        (lambda: headless(torchvision.models.resnet18()), False),
        (own_module, True),
    ],
    ids=["timm", "timm with changes", "torchvision", "own"],
)
def test_a_backbone_is_trained_and_saved(source, target, tmp_path, backbone, needs_its_code):
    network = backbone()
    before = next(weight for weight in network.parameters() if weight.ndim == 4).detach().clone()
    loop = Loop(build("PrototypeClassifier", backbone=network), source, target, steps=2).run()
    assert not torch.equal(next(weight for weight in network.parameters() if weight.ndim == 4), before)
    scores = loop.scores()
    loop.classifier.save(tmp_path / "run")
    run = load(tmp_path / "run", backbone=backbone() if needs_its_code else None)
    torch.testing.assert_close(run.model(loop.target_images), scores, atol=1e-3, rtol=1e-3)


def test_a_target_is_scored_by_its_classes_names_and_may_have_no_labels(source, target, tmp_path):
    partial = ImageFolder(target, TRANSFORM)
    partial.classes, partial.samples = CLASSES[1:], [(file, label - 1) for file, label in partial.samples if label]
    loop = Loop(build("MemoryBankClassifier"), source, partial, labeler=COMMITTEE).run()
    right = (loop.scores().argmax(1) == torch.tensor([1] * 8 + [2] * 8)).float().mean()
    assert loop.classifier.save(tmp_path / "partial")["target_accuracy"] == pytest.approx(100 * right) != 0
    loop = Loop(build("MemoryBankClassifier"), source, [image for image, _ in partial], labeler=COMMITTEE).run(1)
    assert loop.classifier.save(tmp_path / "unlabelled")["target_accuracy"] is None


def test_labels_that_do_not_fit_are_named(source, target):
    with pytest.raises(TcplError, match="item 16 has 3"):
        Loop(build("MemoryBankClassifier"), ImageFolder(source, TRANSFORM, lambda label: label + 1), target).run(1)
