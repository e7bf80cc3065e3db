"""Every labeler on arrays: the shared contract, the maths, and the targets on which adapting is known to do harm."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.nn import functional as F

import tcpl_plugin
from tcpl_plugin import TcplError, pseudo_label
from tcpl_plugin.labelers import graph
from tcpl_plugin.labelers.baselines import locality_preserving_projection, surest_of_each_class
from tcpl_plugin.labelers.clusters import BALANCE, rebalanced
from tcpl_plugin.labelers.graph import Graph, near_copies
from tcpl_plugin.labelers.proposal import LABELERS, Hints, propose
from tcpl_plugin.labelers.user_labels import NOISE, SAME_ANSWER, spread_labels
from tcpl_plugin.runs.suggest import worth_labelling
from tcpl_plugin.utils.sampling import UNSET

WIDTH = 48


def blobs(counts, seed, shift=0.0, spread=0.6):
    """Class c lies about 3 along axis c. The shift moves every image towards class 0."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), WIDTH, generator=torch.Generator().manual_seed(seed))
    return 1 + 3 * F.one_hot(labels, WIDTH) + shift * (torch.arange(WIDTH) == 0) + spread * noise, labels


def accuracy(answers, truth):
    return (answers == truth).float().mean().item()


SOURCE = blobs([40] * 5, seed=0)


@pytest.mark.parametrize("labeler", ["auto", *sorted(LABELERS.built_in)])
def test_every_labeler_is_right_without_a_shift_and_repeats_itself(labeler):
    target, truth = blobs([20] * 5, seed=1, spread=0.3)
    state = torch.get_rng_state()
    found = pseudo_label(*SOURCE, target, labeler)
    assert accuracy(found[found != UNSET], truth[found != UNSET]) > 0.97
    assert (found != UNSET).float().mean() > 0.8
    assert torch.equal(found, pseudo_label(*SOURCE, target, labeler))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("labeler", ["auto", *sorted(LABELERS.built_in - {"committee"})])
@pytest.mark.parametrize(("classes", "images"), [(1, 10), (2, 1), (2, 2), (5, 3)])
def test_one_class_and_a_few_images_are_ordinary(labeler, classes, images):
    source, labels = blobs([6] * classes, seed=0, spread=0.1)
    found = pseudo_label(source, labels, source[-images:] + 0.01, labeler)
    assert len(found) == min(images, len(source))
    assert set(found.tolist()) <= set(labels.tolist())


@pytest.mark.parametrize("class_shares", ["unknown", "even"])
def test_the_default_undoes_a_shift(class_shares):
    target, truth = blobs([60] * 5, seed=1, shift=2.2)
    before = accuracy(pseudo_label(*SOURCE, target, "source-only"), truth)
    assert before < 0.9
    assert accuracy(pseudo_label(*SOURCE, target, class_shares=class_shares), truth) > 0.97


@pytest.mark.parametrize("counts", [[0, 200, 0, 0, 0], [5, 180, 5, 5, 5], [0, 100, 0, 100, 0], [120, 60, 25, 12, 6]])
def test_the_default_does_not_split_a_large_class_as_spl_does(counts):
    target, truth = blobs(counts, seed=1, shift=0.7)
    before, after, spl = (
        accuracy(pseudo_label(*SOURCE, target, name), truth) for name in ("source-only", "auto", "spl")
    )
    assert after >= before - 0.01
    assert max(counts) < 200 or spl < before - 0.2


def test_copies_of_a_frame_count_as_one_image():
    target, _ = blobs([30] * 5, seed=1, shift=2.2)
    burst = target[:1] + 0.01 * torch.randn(400, WIDTH, generator=torch.Generator().manual_seed(0))
    alone, with_burst = pseudo_label(*SOURCE, target), pseudo_label(*SOURCE, torch.cat([target, burst]))
    assert accuracy(with_burst[:150], alone) > 0.98
    assert set(with_burst[150:].tolist()) == {alone[0].item()}


def test_near_copies_are_grouped_but_not_chained():
    angles = torch.tensor([0, 0.01, 1.5, 3.1, 3.1, 4.7])
    assert near_copies(torch.stack([angles.cos(), angles.sin()], 1)).tolist() == [0, 0, 1, 2, 2, 3]
    angles = torch.linspace(0, 6, 600)
    assert near_copies(torch.stack([angles.cos(), angles.sin()], 1)).max() > 100


