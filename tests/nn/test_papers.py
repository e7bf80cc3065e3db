"""Each equation of TCPL, IDC and SHOT against a value worked out by hand, with the parts that its recipe builds."""

import math

import pytest
import torch
from torch import nn

from tcpl_plugin.config import recipes
from tcpl_plugin.labelers.criteria import criteria_met
from tcpl_plugin.nn.head import SOURCE, TARGET, Examples
from tcpl_plugin.nn.losses import centroid_labels
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.select import mean_similarity
from tcpl_plugin.training.builder import build_labeler, build_method
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.trainer import learning_rate
from tcpl_plugin.training.training import Batch


def built(recipe, **sizes):
    """For two classes, and features of two channels."""
    config = recipes.resolve(recipe, sizes)
    head = HEADS[config.head](2, 2, config.section(config.head))
    labeler = build_labeler(config) if config.pseudo_labels else None
    return config, head, build_method(config, Classifier(nn.Identity(), head), labeler=labeler)


def step(method, parts, strong_views=(), **known):
    sizes, known = {name: len(part) for name, part in parts.items()}, {k: torch.tensor(v) for k, v in known.items()}
    _, losses, figures = method(Batch(torch.cat(list(parts.values())), sizes, known, strong_views))
    return {name: value.item() for name, value in (losses | figures).items()}


def plain(*cell):
    """A 7×7 map with the same vector in every cell."""
    return torch.tensor(cell, dtype=torch.float).view(1, 2, 1, 1).repeat(1, 1, 7, 7)


def two_cells():
    """(3, 0) beside (0, 4), and zeros elsewhere. Max pooling makes (3, 4) of them."""
    maps = plain(0, 0)
    maps[0, 0, 0, 0], maps[0, 1, 0, 1] = 3, 4
    return maps


def tcpl(**changes):
    """The embedding changes nothing. The prototypes are (1, 0), (0.6, 0.8) and (0.8, -0.6), (-1, 0)."""
    sizes = {"prototype.per_class": 2, "prototype.channels": 2, "prototype.scale": 1}
    config, head, method = built("tcpl-paper", **sizes | changes)
    head.convolution = head.norm = nn.Identity()
    head.prototypes.data = torch.tensor([[[1, 0], [0.6, 0.8]], [[0.8, -0.6], [-1, 0]]])
    return config, head, method


def test_tcpl_activations_and_logits():
    output = tcpl()[1](two_cells())
    assert output.detail[0].flatten().tolist() == pytest.approx([3, 5, 2.4, 0])  # the 5 is of the pooled patch
    assert output.logits[0].tolist() == pytest.approx([8 - 0.5 * 2.4, 2.4 - 0.5 * 8])


def test_tcpl_equations_1_to_3():
    # (4, -3) has the activations 4, 0, 5, -4, so the logits 3.5, -1; and the best cosines 0.8 and 1. Its strong views
    # are sure of class 0, and so that is its label.
    parts = {"source": two_cells(), "target": plain(4, -3)}
    assert step(tcpl()[2], parts, [two_cells() / 2] * 3, labels=[0]) == pytest.approx(
        {
            "source": math.log(1 + math.exp(-8.4)),
            "pseudo-labels": 0,
            "pseudo_label": math.log(1 + math.exp(-4.2)),
            "discrimination": 0.88 * math.exp(0.8 + 1) / math.exp(1 + 0.8),
            "disentangling": 1e-4 * 4 * 0.5 * 0.5**2,
            "tsallis": (2 - 0.85815**0.9 - 0.14185**0.9) / 0.9 / 2,  # softmax((3.5, -1) / 2.5)
        },
        rel=1e-3,
    )


@pytest.mark.parametrize(
    ("eta", "prototypes", "domains"),
    [(1, [0.8, -0.6, 0, -1], [TARGET, SOURCE]), (0.5, [0, -1, 0, -1], [SOURCE, SOURCE])],
)
def test_tcpl_equation_4(eta, prototypes, domains):
    # (0.8, -0.6) has the cosine 0.6 to the source's (0, -2), and η · 1 to the target's (4, -3).
    head = tcpl(**{"prototype.target_weight": eta})[1]
    examples = Examples.of(torch.cat([two_cells(), plain(0, -2), plain(4, -3)]), torch.tensor([0, 1, 1]))
    examples.domains[2] = TARGET
    head.project(examples)
    assert head.prototypes.flatten().tolist() == pytest.approx([1, 0, 0.6, 0.8, *prototypes], abs=1e-6)
    assert head.origin_domains.tolist() == [[SOURCE, SOURCE], domains]


