"""The prototype head's scores, and what projection promises."""

from itertools import product

import pytest
import torch
from synthetic import CLASSES, COMMITTEE, write_domain
from torch.nn import functional as F

from tcpl_plugin.nn.head import DOMAINS, SOURCE, TARGET, Step
from tcpl_plugin.nn.patches import coarsened
from tcpl_plugin.nn.prototypes import PrototypeHead, PrototypeOptions, assign_images
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.sampling import UNSET


def patch_at(head, maps, size, row, column):
    cells = head.norm(head.convolution(maps[:, row : row + size, column : column + size].flatten(1).T))
    return cells.mean(0) if head.options.pooling == "average" else cells.amax(0)


def test_the_papers_head_equals_a_plain_loop():
    torch.manual_seed(0)
    paper = {"pool_sizes": (1, 2, 3), "pooling": "max", "batch_norm": False, "similarity": "dot", "scale": 1}
    paper["max_overlap"] = 1
    head = PrototypeHead(4, 3, PrototypeOptions(per_class=2, channels=5, learn_weights=True, **paper))
    maps = torch.randn(1, 4, 7, 7)
    patches = [patch_at(head, maps[0], n, r, c) for n in (1, 2, 3) for r in range(8 - n) for c in range(8 - n)]
    activations = [sum(max(b @ p / p.norm() for b in patches) for p in own) for own in head.prototypes]
    expected = [own - 0.5 * (sum(activations) - own) for own in activations]
    torch.testing.assert_close(head(maps).logits[0], torch.stack(expected))


@pytest.mark.parametrize("changes", [{}, {"recipe": "tcpl-paper"}, {"freeze_backbone": True}], ids=str)
def test_each_prototype_is_a_distinct_recorded_patch_of_its_own_class(train, changes):
    out = train(steps=30, head="prototype", **changes)
    run, accepted = StoredRun(out, "cpu"), torch.load(out / "checkpoint.pt")["trainer"]["store"]
    head, places = run.classifier.head, set()
    for label, name in enumerate(CLASSES):
        for unit, prototype in enumerate(head.prototypes[label]):
            domain, image = int(head.origin_domains[label, unit]), int(head.origin_images[label, unit])
            path, place = run.store.original(domain, image), head.origin_places[label, unit].tolist()
            if domain == TARGET:
                assert accepted["accepted"][image]
                assert accepted["answers"][image] == label
            else:
                assert path.parent.name == name
            assert path.parents[1] == getattr(run.config(), DOMAINS[domain])
            maps = run.classifier.backbone(run.views([path]).clean(torch.tensor([0])))[0]
            assert F.cosine_similarity(patch_at(head, maps, *place), prototype, dim=0) > 0.999
            places.add((path, *place))
    assert len(places) == head.in_use.numel() or head.options.projection == "nearest"  # as published, two may coincide


def test_only_on_request_are_prototypes_patches_of_the_target(trained, train):
    assert StoredRun(trained("prototype")).head.origin_domains.unique().tolist() == [SOURCE]
    guessing = train(steps=60, recipe="tcpl-balanced", **COMMITTEE, **{"optimizer.lr": 5e-3})
    assert StoredRun(guessing).head.origin_domains.unique().tolist() == [SOURCE, TARGET]


def test_a_classs_prototypes_take_their_best_places_that_are_still_free():
    torch.manual_seed(0)
    head, maps = PrototypeHead(4, 2, PrototypeOptions(batch_norm=False)), torch.randn(1, 4, 7, 7)
    head.prototypes.data[:] = head.prototypes.data[:, :1]  # so that all three want one place
    windows = {
        (n, r, c): set(product(range(r, r + n), range(c, c + n)))
        for n in (2, 3)
        for r, c in product(range(8 - n), repeat=2)
    }
    found, taken = head.evidence(maps, torch.tensor([1])), []
    for unit in range(3):
        free = [at for at, cells in windows.items() if all(len(cells & t) <= 0.25 * len(cells | t) for t in taken)]
        cosines = {
            at: F.cosine_similarity(patch_at(head, maps[0], *at), head.prototypes[1, unit], dim=0) for at in free
        }
        size, row, column = best = max(cosines, key=cosines.get)
        taken.append(windows[best])
        torch.testing.assert_close(found.similarity[0, unit], cosines[best])
        torch.testing.assert_close(found.boxes[0, unit], torch.tensor([column, row, column + size, row + size]) / 7)
    torch.testing.assert_close(head.scores(head(maps))[0, 1], (found.similarity * found.weight).sum())


def test_a_fine_grid_is_averaged_down():
    maps = torch.randn(2, 3, 37, 23, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(coarsened(maps, 8), F.adaptive_avg_pool2d(maps, 8))


def test_two_prototypes_that_want_one_image_get_the_best_pair():
    best_match = torch.tensor([[0.9, 0.8], [0.85, 0.1], [0.2, 0.3]])
    assert assign_images(best_match, torch.zeros(3, dtype=torch.long)) == {0: [1], 1: [0]}


def test_a_class_with_few_images_uses_them_all():
    assigned = assign_images(torch.tensor([[0.9] * 4, [0.8] * 4, [-0.9] * 4]), torch.zeros(3, dtype=torch.long))
    assert [len(assigned[image]) for image in range(3)] == [2, 1, 1]


def test_a_class_with_fewer_patches_than_prototypes_uses_only_as_many(train, tmp_path):
    source = write_domain(tmp_path / "few", seed=3, counts=[1, 8, 8])
    run = train(source=source, head="prototype", image_size=8, pseudo_labels=False, **{"prototype.per_class": 6})
    assert (StoredRun(run).classifier.head.origin_images != UNSET).sum(1).tolist() == [4, 6, 6]


def test_the_backward_pass_keeps_no_batch_by_patches_by_prototypes_tensor():
    head, kept = PrototypeHead(8, 50, PrototypeOptions(channels=8)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        head.scores(head(torch.randn(4, 8, 7, 7)))
    assert max(kept) <= 4 * 500 * 2 < 4 * 61 * 500


@pytest.mark.parametrize(("side", "terms"), [(1, set()), (2, {"diversity"})])
def test_prototypes_are_pushed_apart_only_where_an_image_has_parts(side, terms):
    head = PrototypeHead(4, 3)
    step = Step(head(torch.randn(6, 4, side, side)), torch.arange(6) % 3)
    assert set(head.losses(step)) == terms