def test_a_large_target_is_searched_in_parts_with_nearly_the_same_answers(monkeypatch):
    target, _ = blobs([60] * 5, seed=1, shift=2.2)
    whole = pseudo_label(*SOURCE, target)
    monkeypatch.setattr(graph, "LARGEST_SEARCH", 100)
    monkeypatch.setattr(graph, "PRODUCTS_AT_A_TIME", 1000)
    assert accuracy(pseudo_label(*SOURCE, target), whole) > 0.97


def test_smoothing_solves_the_laplacian_system(monkeypatch):
    monkeypatch.setattr(graph, "SOLVER_STEPS", 400)
    points = F.normalize(blobs([6, 6], seed=0)[0], dim=1)
    links, values = np.zeros((12, 12)), np.random.default_rng(0).random((12, 2), np.float32)
    for row, order in enumerate((-points @ points.T).argsort(1).tolist()):
        links[row, order[1:7]] = 1 / np.arange(1, 7) / 2.45
    links = (links + links.T) / 2
    expected = np.linalg.solve(np.eye(12) + graph.SMOOTHING * (np.diag(links.sum(1)) - links), values)
    np.testing.assert_allclose(Graph(points).smoothed(torch.from_numpy(values)), expected, atol=1e-4)


def test_rebalancing_reaches_the_fixed_point_of_unbalanced_transport():
    # With equal rows p, a scale s solves s ∝ (expected · s / result)^BALANCE, so result ∝ p^(1 - b) · expected^b.
    row, expected = torch.tensor([0.8, 0.2]), torch.tensor([0.5, 0.5])
    wanted = F.normalize(row ** (1 - BALANCE) * expected**BALANCE, p=1, dim=0)
    torch.testing.assert_close(rebalanced(row.expand(10, 2), expected), wanted.expand(10, 2))


def test_spls_projection_solves_its_generalised_eigenproblem():
    points, labels = blobs([5, 7, 4], seed=0)
    points = F.normalize(points[:, :6], dim=1)
    x, links = points.double().numpy(), (labels[:, None] == labels).double().numpy()
    degrees = np.diag(links.sum(1))
    expected = scipy.linalg.eigh(x.T @ degrees @ x, x.T @ (degrees - links) @ x + np.eye(6))[1]
    np.testing.assert_allclose(locality_preserving_projection(points, labels).abs(), abs(expected), atol=1e-4)
    sureness, answers = torch.tensor([0.1, 0.9, 0.5, 0.2, 0.3]), torch.tensor([0, 0, 0, 1, 1])
    assert surest_of_each_class(sureness, answers, 0.5).tolist() == [False, True, True, False, True]


def test_one_label_moves_an_identical_image_by_its_share_of_the_variance():
    found = spread_labels(torch.ones(2, 1), torch.tensor([[1.0, 0, 0]] * 2), torch.tensor([1, UNSET]))
    moved = (1 + SAME_ANSWER) / (1 + SAME_ANSWER + NOISE)
    torch.testing.assert_close(found, torch.tensor([[0, 1, 0], [1 - moved, moved, 0]]))


def given_for(target, truth, count=20):
    given = torch.full_like(truth, UNSET)
    asked = worth_labelling(target, given != UNSET, count, seed=0)
    return given.index_put((torch.tensor(asked),), truth[asked])


def test_labels_choose_a_bolder_labeler_where_it_is_right():
    target, truth = blobs([60] * 5, seed=1, shift=4)
    assert accuracy(propose(*SOURCE, target, 5).labels, truth) < 0.6
    found = propose(*SOURCE, target, 5, hints=Hints(given=given_for(target, truth)))
    assert found.labeler in ("clustering-even", "spl")
    assert accuracy(found.labels, truth) > 0.95


def test_labels_choose_the_baseline_where_the_features_know_less():
    truth = torch.arange(200) % 5
    target, logits = blobs([200], seed=1)[0], 5.0 * F.one_hot(truth)
    found = propose(*SOURCE, target, 5, baseline=logits, hints=Hints(given=given_for(target, truth)))
    assert found.labeler == "source-only"
    assert accuracy(found.labels, truth) == 1


@pytest.mark.parametrize("is_marked", [False, True])
def test_corrections_mend_their_own_images_and_no_others(is_marked):
    target, truth = blobs([200], seed=1)
    rows = list(range(20))
    given = torch.full_like(truth, UNSET).index_fill(0, torch.tensor(rows), 1)
    given[0] = 0 if is_marked else 1  # a mark holds even where the default would have been right
    found = propose(*SOURCE, target, 5, hints=Hints(given=given, corrected=rows * is_marked))
    assert found.labels.tolist() == given.clamp(min=0).tolist()
    assert found.labeler == "clustering"
    assert accuracy(propose(*SOURCE, target, 5, hints=Hints(given=given, suggested=rows)).labels, 1) > 0.7


