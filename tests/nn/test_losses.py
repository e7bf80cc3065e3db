"""TCPL's losses and its committee, against values worked out by hand or in plain loops."""

import math

import pytest
import torch

from tcpl_plugin.config.settings import OptimizerOptions
from tcpl_plugin.labelers.criteria import CommitteeOptions, Predictions, criteria_met
from tcpl_plugin.nn.head import known_cross_entropy
from tcpl_plugin.nn.losses import tsallis_entropy
from tcpl_plugin.nn.prototypes import discrimination_loss, disentangling_loss
from tcpl_plugin.training.store import LabelStore
from tcpl_plugin.training.trainer import learning_rate
from tcpl_plugin.utils.sampling import UNSET


@pytest.mark.parametrize(("classes", "expected"), [(12, 11.9088), (65, 70.5355)])
def test_tsallis_entropy_of_uniform_predictions(classes, expected):
    assert tsallis_entropy(torch.zeros(32, classes), 1.9, 2.5).item() == pytest.approx(expected, abs=1e-3)


def test_tsallis_entropy_is_zero_only_when_sure_answers_cover_every_class():
    assert tsallis_entropy(500 * torch.eye(5).repeat(2, 1), 1.9, 2.5).item() == pytest.approx(0, abs=1e-5)
    assert tsallis_entropy(500 * torch.eye(5)[[0] * 10], 1.9, 2.5).item() == pytest.approx(4 / 0.9, abs=1e-4)


def test_tsallis_entropy_equals_its_formula():
    logits = 4 * torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
    rows = (logits.double() / 2.5).softmax(1).tolist()
    weights = [1 + math.exp(sum(p * math.log(p) for p in row)) for row in rows]
    total = sum(
        sum(w * row[c] ** 1.9 for w, row in zip(weights, rows, strict=True))
        / sum(w * row[c] for w, row in zip(weights, rows, strict=True))
        for c in range(4)
    )
    assert tsallis_entropy(logits, 1.9, 2.5).item() == pytest.approx((4 - total) / 0.9, abs=1e-4)


def test_discrimination_loss():
    source = torch.tensor([[[0.9, 0.1], [0.2, 0.3]], [[0.5, 0.4], [0.6, 0.7]]]).amax(2)
    target = torch.tensor([[[0.1, 0.2], [0.8, 0.0]], [[0.9, 0.9], [0.0, 0.0]]]).amax(2)
    labels, source_lead = torch.tensor([0, 1]), (0.3 + 0.5) / 2 - (0.9 + 0.7) / 2
    with_target = discrimination_loss(source, labels, target, torch.tensor([1, UNSET]), 0.5)
    assert with_target.item() == pytest.approx(math.exp(source_lead + 0.5 * (0.2 - 0.8)))
    none_accepted = discrimination_loss(source, labels, target, torch.tensor([UNSET, UNSET]), 0.5)
    assert none_accepted.item() == pytest.approx(math.exp(source_lead))


def test_disentangling_loss_counts_only_weights_across_classes():
    weights = torch.tensor([[[9.0], [-0.5]], [[2.0], [9.0]]])
    assert disentangling_loss(weights).item() == pytest.approx(0.5 * 0.5**2 + (2 - 0.5))


SURE, UNSURE, OTHER = [9.0, 0], [1.0, 0], [0, 9.0]


@pytest.mark.parametrize(
    ("views", "nearest", "failing"),
    [
        ([SURE, SURE, OTHER], [0, 0, 1], None),
        ([SURE, UNSURE, UNSURE], [0, 0, 0], "confidence"),
        ([SURE, OTHER, OTHER], [0, 0, 0], "prediction"),
        ([SURE, OTHER], [0, 0], "prediction"),
        ([SURE, SURE, SURE], [0, 1, 1], "prototype"),
        ([SURE, SURE, SURE], [None] * 3, None),
    ],
)
def test_each_criterion_needs_a_majority_and_can_be_switched_off(views, nearest, failing):
    def accepted(**changes):
        options = CommitteeOptions(**{"proposer": "model", "threshold": 0.97, "prototype": True} | changes)
        return criteria_met(torch.tensor([0]), torch.tensor([UNSURE]), committee, options).all().item()

    committee = [
        Predictions(torch.tensor([logits]), lambda unit=unit: None if unit is None else torch.tensor([unit]))
        for logits, unit in zip(views, nearest, strict=True)
    ]
    assert accepted() == (failing is None)
    for criterion in ("confidence", "prediction", "prototype"):
        assert accepted(**{criterion: False}) == (failing in (None, criterion))


def test_draws_are_of_accepted_images():
    store, generator = LabelStore(11, 3), torch.Generator().manual_seed(0)
    assert store.sample(4, generator)[1].tolist() == [UNSET] * 4
    store.replace(torch.tensor([0] * 8 + [1, 1, UNSET]))
    images, labels = store.sample(4000, generator)
    assert set(images.tolist()) == set(range(10))
    assert labels.float().mean().item() == pytest.approx(0.2, abs=0.03)


def test_one_accepted_image_neither_fills_the_batch_nor_weighs_as_one():
    store = LabelStore(40, 3)
    store.replace(torch.where(torch.arange(40) == 7, 1, UNSET))
    images, labels = store.sample(4000, torch.Generator().manual_seed(0))
    assert set(images[labels != UNSET].tolist()) == {7}
    assert set(images.tolist()) == set(range(40))
    assert known_cross_entropy(torch.zeros(4000, 2), labels).item() == pytest.approx(4 / 40 * math.log(2), rel=0.15)


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [("cosine", 500, 0.5), ("inverse", 500, 1.5**-0.75), ("staged", 199, 1), ("staged", 400, 0.01), ("constant", 9, 1)],
)
def test_schedules(schedule, step, expected):
    assert learning_rate(OptimizerOptions(lr=1, schedule=schedule), step, 1000) == pytest.approx(expected)
