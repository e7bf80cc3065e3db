"""Explanations add up, point at the right place, and can be audited and acted on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import contents, differing, read_json
from torch import nn

from tcpl_plugin import TcplError, load
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.inspection import file_digest
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.evaluation import explanations as faithfulness
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.head import EvidenceHead
from tcpl_plugin.nn.prototypes import PrototypeHead, PrototypeOptions
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.audit import audit
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.records import EvidenceStore
from tcpl_plugin.training.classifier import Classifier, ModelCard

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
        others = 0.1 * (crossing * stored.head(stored.classifier.encode(images)).detail).sum((1, 2))
    for item, score, from_other_classes in zip(explained, scores.tolist(), others.tolist(), strict=True):
        assert item["score"] == pytest.approx(score, abs=1e-4)
        assert sum(term["similarity"] * term["weight"] for term in item["evidence"]) == pytest.approx(
            score - from_other_classes, abs=1e-4
        )
        assert item["rest"] == pytest.approx(from_other_classes, abs=1e-4)
        assert len(item["evidence"]) == count
        assert all(term["labelled"] == (term["domain"] == "source") for term in item["evidence"])
        assert all((tmp_path / term["image"]).is_file() for term in item["evidence"])
    if head in ("examples", "memory"):
        for term in load(run).explain(predicted[0].path)[0].evidence:
            assert (term.map.sum(), term.picture.map.sum()) == pytest.approx([term.contribution] * 2, abs=1e-4)
    assert np.load(tmp_path / "maps.npz")["23"].shape == (count, 4, 4)


def test_the_memory_shows_source_images_of_the_class_and_its_two_weakest(trained, target):
    for explanation in load(trained("memory")).explain(target):
        assert {term.origin.parent.name for term in explanation.evidence + explanation.weakest} == {explanation.label}
        assert len(explanation.weakest) == 2
        assert explanation.weakest[-1].contribution <= explanation.evidence[-1].contribution + 1e-6


def test_a_linear_head_says_that_it_cannot_explain(refused, trained, target, tmp_path):
    assert "--head examples" in refused("explain", trained("linear"), target, "--out", tmp_path)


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
        options = PrototypeOptions(per_class=1, channels=3, pool_sizes=(size,), batch_norm=False, scale=2)
        head = PrototypeHead(3, 2, options).requires_grad_(False)
        head.convolution.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
        head.prototypes.copy_(torch.eye(3)[[0, 2], None])
        head.origin_images.zero_(), head.origin_domains.zero_()
        self.classifier, self.store = Classifier(nn.AvgPool2d(stride), head).eval(), EvidenceStore(folder)
        self.store.write(head, [[(self.path, NO_SCALE)]])
        self.views = ImageViews([self.path], self.preprocessing, AugmentOptions(), torch.device("cpu"))

    def term(self):
        classes = Classes(["red", "blue"], {})
        unused = {"backbone": "", "head": "", "head_options": {}, "scales": {}}
        card = ModelCard(classes=classes, preprocessing=self.preprocessing, **unused)
        explainer = Explainer(self.classifier, card, self.store)
        return explainer.explain(read_domain(self.path), (self.classifier, self.views))[0].evidence[0]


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


def probe_of(planted, count):
    pixels = planted.preprocessing.centre(planted.views.pixels[torch.zeros(count, dtype=torch.long)])
    generator = torch.Generator().manual_seed(0)
    return faithfulness.Probe(planted.classifier, planted.preprocessing.normalise, pixels, generator)


def test_deleting_a_planted_patch_costs_the_score_unless_the_map_points_elsewhere(tmp_path):
    probe = probe_of(Planted(tmp_path, 2, (8, 8), [(5, 2)]), 9)
    found = probe.deletion()
    assert found["hottest"].tolist() == pytest.approx([2 * (1 - 3**-0.5)] * 9, abs=0.01)  # red has turned grey
    assert found["hottest_costs_more"].sum() >= 7  # the shape may land on the patch again
    probe.evidence = probe.evidence._replace(maps=probe.evidence.maps.flip(2, 3))
    assert not probe.deletion()["hottest_costs_more"].any()


def test_a_map_that_moves_is_not_stable_though_its_picture_is_the_same(tmp_path, monkeypatch):
    probe = probe_of(Planted(tmp_path, 2, (8, 8), [(5, 2)]), 1)
    monkeypatch.setitem(faithfulness.PERTURBATIONS, "flip", lambda pixels, _: pixels.flip(2, 3))
    moved = probe.stability("flip")
    assert moved["same_answer"] & moved["same_pictures"]
    assert moved["map_correlation"] < 0 < 0.95 < probe.stability("noise")["map_correlation"]


def test_the_share_of_peers_that_are_nearer_than_a_cited_picture():
    peers = torch.tensor([[1.0, 0], [2, 2], [0, 1], [-1, 0]])
    assert faithfulness.share_nearer(torch.tensor([[3.0, 0]] * 4), peers, peers).tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("head", EXPLAINING)
def test_audit(tcpl, trained, target, head):
    found = json.loads(tcpl("audit", trained(head), target, "--second-backbone", "none").out)
    assert list(found["stability"]) == ["noise", "blur", "colour_shift", "jpeg", "worst"]
    assert found["shown_share"] == pytest.approx(found["labelled_share"]) == 1
    assert found["verdicts"]["shown_share"].startswith("Good: the three pictures that are shown carry 100%")
    assert found["nearness"]["second"] is None
    assert found["swap"]["same_answer"] > 0.8
    assert found["deletion"] is not None
    if head == "examples":
        assert found["nearness"]["own"] < 0.25  # the three nearest of eight have an eighth before them
        assert found["different_pictures"] > 9


def test_the_audit_finds_fault_with_pictures_that_are_not_the_nearest(trained, target, monkeypatch):
    run = StoredRun(trained("examples"), "cpu")
    monkeypatch.setattr("tcpl_plugin.runs.audit.starting_backbone", lambda *_: run.classifier.backbone)
    monkeypatch.setattr("tcpl_plugin.runs.audit.preprocessing_of", lambda *_: run.card.preprocessing)
    run.head.own_keys.neg_()
    found = audit(run, target, second_backbone="resnet18")
    assert found["nearness"]["own"] == pytest.approx(found["nearness"]["second"], abs=0.03)
    assert found["nearness"]["own"] > 0.6
    assert all(found["verdicts"][f"nearness.{judge}"].startswith("Weak") for judge in ("own", "second"))


def test_the_audit_finds_fault_with_pictures_that_are_guesses_or_could_be_any(trained, target):
    run = StoredRun(trained("prototype"), "cpu")
    run.head.origin_domains[:, 0] = 1
    probe = faithfulness.Probe(run.classifier, torch.Tensor.float, torch.rand(4, 3, 16, 16), torch.Generator())
    assert probe.labelled().float().mean() == pytest.approx(2 / 3)
    run = StoredRun(trained("examples"), "cpu")
    for keys in (run.head.own_keys, run.head.learned_keys):
        keys[run.head.rows] = keys[run.head.rows[:, :1]]
    found = audit(run, target, 4, second_backbone=None)
    assert found["swap"] == pytest.approx({"same_answer": 1, "score_lost": 0}, abs=1e-5)
    assert found["verdicts"]["swap.score_lost"].startswith("Weak")


@pytest.mark.parametrize("head", EXPLAINING)
def test_pruning_makes_a_new_run_and_leaves_the_old_untouched(tcpl, trained, target, tmp_path, head):
    before = contents(trained(head))
    (explanation,) = load(trained(head)).explain(target / "mug" / "2-0.png")
    unwanted = explanation.evidence[0]
    flags = ["--images", unwanted.origin, "--units", "back_pack:0", "--out", tmp_path]
    change = json.loads(tcpl("prune", trained(head), *flags).out)
    assert {f"mug:{unwanted.unit}", "back_pack:0"} <= set(change["removed"])
    assert change["accuracy_after"] == load(tmp_path).evaluate(target)["accuracy"]
    assert contents(trained(head)) == before
    for explanation in load(tmp_path).explain(target):
        assert unwanted.origin not in [term.origin for term in explanation.evidence + explanation.weakest]
        assert explanation.rest == pytest.approx(0, abs=1e-4)
    assert not (tmp_path / "evidence" / unwanted.picture.file.name).exists()


def test_pruning_a_fraction_takes_the_least_used_of_each_class(tcpl, trained, tmp_path):
    before = StoredRun(trained("examples")).units_in_use().sum(1)
    assert json.loads(tcpl("prune", trained("examples"), "--fraction", 0.3, "--out", tmp_path).out)["removed"]
    assert torch.equal(StoredRun(tmp_path).units_in_use().sum(1), before - (0.3 * before).long())
    pictures = list((tmp_path / "evidence").glob("*.jpg"))
    assert read_json(tmp_path / "metrics.json")["images_held"] == len(pictures) < before.sum()


@pytest.mark.parametrize("head", EXPLAINING)
def test_a_pruned_image_stays_out_of_later_runs_though_the_source_moves(tcpl, trained, train, source, tmp_path, head):
    def held(run):
        return {Path(path).name for path in read_json(run / "evidence" / "paths.json").values()}

    name = min(name for name in held(trained(head)) if name.startswith("2-"))
    assert tcpl("prune", trained(head), "--images", f"mug/{name}", "--out", tmp_path / "pruned").status == 0
    later = train(from_run=tmp_path / "pruned", source=shutil.copytree(source, tmp_path / "moved"))
    assert name not in held(later) | held(train(from_run=later, source=source))
    if head != "prototype":
        assert len(held(later)) == 23


def test_a_pruned_picture_of_the_target_stays_out(tcpl, trained, train, target, tmp_path):
    def guesses(run):
        return [path for path in read_json(run / "evidence" / "paths.json").values() if str(target) in path]

    settings = {"prototype.guessed_evidence": True, "prototype.target_weight": 5, "prototype.per_class": 9}
    first = train(head="prototype", weights=trained("prototype"), **settings)
    assert tcpl("prune", first, "--images", guesses(first)[0], "--out", tmp_path).status == 0
    assert set() < set(guesses(train(from_run=tmp_path))) <= set(map(str, target.glob("*/*"))) - {guesses(first)[0]}


@pytest.mark.parametrize("head", ["examples", "prototype"])
def test_a_wrong_label_is_listed_never_cited_and_can_be_pruned(tcpl, trained, train, source, tmp_path, head):
    mixed = shutil.copytree(source, tmp_path / "mixed")
    stray = (mixed / "mug" / "2-0.png").rename(mixed / "back_pack" / "stray.png")
    run = train(
        source=mixed, weights=trained("examples"), freeze_backbone=True, head=head, **{"prototype.per_class": 9}
    )
    assert read_json(run / "metrics.json")["suspect_labels"] == [str(stray)]
    assert set(read_json(run / "evidence" / "paths.json").values()) == set(map(str, mixed.glob("*/*"))) - {str(stray)}
    assert tcpl("prune", run, "--images", stray, "--out", tmp_path / "pruned").status == 0
    assert StoredRun(tmp_path / "pruned").target_record.pruned == [str(stray), file_digest(stray)[:16]]
    assert read_json(tmp_path / "pruned" / "metrics.json")["suspect_labels"] == []


def test_a_pruned_label_reaches_no_later_labeler_or_list(tcpl, trained, train, source, tmp_path):
    mixed = shutil.copytree(source, tmp_path / "mixed")
    stray = (mixed / "mug" / "2-0.png").rename(mixed / "back_pack" / "stray.png")
    run = train(source=mixed, weights=trained("examples"), freeze_backbone=True)
    assert tcpl("prune", run, "--images", stray, "--out", tmp_path / "pruned").status == 0
    moved = mixed.rename(tmp_path / "moved")
    later = train(from_run=tmp_path / "pruned", source=moved, report=True)
    metrics = read_json(later / "metrics.json")
    assert (metrics["suspect_labels"], metrics["pruned_from_source"]) == ([], 1)
    assert "pruned images left out" in (later / "report" / "index.html").read_text(encoding="utf-8")
    assert tcpl("select", later, "--fraction", 1, "--out", tmp_path / "chosen.csv").status == 0
    assert "stray" not in (tmp_path / "chosen.csv").read_text(encoding="utf-8")
    (moved / "back_pack" / "stray.png").unlink()
    assert differing(train(from_run=tmp_path / "pruned", source=moved), later) == []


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
