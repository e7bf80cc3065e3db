"""The nearest-examples head, against values worked out another way."""

import pytest
import torch
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.nn import ExampleHead, Examples, Features

LABELS = torch.tensor([0] * 9 + [1] * 2 + [2])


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
    maps, centre = torch.rand(6, 16, 4, 5), source.mean((0, 2, 3))
    own = F.cosine_similarity(maps.mean((2, 3))[:, None] - centre, source.mean((2, 3)) - centre, dim=2)
    similarity = 0.3 * own + 0.7 * F.cosine_similarity(head.features(maps)[:, None], head.features(source), dim=2)
    nearest = own[:, :9].topk(3).indices
    means = [similarity.gather(1, nearest).mean(1), similarity[:, 9:11].mean(1), similarity[:, 11], -torch.ones(6)]
    torch.testing.assert_close(head.scores(head(maps)), 10 * torch.stack(means, 1))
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
        own = (cells - head.centre) @ F.normalize(other.mean((2, 3)) - head.centre)[0]
        return 10 * (0.7 * learned / head.features(maps).norm() + 0.3 * own / (pooled - head.centre).norm()) / 20

    maps, cited = torch.rand(1, 16, 4, 5), source[11:]
    evidence = head.evidence(maps, torch.tensor([2]))
    torch.testing.assert_close(evidence.maps[0, 0].flatten(), shares(maps, cited))
    on_cited = head.cited_maps(maps.mean((2, 3)), Features.of(cited), evidence.similarity[:, 0], evidence.weight[:, 0])
    torch.testing.assert_close(on_cited.flatten(), shares(cited, maps))
