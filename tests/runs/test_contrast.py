"""Each cell's share of a slot's similarity, and of the margin over the runner-up."""

from itertools import permutations

import numpy as np
import pytest
import torch
from synthetic import read_json
from torch.nn import functional as F

from tcpl_plugin import load
from tcpl_plugin.evaluation.explanations import contrast_maps, shares_of_maximum
from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import Examples
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.nn.prototypes import TCPL_PAPER, PrototypeHead, PrototypeOptions
from tcpl_plugin.utils.features import Features

HEADS = {
    "examples": lambda: ExampleHead(8, 3),
    "memory": lambda: MemoryHead(8, 3),
    "prototype": lambda: PrototypeHead(8, 3),
    "tcpl-paper": lambda: PrototypeHead(8, 3, PrototypeOptions(**TCPL_PAPER)),
}


def projected(name, grid):
    torch.manual_seed(0)
    head, maps = HEADS[name](), torch.rand(12, 8, *grid)
    head(maps)  # moves batch norm's statistics
    head.eval().project(Examples.of(maps, torch.arange(12) % 3))
    return head.requires_grad_(False), Features.of(torch.rand(4, 8, *grid))


def test_shares_of_a_maximum_are_the_mean_gain_over_all_orders():
    values, gains = [0.9, -0.2, 0.5, 0.5], np.zeros(4)
    for order in permutations(range(4)):
        gains[list(order)] += np.diff(np.maximum.accumulate([values[n] for n in order]), prepend=0)
    np.testing.assert_allclose(shares_of_maximum(torch.tensor(values)), gains / 24, atol=1e-6)


@pytest.mark.parametrize("grid", [(1, 1), (3, 3), (7, 5), (14, 14)])
@pytest.mark.parametrize("name", HEADS)
def test_the_contrast_adds_up_to_the_margin_even_against_a_class_with_no_evidence(name, grid):
    head, encoded = projected(name, grid)
    classes, rivals = torch.tensor([[0, 0, 1, 2], [1, 2, 0, 1]])
    head.remove((torch.arange(3) == 2)[:, None].expand_as(head.origins().images))
    scores = head.scores(head(encoded))
    margins = scores[range(4), classes] - scores[range(4), rivals]
    torch.testing.assert_close(contrast_maps(head, encoded, classes, rivals).sum((1, 2)), margins, atol=1e-5, rtol=0)


def test_the_contrast_lies_on_each_class_s_own_cell():
    head = PrototypeHead(3, 2, PrototypeOptions(per_class=1, channels=3, pool_sizes=(1,), batch_norm=False, scale=1))
    head.convolution.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    head.prototypes.data = torch.eye(3)[:2, None]
    cells = torch.tensor([0.0, 0, 1]).repeat(3, 4, 1)
    cells[0, 3], cells[2, 1] = torch.tensor([1.0, 0, 0]), torch.tensor([0, 3.0, 4])
    expected = torch.zeros(1, 3, 4)
    expected[0, 0, 3], expected[0, 2, 1] = 1, -0.6
    found = contrast_maps(head, Features.of(cells.permute(2, 0, 1)[None]), torch.tensor([0]), torch.tensor([1]))
    torch.testing.assert_close(found, expected)


def test_a_slot_s_map_is_each_cell_times_the_gradient_with_the_length_held():
    head, encoded = projected("memory", (3, 4))
    evidence = head.evidence(encoded, torch.zeros(4, dtype=torch.long))
    maps = encoded.maps.clone().requires_grad_()
    features = head.features(maps)
    cosines = F.cosine_similarity(features, head.bank.keys[0, evidence.units[:, 0]])
    lengths = features.norm(dim=1)
    (cosines * lengths / lengths.detach() / 2 * evidence.weight[:, 0]).sum().backward()
    difference = evidence.maps[:, 0] - (maps * maps.grad).sum(1).detach()
    assert difference.std((1, 2)).max() < 1e-6 < evidence.maps[:, 0].std((1, 2)).min() / 100
    torch.testing.assert_close(evidence.maps.sum((2, 3)), evidence.contributions, atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["examples", "prototype", "memory"])
def test_python_and_json_give_the_contrast(trained, target, tmp_path, head):
    items = load(trained(head)).explain(target / "mug", out=tmp_path)
    for item, record in zip(items, read_json(tmp_path / "explanations.json"), strict=True):
        contrast, margin = record["contrast"], record["score"] - record["runner_up"]["score"]
        assert [item.contrast.map.sum(), np.sum(contrast["map"]), contrast["margin"]] == pytest.approx(
            [margin] * 3, abs=1e-5
        )
        assert contrast["best"] == record["evidence"][0]
        assert item.contrast.runner_up_best.origin.parent.name == item.runner_up
