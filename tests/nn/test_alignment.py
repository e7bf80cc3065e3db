"""The alignment losses and their input gradients, against tllib's and those of dalib, its predecessor on PyPI."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tcpl_plugin import register
from tcpl_plugin.nn.head import HeadOutput
from tcpl_plugin.nn.losses import disparity_loss, tsallis_entropy
from tcpl_plugin.nn.registry import LOSSES

BATCH, WIDTH, CLASSES, HIDDEN, STEP = 8, 6, 5, 16, 700


@pytest.fixture(params=["dalib", pytest.param("tllib", marks=pytest.mark.tllib)])
def other(request, monkeypatch):
    if request.param == "tllib":
        monkeypatch.syspath_prepend(request.getfixturevalue("checkout"))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        register()
        methods, mcc = "tllib.alignment", "tllib.self_training.mcc"
    else:
        monkeypatch.setitem(vars(np), "float", float)
        solvers = ModuleType("qpsolvers")  # imported for a loss that is not used here
        solvers.solve_qp = None
        monkeypatch.setitem(sys.modules, "qpsolvers", solvers)
        methods, mcc = "dalib.adaptation", None
    modules = {name: import_module(f"{methods}.{name}") for name in ("dann", "cdan", "mdd")}
    modules |= {name: import_module(f"{request.param}.modules.{name}") for name in ("domain_discriminator", "grl")}
    return SimpleNamespace(name=request.param, mcc=mcc and import_module(mcc), **modules)


def build(name, **options):
    torch.manual_seed(0)
    return LOSSES[name](WIDTH, CLASSES, LOSSES[name].options_type(**options))


def outputs():
    generator = torch.Generator().manual_seed(1)
    return [
        HeadOutput(*(3 * torch.randn(BATCH, size, generator=generator).requires_grad_() for size in (CLASSES, WIDTH)))
        for _ in range(2)
    ]


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (ours, theirs)]
    assert all(gradient.abs().max() > 1e-4 for gradient in gradients[1])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def twin_discriminator(other, ours, width):
    """The bias before their batch norm has no effect, and ours has none."""
    theirs = other.domain_discriminator.DomainDiscriminator(width, HIDDEN)
    layers = [[m for m in model.modules() if isinstance(m, nn.Linear)] for model in (ours.adversary, theirs)]
    for mine, twin in zip(*layers, strict=True):
        twin.load_state_dict(mine.state_dict(), strict=False)
    ours.adversary.reversal.steps.fill_(STEP)
    return theirs


def test_dann(other):
    ours, (source, target) = build("dann", hidden=HIDDEN), outputs()
    theirs = other.dann.DomainAdversarialLoss(twin_discriminator(other, ours, WIDTH))
    theirs.grl.iter_num = STEP
    assert_same(ours(source, target), theirs(source.features, target.features), [source.features, target.features])
    assert ours.adversary.reversal.steps == theirs.grl.iter_num


def test_dann_with_entropy_weights(other):
    ours, (source, target) = build("dann", hidden=HIDDEN, entropy_weights=True), outputs()
    discriminator, reversal = twin_discriminator(other, ours, WIDTH), other.grl.WarmStartGradientReverseLayer()
    reversal.iter_num = STEP
    weights = (
        1 + torch.distributions.Categorical(logits=torch.cat([source.logits, target.logits])).entropy().neg().exp()
    )
    judged = discriminator(reversal(torch.cat([source.features, target.features])))[:, 0]
    theirs = nn.functional.binary_cross_entropy(
        judged, (torch.arange(2 * BATCH) < BATCH).float(), (weights / weights.mean()).detach()
    )
    assert_same(ours(source, target), theirs, [source.features, target.features])


@pytest.mark.parametrize("entropy_weights", [False, True])
@pytest.mark.parametrize("randomized", [False, True])
def test_cdan(other, entropy_weights, randomized):
    if randomized and other.name == "dalib":
        pytest.skip("dalib's randomized map crashes")
    ours = build("cdan", hidden=HIDDEN, entropy_weights=entropy_weights, randomized=randomized, randomized_dim=20)
    discriminator = twin_discriminator(other, ours, 20 if randomized else WIDTH * CLASSES)
    theirs = other.cdan.ConditionalDomainAdversarialLoss(discriminator, entropy_weights, randomized, CLASSES, WIDTH, 20)
    theirs.grl.iter_num = STEP
    if randomized:
        theirs.map.Rf, theirs.map.Rg = ours.feature_map, ours.class_map
    source, target = outputs()
    assert_same(ours(source, target), theirs(*source[:2], *target[:2]), [source.features, target.features])


def test_mdd(other):
    source, target = outputs()
    rivals = [torch.randn(BATCH, CLASSES).requires_grad_() for _ in range(2)]
    arguments = source.logits, rivals[0], target.logits, rivals[1]
    if other.name == "tllib":  # its scripts negate it
        theirs = -other.mdd.ClassificationMarginDisparityDiscrepancy(4)(*arguments)
    else:
        theirs = other.mdd.MarginDisparityDiscrepancy(4)(*arguments)
    assert_same(disparity_loss(*arguments, 4), theirs, rivals)


def test_mdds_reversal_ramps_to_a_tenth(other):
    ours, features = build("mdd", hidden=HIDDEN).eval(), outputs()[0].features
    theirs = other.grl.WarmStartGradientReverseLayer(alpha=1, lo=0, hi=0.1, max_iters=1000)
    ours.reversal.steps.fill_(STEP)
    theirs.iter_num = STEP
    assert_same(ours.reversal(features).square().mean(), theirs(features).square().mean(), [features])


def test_mcc(other):
    source, target = outputs()
    if other.mcc:
        theirs = other.mcc.MinimumClassConfusionLoss(2.5)(target.logits)
    else:  # dalib has none, so this is the paper's definition, with the whole confusion matrix
        soft = (target.logits / 2.5).softmax(1)
        weights = 1 + torch.special.entr(soft).sum(1).neg().exp().detach()
        confusion = torch.einsum("i,ij,ik->jk", weights, soft, soft)
        theirs = (confusion / confusion.sum(1, keepdim=True) * (1 - torch.eye(CLASSES))).sum() / CLASSES
    assert_same(build("mcc")(source, target), theirs, [target.logits])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
class TestExtremeLogits:
    def extreme(self, dtype, device):
        return (60 * torch.eye(CLASSES)[[0, 0, 1, 2] * 2] - 30).to(device, dtype).requires_grad_()

    @pytest.mark.parametrize("name", ["dann", "cdan"])
    @pytest.mark.parametrize("logit", [30, -30])
    def test_a_discriminator_that_is_sure_and_wrong_still_learns(self, name, logit, dtype, device):
        loss, logits = build(name, entropy_weights=True).to(device), self.extreme(dtype, device)
        loss.adversary.reversal.steps.fill_(STEP)
        last = loss.adversary.discriminator[-1]
        nn.init.constant_(last.bias, logit)
        features = torch.randn(2, BATCH, WIDTH, device=device, requires_grad=True)
        with torch.autocast(device, dtype):
            value = loss(HeadOutput(logits, features[0]), HeadOutput(logits, features[1]))
        value.backward()
        assert value.item() == pytest.approx(15, abs=1)
        assert last.bias.grad.item() == pytest.approx(logit / 60, abs=0.01)
        assert 1e-4 < features.grad.abs().max() < 10

    def test_a_rival_that_is_sure_still_learns(self, dtype, device):
        rival = self.extreme(dtype, device)
        with torch.autocast(device, dtype):
            value = disparity_loss(rival.detach(), rival.detach(), rival.detach(), rival, 4)
        value.backward()
        assert value.item() == pytest.approx(60 - np.log(CLASSES - 1), abs=0.01)
        assert rival.grad.amax(1).tolist() == pytest.approx([1 / BATCH] * BATCH, abs=1e-3)

    @pytest.mark.parametrize("name", ["mcc", "tsallis"])
    def test_classes_that_no_image_claims_do_no_harm(self, name, dtype, device):
        logits = self.extreme(dtype, device)
        logits.data[0, 1] = 28
        with torch.autocast(device, dtype):
            output = HeadOutput(logits, logits)
            value = build("mcc")(output, output) if name == "mcc" else tsallis_entropy(logits, 1.9, 2.5)
        value.backward()
        assert value.isfinite()
        assert logits.grad.isfinite().all()
        assert logits.grad[0, 0] < -1e-3 < 1e-3 < logits.grad[0, 1]