def test_tcpl_equation_5():
    clean = torch.cat([two_cells(), two_cells(), plain(-1, 0), plain(4, -3)])
    # A quarter of the first has the logits 1.7, -0.4: a confidence of 0.89. (4, -3) is given class 0 with 0.989, while
    # its most similar prototype is of class 1.
    strong = torch.cat([two_cells(), two_cells() / 4, plain(4, -3), plain(4, -3)])
    config, head, method = tcpl()
    output = head(clean)
    _, mask, labels = method.labeler.losses(
        method._predictions, [strong] * 3, output.logits, output.features, output.features, torch.zeros(4).long()
    )
    assert (labels.tolist(), mask.tolist()) == ([0, 0, 1, 0], [1, 0, 0, 0])
    met = criteria_met(labels, output.logits, [method._predictions(strong)] * 3, config.committee)
    assert met.int().tolist() == [[1, 1, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]]


def test_tcpl_box_holds_the_top_twentieth():
    # One lit cell is upsampled to (1 - |x|)(1 - |y|). It exceeds t on 4(1 - t + t ln t) cells, which is 5% of 49 at
    # t = 0.126. So the box reaches 0.874 cells from the middle.
    head, maps = tcpl(**{"prototype.pool_sizes": [1]})[1], plain(0, 0)
    maps[0, 0, 3, 1] = 1
    expected = [(centre + reach) / 7 for reach in (-0.874, 0.874) for centre in (1.5, 3.5)]
    assert head.evidence(maps, torch.tensor([0])).boxes[0, 0].tolist() == pytest.approx(expected, abs=0.01)
    head.project(Examples.of(torch.cat([maps, plain(0, -2)]), torch.tensor([0, 1])))
    assert head.origins().boxes[0, 0].tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("source_size", [2432, 152_384])
def test_tcpl_schedule_is_in_epochs(source_size):
    config, head, _ = tcpl()
    config, epoch = config.with_steps(source_size, 100), source_size // 32
    assert config.steps == 250 * epoch
    rates = [learning_rate(config.optimizer, step, config.steps) for step in (50 * epoch - 1, 50 * epoch, 200 * epoch)]
    assert rates == pytest.approx([2e-3, 2e-4, 2e-7])
    assert [250 * point for point in head.projection_points(250)] == pytest.approx(list(range(120, 250)))
    assert len(head.projection_points(1285)) == 130  # as many, however small the source


def idc():
    """The features are also the logits, and the first of them is the discriminator's."""
    _, head, method = built("idc-paper", **{"memory.width": 2})
    head.bottleneck = head.classifier = nn.Identity()
    method.terms["alignment"].adversary.discriminator = nn.Identity()
    keys = torch.tensor([[1, 0], [0.6, 0.8], [0, 1], [-0.6, 0.8], [-1, 0], [0, 1]])
    head.bank.write(keys, torch.tensor([0, 0, 0, 0, 0, 1]), torch.arange(6))
    head.bank.values[0, :5] = torch.tensor([0.4, 0.3, 0.2, 0.1, 9])
    return head, method


def test_idc_similarity_and_summed_score():
    head = idc()[0]
    similarities = head.bank.similarities(head.features(plain(5, 0)))[0, 0, :5]
    assert similarities.tolist() == pytest.approx([1, 0.8, 0.5, 0.2, 0])
    # The four nearest slots count. A new slot has the value 1 / 4.
    assert head.scores(head(plain(5, 0)))[0].tolist() == pytest.approx([0.4 + 0.24 + 0.1 + 0.02, 0.5 / 4])
    head.bottleneck = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2).eval())  # which the maps go through
    nn.init.eye_(head.bottleneck[0].weight)
    evidence = head.evidence(plain(5, 0), torch.tensor([0]))
    assert (evidence.similarity * evidence.weight)[0].tolist() == pytest.approx([0.4, 0.24, 0.1, 0.02])


