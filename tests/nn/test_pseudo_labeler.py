"""The pseudo-labeler's losses against values worked out by hand, and what its proposer and its queue promise."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tcpl_plugin
from tcpl_plugin import ConsistencyPseudoLabeler, TcplError
from tcpl_plugin.labelers.proposal import LABELERS
from tcpl_plugin.nn.pseudo_labeler import consistency_loss, contrastive_loss


def test_consistency_is_each_classs_overlap_as_a_share_of_its_mass():
    weak, strong = (
        torch.tensor([[0.8, 0.2], [0.5, 0.5], [0.1, 0.9]]),
        torch.tensor([[0.6, 0.4], [0.1, 0.9], [0.9, 0.1]]),
    )
    first = 2 * (0.8 * 0.6 + 0.5 * 0.1) / (0.8 + 0.6 + 0.5 + 0.1)
    second = 2 * (0.2 * 0.4 + 0.5 * 0.9) / (0.2 + 0.4 + 0.5 + 0.9)
    loss = consistency_loss(weak.log(), strong.log(), torch.tensor([3.0, 1]), torch.tensor([1, 1, 0]))
    assert loss.item() == pytest.approx(1 - (3 * first + second) / 4)


def test_one_answer_for_every_image_is_the_worst_way_to_be_consistent():
    spread, collapsed, everything = 99 * torch.eye(4), 99 * torch.eye(4)[[0] * 4], torch.ones(4)
    assert consistency_loss(spread, spread, everything, everything).item() == pytest.approx(0, abs=1e-6)
    assert consistency_loss(collapsed, collapsed, everything, everything).item() == pytest.approx(3 / 4, abs=1e-6)


def test_contrast_of_two_opposite_images():
    features = torch.tensor([[5.0, 1], [3, 1]])  # once centred, at a cosine of -1
    assert contrastive_loss(features, features).item() == pytest.approx(math.log(1 + math.exp(-10)), rel=1e-2)
    assert contrastive_loss(features, features.flip(0)).item() == pytest.approx(math.log(1 + math.exp(10)))


class Blobs(nn.Module):
    """An "image" is its own features, near one of three corners. The classifier answers `answer`, or the nearest."""

    def __init__(self, answer=None):
        super().__init__()
        self.answer = answer

    def forward(self, features):
        nearest = features[:, :3].argmax(1)
        return 5.0 * F.one_hot(nearest if self.answer is None else torch.full_like(nearest, self.answer), 3), features


def run(labeler, classifier, shares=(1, 1, 1), width=8, steps=12):
    """The last step's mask and labels, and its true classes."""
    generator, labeler.interval = torch.Generator().manual_seed(0), 5
    for _ in range(steps):
        truth = torch.multinomial(torch.tensor(shares, dtype=torch.float), 60, True, generator=generator)
        labels_s = torch.arange(60) % 3
        f_s, f_t = (
            F.one_hot(one, width) + torch.randn(60, width, generator=generator) / 20 for one in (labels_s, truth)
        )
        _, mask, labels = labeler(classifier, f_t, classifier(f_t)[0], f_t, f_s, labels_s, [f_t])
    return mask, labels, truth


@pytest.mark.parametrize("width", [8, 600])
def test_a_collapsed_model_does_not_take_the_proposer_with_it(width):
    labeler = ConsistencyPseudoLabeler(prediction=False)
    mask, labels, truth = run(labeler, Blobs(answer=0), width=width)
    assert torch.equal(labels, truth)
    assert min(labeler.accepted_counts(3)) > 30
    assert mask.dtype == torch.float32


def test_the_committee_rejects_what_no_view_agrees_with():
    mask, labels, _ = run(ConsistencyPseudoLabeler(surest_share=1), Blobs(answer=0))
    assert torch.equal(mask.bool(), labels == 0)


def test_a_class_that_the_target_lacks_gets_no_label():
    labeler = ConsistencyPseudoLabeler()
    _, labels, truth = run(labeler, Blobs(), shares=(9, 1, 0))
    assert torch.equal(labels, truth)
    assert labeler.accepted_counts(3)[2] == 0


def test_nothing_is_accepted_before_the_first_proposal():
    assert not run(ConsistencyPseudoLabeler(), Blobs(), steps=5)[0].any()


def test_any_registered_labeler_proposes(monkeypatch):
    monkeypatch.setattr(LABELERS, "_parts", dict(LABELERS._parts))
    tcpl_plugin.register_labeler("only-twos", lambda source, labels, target: torch.where(target[:, 2] > 0.5, 2, -1))
    mask, _, truth = run(ConsistencyPseudoLabeler(labeler="only-twos"), Blobs())
    assert torch.equal(mask.bool(), truth == 2)
    with pytest.raises(TcplError, match="Did you mean 'only-twos'"):
        ConsistencyPseudoLabeler(labeler="only-two")


def test_an_unknown_option_is_named():
    with pytest.raises(TcplError, match=r"Did you mean 'committee\.threshold'"):
        ConsistencyPseudoLabeler(treshold=0.9)


def test_half_of_the_source_is_given_strong_views_unless_the_paper_is_followed():
    images = torch.randn(6, 3, 8, 12)
    changed = (ConsistencyPseudoLabeler().augment_source(images) != images).flatten(1).any(1)
    assert changed.tolist() == [True] * 3 + [False] * 3
    assert torch.equal(ConsistencyPseudoLabeler(recipe="tcpl-paper").augment_source(images), images)
