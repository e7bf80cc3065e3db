"""The loss that makes a class's prototypes different concepts."""

import pytest
import torch

from tcpl_plugin.nn.head import Step
from tcpl_plugin.nn.prototypes import TCPL_PAPER, PrototypeHead, PrototypeOptions, diversity_loss


def test_the_loss_of_equal_orthogonal_and_opposed_filters():
    assert diversity_loss(torch.ones(2, 3, 4)).item() == pytest.approx(1.2**2)
    assert diversity_loss(7 * torch.eye(3)[None]).item() == pytest.approx(0.2**2)
    assert diversity_loss(torch.eye(3)[None] - 1 / 3).item() == 0


def test_a_filter_is_the_gradient_of_a_prototypes_product_with_a_cell():
    head = PrototypeHead(6, 2, PrototypeOptions(channels=4)).eval()
    head.norm.running_var.uniform_(0.1, 3)
    head.norm.weight.data.uniform_(0.1, 3)
    filters = torch.func.jacrev(lambda cell: head.prototypes @ head.norm(head.convolution(cell[None]))[0])
    expected = 5 * diversity_loss(filters(torch.randn(6)))
    torch.testing.assert_close(head.losses(Step())["diversity"], expected)


@pytest.mark.parametrize("side", [1, 3])
def test_it_trains_on_a_small_grid(side):
    head = PrototypeHead(6, 2)
    output = head(torch.rand(4, 6, side, side))
    (output.logits.sum() + sum(head.losses(Step()).values())).backward()
    assert output.features.shape == (4, 256)
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


@pytest.mark.parametrize("options", [{"per_class": 1}, TCPL_PAPER | {"discrimination_weight": 0}])
def test_a_lone_prototype_and_the_paper_do_without(options):
    assert "diversity" not in PrototypeHead(6, 2, PrototypeOptions(**options)).losses(Step())
