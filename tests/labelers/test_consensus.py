"""The default labeler, on points whose classes are known: Gaussian classes, all moved by one shift."""

import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import kneighbors_graph
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.suggestion import worth_labelling
from tcpl_plugin.evaluation.verdict import in_words, judge
from tcpl_plugin.labelers import graph
from tcpl_plugin.labelers.consensus import Votes, consensus
from tcpl_plugin.labelers.overlap import domain_overlap
from tcpl_plugin.labelers.probe import probe_logits, text_scale
from tcpl_plugin.training.calibration import Calibration, tempered

CLASSES, WIDTH = 6, 24
SHAPES = {"whole": [50] * 6, "tail": [100, 55, 30, 17, 9, 5], "partial": [0, 70, 0, 0, 70, 0]}


def domains(counts, noise=1.0, seed=0):
    """Source and target points with their labels. Classes after the sixth are strangers."""
    torch.manual_seed(seed)
    centres = torch.randn(9, WIDTH)
    labels = torch.arange(CLASSES).repeat(20), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    source, target = (centres[part] + noise * torch.randn(len(part), WIDTH) for part in labels)
    return source, labels[0], target + 0.45 * (centres[0] - centres[1] + centres[2] - centres[4]), labels[1]


def voted(counts, noise=1.0, **settings):
    source, labels, target, truth = domains(counts, noise)
    source_only = probe_logits(source, labels, target, CLASSES, seed=0)
    return consensus(source, F.one_hot(labels).float(), target, source_only, **settings), truth, target


def accuracy(predictions, truth):
    return 100 * float((predictions == truth).float().mean())


@pytest.mark.parametrize("shape", SHAPES)
def test_it_beats_the_source_alone_whatever_the_shares_and_finds_them(shape):
    votes, truth, _ = voted(SHAPES[shape])
    assert accuracy(votes.labels, truth) > max(90, accuracy(votes.source_only, truth) + 5)
    found = judge(votes, votes.labels, list("abcdef"), torch.ones(len(truth), dtype=torch.bool), adapted=True)
    assert list(found["class_shares"].values()) == pytest.approx([n / len(truth) for n in SHAPES[shape]], abs=0.05)
    if shape == "partial":  # the source alone gets half of it wrong, which is too little to vouch for anything
        assert found["verdict"] == "unsure"
    else:
        assert found["verdict"] == "helped"
        assert found["estimated_accuracy"] == pytest.approx(accuracy(votes.labels, truth), abs=10)


@pytest.mark.parametrize(("shift", "low", "high"), [(0, 0.8, 1), (1.5, 0, 0)])
@pytest.mark.parametrize("present", [2, CLASSES])
def test_overlap_tells_one_domain_from_two_whatever_classes_are_missing(shift, low, high, present):
    torch.manual_seed(0)
    centres, labels = 2 * torch.randn(CLASSES, WIDTH), torch.arange(CLASSES).repeat(40)
    truth = torch.arange(present).repeat(60)
    source, target = (centres[part] + torch.randn(len(part), WIDTH) for part in (labels, truth))
    assert low <= domain_overlap(source, labels, target + shift * torch.randn(WIDTH), truth) <= high


def test_without_a_shift_classes_of_many_kinds_keep_what_the_source_taught():
    torch.manual_seed(0)
    kinds = torch.randn(8 * CLASSES, WIDTH)
    seen, met = (torch.arange(len(kinds)).repeat(times) for times in (8, 2))
    source, target = (kinds[part] + 0.4 * torch.randn(len(part), WIDTH) for part in (seen, met))
    source_only = probe_logits(source, labels := seen % CLASSES, target, CLASSES, seed=0)
    overlap = domain_overlap(source, labels, target, source_only.argmax(1))
    blind, aware = (consensus(source, F.one_hot(labels).float(), target, source_only, overlap=o) for o in (0, overlap))
    before = accuracy(source_only.argmax(1), met % CLASSES)
    assert accuracy(aware.labels, met % CLASSES) >= before - 3 > accuracy(blind.labels, met % CLASSES) + 5


def test_strangers_are_found_only_on_request_and_only_where_there_are_some():
    counts = [40] * 9
    votes, truth, _ = voted(counts, noise=0.6, unknown=True)
    assert (votes.labels[truth >= CLASSES] == CLASSES).float().mean() > 0.7
    assert accuracy(votes.labels[truth < CLASSES], truth[truth < CLASSES]) > 75
    unasked = voted(counts, noise=0.6)[0]
    assert unasked.labels.max() < CLASSES
    assert unasked.stranger_share > 0.2
    assert (voted(SHAPES["whole"], noise=0.6, unknown=True)[0].labels == CLASSES).float().mean() < 0.05