def test_idc_three_losses_and_the_step_of_the_values():
    head, method = idc()
    before = head.bank.values.clone()
    source, target = 1 + math.exp(-0.58220), 1 + math.exp(-0.36533)  # the entropies of softmax(1, 0) and softmax(0, 2)
    assert step(method, {"source": plain(1, 0), "target": plain(0, 2)}, labels=[0], images=[6]) == pytest.approx(
        {
            "source": math.log(1 + math.exp(-1)),
            "alignment": (source * math.log(1 + math.exp(-1)) + target * math.log(2)) / (source + target),
            "memory": (0.76 - 1) ** 2 + 0.125**2,
        },
        rel=1e-4,
    )
    moved = (head.bank.values - before) / 1e-5  # Adam's first step has the length of its rate
    assert moved[:, :5].flatten().tolist() == pytest.approx([1, 1, 1, 1, 0, -1, 0, 0, 0, 0], abs=0.01)
    assert (head.bank.images[0, 5], head.bank.keys[0, 5].tolist()) == (6, [1, 0])


def test_idc_importance_is_value_times_mean_similarity_to_the_target():
    features, target = torch.tensor([[0.6, 0.8]]), torch.tensor([[2.0, 0], [0, 5]])  # at s = 0.8 and 0.9
    importance = idc()[0].source_values(features, torch.tensor([0])) * mean_similarity(features, target)
    assert importance.item() == pytest.approx(0.3 * 0.85)


def test_visda_has_each_papers_settings():
    idc, tcpl = (recipes.resolve(name, {"dataset": "visda"}) for name in ("idc-paper", "tcpl-paper"))
    assert (idc.backbone, idc.augment.crop, idc.steps, idc.optimizer.lr) == ("resnet50.tv_in1k", "random", 5000, 3e-4)
    assert (idc.memory.slots, idc.memory.neighbours, idc.memory.value_lr) == (8192, 64, 1e-5)
    assert (tcpl.backbone, tcpl.epochs) == ("resnet101.tv_in1k", 250)


def test_shot_losses():
    _, head, method = built("shot")
    head.bottleneck = head.classifier = nn.Identity()
    sure = math.log(3)  # the logits (ln 3, 0) are the probabilities (0.75, 0.25)
    on_source = step(method, {"source": plain(sure, 0)}, labels=[0])
    assert sum(on_source.values()) == pytest.approx(-0.95 * math.log(0.75) - 0.05 * math.log(0.25))
    method.terms["alignment"].prepare(3)
    method.terms["alignment"].labels[:] = torch.tensor([1, 1, 0])
    on_target = step(method, {"target": torch.cat([plain(sure, 0), plain(0, sure)])}, target_images=[2, 0])
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert on_target == pytest.approx({"alignment": entropy - math.log(2) - 0.3 * math.log(0.75)}, abs=1e-6)


def test_shot_labels_follow_the_clusters_and_revive_no_class():
    features = torch.tensor([[9.0, 0], [9, 1], [8, 0], [0, 9], [1, 9]])
    probabilities = torch.tensor([[0.9, 0.1, 0], [0.9, 0.1, 0], [0.2, 0.45, 0.35], [0.1, 0.9, 0], [0.1, 0.9, 0]])
    assert centroid_labels(features, probabilities).tolist() == [0, 0, 0, 1, 1]


def test_shot_sees_one_domain_at_a_time_and_keeps_the_sources_classifier(trainer_of):
    trainer = trainer_of("shot", steps=8)
    training, weights, terms = trainer.training, [], []
    training.run_callbacks()
    for _ in range(8):
        terms.append(set(trainer.step()))
        training.run_callbacks()
        head = training.classifier.head
        weights.append([part.weight.detach().clone() for part in (head.classifier, head.bottleneck[0])])
    assert terms == [{"source", "smoothing"}] * 4 + [{"alignment"}] * 4
    assert [torch.equal(*pair) for pair in zip(weights[3], weights[7], strict=True)] == [True, False]
    assert (training.method.terms["alignment"].labels >= 0).all()
