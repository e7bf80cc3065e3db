"""Explanations add up, point at the right place, and can be audited and acted on."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import contents, read_json
from torch import nn

from tcpl_plugin import TcplError, load
from tcpl_plugin.data.augment import AugmentOptions
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.evaluation import faithfulness
from tcpl_plugin.evaluation.neighbours import Neighbours, own_class_share
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.evidence import Evidence, EvidenceHead
from tcpl_plugin.heads.prototype import PrototypeHead, PrototypeOptions
from tcpl_plugin.runs.audit import audit
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.classifier import Classifier

EXPLAINING = [name for name, kind in HEADS.items() if issubclass(kind, EvidenceHead)]


@pytest.mark.parametrize("head", [*EXPLAINING, "tcpl-paper"])
def test_the_evidence_adds_up_to_the_score_that_predict_used(tcpl, trained, train, target, tmp_path, head):
    run = trained(head) if head in HEADS else train(recipe=head)
    assert tcpl("explain", run, target, "--out", tmp_path).status == 0
    explained, predicted, stored = read_json(tmp_path / "explanations.json"), load(run).predict(target), StoredRun(run)
    assert [(item["path"], item["label"]) for item in explained] == [(str(p.path), p.label) for p in predicted]
    images, count = stored.views([p.path for p in predicted]).clean(torch.arange(24)), 3 if head in HEADS else 10
    (scores, winners), others = stored.classifier(images).max(1), torch.zeros(24)
    if head not in HEADS:
        crossing = stored.head.weights[winners] * (torch.arange(3) != winners[:, None])[..., None]
        others = (crossing * stored.head.matches(stored.classifier.encode(images)).similarity).sum((1, 2))
    for item, score, from_other_classes in zip(explained, scores.tolist(), others.tolist(), strict=True):
        assert item["score"] == pytest.approx(score, abs=1e-4)
        assert sum(term["similarity"] * term["weight"] for term in item["evidence"]) == pytest.approx(
            score - from_other_classes, abs=1e-4
        )
        assert item["rest"] == pytest.approx(from_other_classes, abs=1e-4)
        assert len(item["evidence"]) == count
        assert all(term["labelled"] == (term["domain"] == "source") for term in item["evidence"])
        assert all((tmp_path / term["image"]).is_file() for term in item["evidence"])
    if head != "memory":
        assert np.load(tmp_path / "maps.npz")["23"].shape == (count, 4, 4)


def test_the_memory_shows_source_images_of_the_class_and_its_two_weakest(trained, target):
    for explanation in load(trained("memory")).explain(target):
        assert {term.origin.parent.name for term in explanation.evidence + explanation.weakest} == {explanation.label}
        assert len(explanation.weakest) == 2
        assert explanation.weakest[-1].contribution <= explanation.evidence[-1].contribution + 1e-6


def test_a_linear_head_says_that_it_cannot_explain(refused, trained, target, tmp_path):
    assert "--head prototype" in refused("explain", trained("linear"), target, "--out", tmp_path)


def test_an_explanation_shows_itself_and_saves_as_a_figure(trained, target, tmp_path):
    (explanation,) = load(trained("prototype")).explain(target / "mug" / "2-0.png")
    explanation.save(tmp_path / "figure.pdf")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert explanation._repr_png_().startswith(b"\x89PNG")


class Planted:
    """Cells are mean colours and the prototypes are pure red and pure blue, so the right box is known exactly.

    The model sees the central 8 × 8 of a picture's 10 × 10 cells.
    """

    preprocessing = Preprocessing(80, 64, [0] * 3, [1] * 3)

    def __init__(self, folder, size, cell, corners, stride=8):
        pixels = np.full((10 * cell[1], 10 * cell[0], 3), (0, 255, 0), dtype=np.uint8)
        self.boxes = [(x * cell[0], y * cell[1], (x + size) * cell[0], (y + size) * cell[1]) for x, y in corners]
        for left, top, right, bottom in self.boxes:
            pixels[top:bottom, left:right] = (255, 0, 0)
        self.path = folder / "planted.png"
        Image.fromarray(pixels).save(self.path)
        options = PrototypeOptions(
            per_class=1, channels=3, pool_sizes=(size,), batch_norm=False, teacher=False, scale=2
        )
        head = PrototypeHead(3, 2, options).requires_grad_(False)
        head.convolution.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
        head.prototypes.copy_(torch.eye(3)[[0, 2], None])
        head.origin_images.zero_(), head.origin_domains.zero_()
        self.classifier, self.store = Classifier(nn.AvgPool2d(stride), head).eval(), EvidenceStore(folder)
        self.store.write(head, [[(self.path, NO_SCALE)]])
        self.views = ImageViews([self.path], self.preprocessing, AugmentOptions(), torch.device("cpu"))

    def term(self):
        classes = Classes(["red", "blue"], {})
        card = ModelCard(classes=classes, preprocessing=self.preprocessing, backbone="", head="", head_options={})
        explainer = Explainer(self.classifier, card, self.store)
        maps = self.classifier.encode(self.views.clean(torch.tensor([0])))
        return explainer.explain([self.path], maps)[0].evidence[0]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("cell", [(8, 8), (30, 11), (9, 40)], ids=["square", "wide", "tall"])
@pytest.mark.parametrize("stride", [8, 4], ids=["coarse map", "fine map"])
def test_the_box_lies_on_a_planted_patch_in_the_originals_pixels(tmp_path, size, cell, stride):
    planted = Planted(tmp_path, size, cell, [(5, 2)], stride)
    term = planted.term()
    assert term.box == planted.boxes[0]
    row, column = np.unravel_index(term.map.argmax(), term.map.shape)
    assert 1 <= row < 1 + size
    assert 4 <= column < 4 + size


@pytest.mark.parametrize("size", [1, 2, 3])
def test_with_tied_maxima_the_box_lies_on_one_of_them(tmp_path, size):
    planted = Planted(tmp_path, size, (8, 8), [(1, 1), (6, 6)])
    assert planted.term().box in planted.boxes


def test_deleting_a_planted_patch_costs_the_score_and_deleting_elsewhere_does_not(tmp_path):
    planted = Planted(tmp_path, 1, (8, 8), [(5, 2)])
    pixels = planted.preprocessing.centre(planted.views.pixels[torch.zeros(9, dtype=torch.long)])
    probe = faithfulness.Probe(
        planted.classifier, planted.preprocessing.normalise, pixels, torch.Generator().manual_seed(0)
    )
    shown, random = probe.deletion()
    assert shown.flatten().tolist() == pytest.approx([2 * (1 - 3**-0.5)] * 9)  # red has turned grey
    assert random.median() == 0
    assert probe.box_movement()["box_overlap"].tolist() == [1] * 9


def test_evidence_that_moves_is_not_stable_though_its_prototype_is_the_same(tmp_path, monkeypatch):
    planted = Planted(tmp_path, 2, (8, 8), [(5, 2)])
    pixels = planted.preprocessing.centre(planted.views.pixels[torch.tensor([0])])
    probe = faithfulness.Probe(planted.classifier, planted.preprocessing.normalise, pixels, torch.Generator())
    monkeypatch.setitem(faithfulness.PERTURBATIONS, "shift", lambda pixels, _: pixels.roll(8, -1))
    moved = {name: float(value) for name, value in probe.stability("shift").items()}
    assert moved == pytest.approx({"same_answer": 1, "same_evidence": 1, "same_place": 0, "box_overlap": 1 / 3})
    assert probe.stability("noise")["same_place"].all()


def test_the_shown_share_counts_what_is_left_out_whatever_its_sign():
    evidence = Evidence(torch.arange(4).expand(2, 4), torch.tensor([1.0, 4, 3, 2]).expand(2, 4), torch.ones(2, 4))
    assert faithfulness.shown_share(evidence, torch.tensor([10.0, 5])).tolist() == pytest.approx([9 / 10, 9 / 15])


def test_purity_redundancy_and_overlap():
    nearest = Neighbours(torch.tensor([[[0], [0]], [[1], [2]], [[2], [1]]]), torch.ones(3, 2, 1), None)
    assert own_class_share(nearest, torch.tensor([0, 1, 0, 0, 1])).flatten().tolist() == pytest.approx([2 / 3, 0])
    first, other = torch.randn(2, 50)
    similarities = torch.stack([first, other, 2 * first + 1], 1)[:, None]
    assert faithfulness.redundant_units(similarities, torch.ones(1, 3)).tolist() == [[False, False, True]]
    assert faithfulness.box_overlap(torch.tensor([0.0, 0, 2, 2]), torch.tensor([1.0, 1, 3, 3])) == pytest.approx(1 / 7)


@pytest.mark.parametrize("head", EXPLAINING)
def test_audit(tcpl, trained, target, head):
    found = json.loads(tcpl("audit", trained(head), target).out)
    assert found["deletion"]["shown"][-1] > found["deletion"]["random"][-1]
    assert list(found["stability"]) == ["noise", "blur", "colour_shift", "jpeg"]
    assert found["class_purity"] > 0.8 < found["cross_domain_consistency"]["share"]
    assert found["evidence_for_90_percent"] == 3
    assert found["median_box_area"] == (0.25 if head == "prototype" else None)
    assert found["shown_share"] == pytest.approx(found["labelled_share"]) == 1
    assert list(found)[-1] == "verdicts"
    assert found["verdicts"]["shown_share"].startswith("Good: the pictures that are shown carry 100%")
    if head == "prototype":
        assert 0 <= found["overlap_of_boxes"] <= 0.25
        assert found["verdicts"]["median_box_area"].startswith("Weak: the median box covers 25%")


def test_the_audit_finds_fault_with_guessed_evidence_that_points_at_one_place(trained, target):
    run = StoredRun(trained("prototype"), "cpu")
    run.head.origin_domains[:, 0], run.head.options = 1, run.head.options.model_copy(update={"max_overlap": 1})
    run.head.prototypes.data[:] = run.head.prototypes[:, :1].clone()
    found = audit(run, target, sample=4)
    assert (found["labelled_share"], found["overlap_of_boxes"]) == pytest.approx((2 / 3, 1))
    assert all(found["verdicts"][name].startswith("Weak") for name in ("labelled_share", "overlap_of_boxes"))


@pytest.mark.parametrize("head", EXPLAINING)
def test_pruning_makes_a_new_run_and_leaves_the_old_untouched(tcpl, trained, target, tmp_path, head):
    before = contents(trained(head))
    (explanation,) = load(trained(head)).explain(target / "mug" / "2-0.png")
    unwanted = explanation.evidence[0]
    flags = ["--images", unwanted.origin, "--units", "back_pack:0", "--flagged", "--out", tmp_path]
    change = json.loads(tcpl("prune", trained(head), *flags).out)
    assert {f"mug:{unwanted.unit}", "back_pack:0"} <= set(change["removed"])
    assert change["accuracy_after"] == load(tmp_path).evaluate(target)["accuracy"]
    assert contents(trained(head)) == before
    for explanation in load(tmp_path).explain(target):
        assert unwanted.origin not in [term.origin for term in explanation.evidence + explanation.weakest]
        assert explanation.rest == pytest.approx(0, abs=1e-4)
    assert not (tmp_path / "evidence" / unwanted.picture.file.name).exists()


def test_pruning_a_fraction_takes_it_from_each_class(tcpl, trained, tmp_path):
    said = tcpl("prune", trained("prototype"), "--fraction", 0.5, "--out", tmp_path).out
    assert "the weights of those that remain rise, by up to 1.50 times" in said
    assert StoredRun(tmp_path).units_in_use().sum(1).tolist() == [2, 2, 2]


def test_a_prototype_of_the_wrong_class_is_flagged(trained, target):

    run = StoredRun(trained("prototype"), "cpu")
    run.classifier.head.prototypes[0, 1] = run.classifier.head.prototypes[2, 0]
    found = audit(run, target, sample=2)
    assert "back_pack:1" in found["flagged"]
    assert "back_pack:1" in found["cross_domain_consistency"]["inconsistent"]
    assert "mug:0" not in found["flagged"]


def test_explaining_again_replaces_only_its_own_files(trained, target, tmp_path):
    model, mine = load(trained("prototype")), [tmp_path / "images" / "0.jpg", tmp_path / "index-old.html"]
    mine[0].parent.mkdir()
    Image.open(target / "mug" / "2-0.png").save(mine[0])
    mine[1].write_text("mine")
    before = [file.read_bytes() for file in mine]
    for _ in range(2):
        assert [item.path for item in model.explain(tmp_path, out=tmp_path)] == mine[:1]
    assert [file.read_bytes() for file in mine] == before
    picture = tmp_path / read_json(tmp_path / "explanations.json")[0]["evidence"][0]["image"]
    with pytest.raises(TcplError, match="would be replaced"):
        model.explain(picture, out=tmp_path)


@pytest.mark.parametrize("name", ["index.html", "explanations.json", "maps.npz"])
def test_explaining_does_not_replace_other_peoples_files(refused, trained, target, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"{name} would be replaced" in refused("explain", trained("prototype"), target, "--out", tmp_path)