def test_a_given_label_stands_against_all_its_neighbours():
    given = torch.full((300,), UNSET)
    given[0] = 3
    votes, truth, _ = voted(SHAPES["whole"], given=given)
    assert (truth[0], votes.labels[0], votes.probabilities[0, 3]) == (0, 3, 1)


@pytest.mark.parametrize("count", [1, 2, 7, 9])
def test_a_handful_of_images_get_labels_and_chances(count):
    votes = voted([count], unknown=True)[0]
    assert votes.labels.max() < CLASSES
    assert votes.probabilities.sum(1).tolist() == pytest.approx([1] * count, abs=1e-4)


def test_the_graph_averages_over_the_neighbours_that_scikit_learn_finds(monkeypatch):
    monkeypatch.setattr(graph, "PRODUCTS_AT_A_TIME", 200)
    torch.manual_seed(0)
    points, values = torch.randn(40, 5), torch.randn(40, 3)
    links = torch.tensor(kneighbors_graph(points - points.mean(0), 5, metric="cosine").toarray()).float()
    torch.testing.assert_close(graph.Graph(points)(values), F.normalize(links + links.T, p=1) @ values)


def test_confidence_carries_over_to_points_that_were_not_voted_on():
    source, labels, target, truth = domains([100] * 6, noise=1.7)
    seen, new = slice(0, None, 2), slice(1, None, 2)
    logits = probe_logits(source, labels, target, CLASSES, seed=0)
    votes = consensus(source, F.one_hot(labels).float(), target[seen], logits[seen])
    chances = Calibration.fit(target[seen], votes.probabilities, (source, labels))(target[new])
    predictions = logits[new].argmax(1)
    assert roc_auc_score(predictions == truth[new], chances.gather(1, predictions[:, None])) > 0.85


def test_tempering_keeps_the_order_and_gives_the_confidence():
    # At a temperature t, the first has 4^(1/t) / (4^(1/t) + 2^(1/t) + 1), which for t = 1/2 is 16/21.
    found = tempered(torch.tensor([[4.0, 2, 1]]).log(), torch.tensor([16 / 21]))
    assert found[0].tolist() == pytest.approx([16 / 21, 4 / 21, 1 / 21], abs=1e-4)


@pytest.mark.parametrize(
    ("right_before", "right_after", "verdict", "opening"),
    [
        (70, 90, "helped", "Adapting helped: judged without labels, accuracy is about 90%, against 70%"),
        (70, 72, "unsure", "It is unsure"),
        (70, 60, "harmed", "Adapting did harm"),
        (30, 90, "unsure", "It is unsure"),  # a consensus that grew from so little may be wrong throughout
    ],
)
def test_the_verdict(right_before, right_after, verdict, opening):
    labels, (before, after) = (
        torch.zeros(100).long(),
        ((torch.arange(100) >= n).long() for n in (right_before, right_after)),
    )
    votes = Votes(labels, F.one_hot(labels, 3).float(), before, torch.full((100, 2), 0.5), *torch.zeros(2))
    found = judge(votes, after, ["a", "b"], labels == 0, adapted=True)
    assert (found["verdict"], found["estimated_source_only_accuracy"]) == (verdict, pytest.approx(right_before))
    assert in_words(found).startswith(opening)


def test_names_are_heard_as_far_as_they_classify_the_source():
    torch.manual_seed(0)
    labels, noise = torch.arange(5).repeat(40), 0.02 * torch.randn(200, 5)
    clear, vague, none = (text_scale(noise + lead * F.one_hot(labels), labels) for lead in (0.06, 0.02, 0))
    assert clear > vague > none == 0


def test_suggestions_reach_each_class_and_pass_over_what_has_a_label():
    _, _, target, truth = domains([50] * 6, noise=0.5)
    confidence, labelled = torch.full((300,), 0.5), torch.zeros(300, dtype=torch.bool)
    first = worth_labelling(target, confidence, labelled, 6, seed=0)
    assert sorted(truth[first].tolist()) == list(range(6))
    labelled[first] = True
    assert sorted(first + worth_labelling(target, confidence, labelled, 400, seed=0)) == list(range(300))
