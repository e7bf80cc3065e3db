"""The nearest-examples head, against values worked out another way."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from tcpl_plugin.labelers.suspects import RIDGE, suspect_labels
from tcpl_plugin.nn import ExampleHead, Examples, Features
from tcpl_plugin.nn.patches import hottest_boxes
from tcpl_plugin.utils.sampling import UNSET

LABELS = torch.tensor([0] * 9 + [1] * 2 + [2])
AS_STORED = {"atol": 2e-3, "rtol": 0}  # the examples are kept in half precision


@pytest.fixture
def source():
    torch.manual_seed(0)
    return torch.rand(len(LABELS), 16, 4, 5)


@pytest.fixture
def head(source):
    """Its last class has no example."""
    head = ExampleHead(16, 4, ExampleHead.options_type(width=8, backbone_share=0.3)).requires_grad_(False)
    head(source)
    head.norm.weight.uniform_(0.5, 2), head.norm.bias.normal_()
    head.eval().project(Examples.of(source, LABELS))
    return head


def test_a_score_is_ten_times_the_mean_similarity_to_the_three_nearest_by_the_backbone(head, source):
    maps = torch.rand(6, 16, 4, 5)
    own = F.cosine_similarity(maps.mean((2, 3))[:, None], source.mean((2, 3)), dim=2)
    similarity = 0.3 * own + 0.7 * F.cosine_similarity(head.features(maps)[:, None], head.features(source), dim=2)
    nearest = own[:, :9].topk(3).indices
    means = [similarity.gather(1, nearest).mean(1), similarity[:, 9:11].mean(1), similarity[:, 11], -torch.ones(6)]
    torch.testing.assert_close(head.scores(head(maps)), 10 * torch.stack(means, 1), **AS_STORED)
    cited = head.origins().images[0, head.evidence(maps, torch.zeros(6, dtype=torch.long)).units]
    assert torch.equal(cited, nearest)


@pytest.mark.parametrize("pooled", [None, torch.linspace(0, 1, 48).view(3, 16)], ids=["mean", "class token"])
def test_the_terms_add_up_to_the_score_and_each_map_to_its_term(head, pooled):
    maps, classes = torch.rand(3, 16, 4, 5), torch.arange(3)
    encoded = maps if pooled is None else Features(maps, pooled)
    evidence = head.evidence(encoded, classes)
    terms = evidence.similarity * evidence.weight
    assert (evidence.units != UNSET).sum(1).tolist() == [3, 2, 1]
    torch.testing.assert_close(terms.sum(1), head.scores(head(encoded)).diagonal())
    torch.testing.assert_close(evidence.maps.sum((2, 3)), terms)


def test_a_cell_has_its_own_share_of_a_term_on_either_picture(head, source):
    def shares(maps, other):
        cells, pooled = maps[0].flatten(1).T, maps.mean((2, 3))
        learned = head.features(cells[..., None, None]) @ F.normalize(head.features(other))[0]
        own = cells @ F.normalize(other.mean((2, 3)))[0]
        return 10 * (0.7 * learned / head.features(maps).norm() + 0.3 * own / pooled.norm()) / 20

    maps, cited = torch.rand(1, 16, 4, 5), source[11:]
    evidence = head.evidence(maps, torch.tensor([2]))
    torch.testing.assert_close(evidence.maps[0, 0].flatten(), shares(maps, cited), **AS_STORED)
    on_cited = 10 * head.cited_map(maps.mean((2, 3)), Features.of(cited), evidence.similarity[0, 0].item())
    torch.testing.assert_close(on_cited.flatten(), shares(cited, maps), **AS_STORED)


def test_a_box_lies_on_the_hottest_fifth_and_a_flat_map_has_none():
    maps = torch.ones(1, 2, 7, 9)
    maps[0, 0, 1:4, 5:9] = 3
    maps[0, 1, 1:4, 5:9] = 1.2
    torch.testing.assert_close(hottest_boxes(maps)[0], torch.tensor([[5 / 9, 1 / 7, 1, 4 / 7], [0, 0, 1, 1]]))


def test_a_suspect_is_cited_only_if_its_class_has_nothing_else(head, source):
    head.project(replace(Examples.of(source, LABELS), suspect=torch.isin(torch.arange(12), torch.tensor([3, 9, 11]))))
    assert [image for _, image in head.origins().in_use()] == [0, 1, 2, 4, 5, 6, 7, 8, 10, 11]


def test_a_large_class_keeps_one_image_of_each_kind_and_the_users_own_labels():
    torch.manual_seed(0)
    kinds = torch.arange(400) // 100
    maps = (F.one_hot(kinds, 8) + 0.05 * torch.randn(400, 8))[..., None, None]
    head = ExampleHead(8, 2, ExampleHead.options_type(per_class=5)).eval()
    head.project(replace(Examples.of(maps, torch.zeros(400).long()), of_target=torch.arange(400) == 7))
    kept = head.origins().images[0]
    assert 7 in kept
    assert kinds[kept[kept != 7]].tolist() == [0, 1, 2, 3]


def test_a_new_head_takes_a_state_with_any_number_of_examples(head):
    other, maps = ExampleHead(16, 4, head.options).eval(), torch.rand(3, 16, 4, 5)
    other.load_state_dict(head.state_dict())
    assert torch.equal(other.scores(other(maps)), head.scores(head(maps)))


def test_suspects_are_those_of_a_ridge_regression_fitted_without_them():
    torch.manual_seed(0)
    labels = torch.tensor([0] * 30 + [1] * 12 + [2] * 6)
    features = F.one_hot(labels, 6) + 0.6 * torch.randn(48, 6)
    points, wanted = F.pad(F.normalize(features - features.mean(0)), (0, 1), value=1), F.one_hot(labels).float()
    weighted, expected = points * (16 / labels.bincount())[labels, None], []
    for row, label in enumerate(labels):
        others = torch.arange(48) != row
        gram = weighted[others].T @ points[others] + RIDGE * torch.eye(7)
        scores = points[row] @ torch.linalg.solve(gram, weighted[others].T @ wanted[others])
        expected.append(bool(scores[label] < scores.max() / 2))
    assert any(expected)
    assert suspect_labels(features, labels).tolist() == expected


def test_swapped_labels_are_suspect_and_a_class_of_one_image_is_not():
    torch.manual_seed(0)
    truth = torch.tensor([0] * 20 + [1] * 20 + [3])
    labels = truth.index_put((torch.tensor([2, 25]),), torch.tensor([1, 0]))
    assert suspect_labels(F.one_hot(truth, 8) + 0.1 * torch.randn(41, 8), labels).nonzero()[:, 0].tolist() == [2, 25]
