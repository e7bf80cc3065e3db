"""The drop-in classifiers against tllib's contract, in a loop like its own. None of this needs tllib."""

import io
import sys

import pytest
import torch
from processes import run_apart
from synthetic import differing
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin import ConsistencyPseudoLabeler, TcplError
from tcpl_plugin.backbones import create_backbone

KINDS = [name for name in tcpl_plugin.__all__ if name.endswith("Classifier")]
TRANSFORM = transforms.Compose(
    [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
)


def build(kind, **options):
    torch.manual_seed(0)
    return getattr(tcpl_plugin, kind)(create_backbone("small-cnn", 16), 3, bottleneck_dim=12, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(kind):
    classifier, images = build(kind, pool_layer=None), torch.randn(4, 3, 16, 16)
    groups = classifier.get_parameters()
    assert [group["lr"] for group in groups] == [0.1, 1]
    assert [group["lr"] for group in build(kind, finetune=False).get_parameters(base_lr=2)] == [2, 2]
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, classifier.parameters()))

    stored = io.BytesIO()
    torch.save(classifier.state_dict(), stored)
    twin = build(kind).eval()
    twin.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True), strict=True)
    assert twin(images).shape == (4, 3)
    assert twin(images).isfinite().all()

    logits, second = classifier(images)
    assert (logits.shape, second.shape) == ((4, 3), (4, 3 if "MDD" in kind else classifier.features_dim))
    parts = [twin.backbone, twin.bottleneck] if "MDD" in kind else [twin.backbone, twin.pool_layer, twin.bottleneck]
    assert nn.Sequential(*parts)(images).shape == (4, 12)
    if "MDD" in kind:
        classifier.step()
        assert classifier.state_dict()["adversary.reversal.steps"] == 1


def loop(classifier, source, target, steps=40, weight=1.0, optimise=True):
    source, target = ImageFolder(source, TRANSFORM), ImageFolder(target, TRANSFORM)
    optimizer = torch.optim.SGD(classifier.get_parameters(0.05), momentum=0.9)
    labeler = ConsistencyPseudoLabeler(target, threshold=0.5)
    batches = classifier.attach(DataLoader(source, 8, shuffle=True, drop_last=True), TRANSFORM, steps, labeler)
    target_images, target_labels = next(iter(DataLoader(target, len(target))))
    for _ in range(steps):
        images, labels = next(batches)[:2]
        logits, _ = classifier(torch.cat([images, target_images[torch.randperm(24)[:8]]]))
        optimizer.zero_grad()
        (weight * F.cross_entropy(logits[:8], labels)).backward()
        if optimise:
            optimizer.step()
    return (classifier.eval()(target_images).argmax(1) == target_labels).float().mean()


@pytest.mark.parametrize("kind", KINDS)
def test_one_added_line_gives_a_model_that_is_tied_to_its_images(kind, source, target):
    classifier = build(kind, finetune=False)
    assert loop(classifier, source, target) >= 0.9
    assert ((classifier.head.origins().images >= 0).sum(1) >= 3).all()


def test_our_losses_keep_their_weight_whatever_the_loop_multiplies_its_own_by(source, target):
    gradients = []
    for weight in (1, -3):
        classifier = build("PrototypeClassifier")
        loop(classifier, source, target, steps=1, weight=weight, optimise=False)
        gradients.append({name: parameter.grad for name, parameter in classifier.head.named_parameters()})
    assert gradients[0]["prototypes"].any()
    assert all(name.startswith("teacher") for name in differing(*gradients))


@pytest.mark.parametrize("kind", KINDS)
def test_forgetting_to_attach_is_not_silent(kind):
    classifier = build(kind)
    classifier(torch.randn(4, 3, 16, 16))
    with pytest.warns(UserWarning, match="trained without `attach`"):
        classifier.eval()


def test_forgetting_the_returned_iterator_is_not_silent(source):
    classifier = build("MemoryBankClassifier")
    classifier.attach(DataLoader(ImageFolder(source, TRANSFORM), 8), TRANSFORM, 10)
    with pytest.raises(TcplError, match="the iterator that `attach` returned"):
        classifier(torch.randn(16, 3, 16, 16))


def test_an_unknown_option_is_an_error():
    with pytest.raises(TcplError, match=r"Did you mean 'prototype\.per_class'"):
        build("PrototypeClassifier", perclass=3)


def hide_tllib():
    sys.modules["tllib"] = None


def test_a_missing_tllib_is_named(tmp_path):
    (tmp_path / "dann.py").write_text("import tllib")
    status, printed = run_apart("tllib", "--", "dann.py", output=tmp_path / "out", prepare=hide_tllib)
    assert status == 1
    assert "tllib cannot be imported" in printed