def test_a_named_labeler_is_not_replaced():
    target, truth = blobs([60] * 5, seed=1, shift=4)
    assert (
        propose(*SOURCE, target, 5, labeler="propagation", hints=Hints(given=given_for(target, truth))).labeler
        == "propagation"
    )


def test_labelled_images_outside_the_target_teach_it_a_new_class():
    (target, truth), (features, labels) = blobs([40] * 6, seed=1), blobs([2] * 5 + [5], seed=2)
    found = propose(*SOURCE, target, 6, hints=Hints(labelled=(features, labels)))
    assert accuracy(found.labels, truth) > 0.95


def test_without_a_source_the_baseline_is_improved():
    target, truth = blobs([60] * 5, seed=1, shift=2.2)
    logits = 3 * target[:, :5]
    found = propose(target[:0], truth[:0], target, 5, baseline=logits)
    assert accuracy(found.labels, truth) > accuracy(found.baseline, truth) + 0.1


def test_unknown_classes_are_found_only_where_they_are_and_whatever_is_copied():
    def called_unknown(target):
        return propose(*SOURCE, target, 5, hints=Hints(unknown=True)).labels == 5

    known, (mixed, truth) = blobs([40] * 5, seed=1, spread=0.3)[0], blobs([40] * 7, seed=1, spread=0.3)
    assert not called_unknown(known).any()
    assert not called_unknown(known.repeat(3, 1)).any()
    assert called_unknown(mixed)[truth >= 5].all()
    assert accuracy(called_unknown(mixed), truth >= 5) > 0.85


def test_known_classes_that_have_shifted_further_than_the_others_are_not_unknown():
    target, truth = blobs([40] * 5, seed=1, spread=0.3)
    target += 6 * F.one_hot(20 + truth, WIDTH) * (truth >= 3)[:, None]
    assert accuracy(propose(*SOURCE, target, 5, hints=Hints(unknown=True)).labels, truth) > 0.95


def test_naming_one_unknown_group_leaves_the_other_unknown():
    target, truth = blobs([40] * 7, seed=1, spread=0.3)
    given = torch.full_like(truth, UNSET).index_fill(0, torch.arange(200, 210), 5)
    found = propose(*SOURCE, target, 6, hints=Hints(given=given, unknown=True)).labels
    assert accuracy(found[truth >= 5], truth[truth >= 5]) > 0.95


def test_suggestions_cover_the_groups_that_have_no_label_yet():
    target, truth = blobs([30] * 6, seed=1, spread=0.3)
    asked = worth_labelling(target, torch.zeros(180, dtype=torch.bool), 6, seed=0)
    assert sorted(truth[asked].tolist()) == list(range(6))
    assert sorted(truth[worth_labelling(target, truth < 4, 2, seed=0)].tolist()) == [4, 5]


def test_labels_come_back_as_they_were_given():
    source, labels = blobs([10] * 3, seed=0, spread=0.1)
    names = np.array(["mug", "bike", "pen"])[labels]
    assert pseudo_label(source.numpy(), names.tolist(), source.double().numpy()).tolist() == names.tolist()
    assert torch.equal(pseudo_label(source.half(), 10 * labels + 7, source.clone().requires_grad_()), 10 * labels + 7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_features": SOURCE[0][:, :5]}, "48 columns"),
        ({"target_features": SOURCE[0][..., None, None]}, "Pool the maps"),
        ({"target_features": SOURCE[0] / 0}, "row 0 is not"),
        ({"source_labels": SOURCE[1][1:]}, "one for each row"),
        ({"source_labels": SOURCE[1] / 2}, "whole numbers"),
        ({"labeler": "propagate"}, "propagation"),
        ({"class_shares": "balanced"}, "'unknown' or 'even'"),
    ],
)
def test_bad_input_is_named(change, message):
    arrays = {"source_features": SOURCE[0], "source_labels": SOURCE[1], "target_features": SOURCE[0]}
    with pytest.raises(TcplError, match=message):
        pseudo_label(**arrays | change)


@pytest.mark.parametrize(
    ("answer", "message"), [(None, "None"), ([5] * 200, "the label 5"), (-torch.ones(200, 5), "need a softmax")]
)
def test_a_users_labeler_is_told_what_is_wrong_with_its_answer(monkeypatch, answer, message):
    monkeypatch.setattr(LABELERS, "_parts", dict(LABELERS))
    tcpl_plugin.register_labeler("mine", lambda *_: answer)
    with pytest.raises(TcplError, match=message):
        pseudo_label(*SOURCE, SOURCE[0], "mine")
