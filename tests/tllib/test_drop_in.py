"""The drop-in classifiers against tllib's contract, in a loop like its own. None of this needs tllib."""

import copy
import io
import pickle
import sys
from pathlib import Path

import pytest
import timm
import torch
from loops import AUTO, COMMITTEE, TRANSFORM, Loop, build, register_own_parts
from safetensors.torch import load_file
from synthetic import CLASSES, differing, write_domain
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin import TcplError, load
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.views import StreamedPixels
from tcpl_plugin.labelers import proposal as proposals
from tcpl_plugin.labelers.proposal import LABELERS, propose
from tcpl_plugin.nn.registry import HEADS as REGISTERED_HEADS
from tcpl_plugin.training import labelling

HEADS = ["DropInClassifier", "PrototypeClassifier", "MemoryBankClassifier"]
KINDS = HEADS + [name.replace("Classifier", "MDDClassifier") for name in HEADS]
EMAS = ModelEmaV2, ModelEmaV3
STORED = Path(__file__).parents[1] / "stored"
STORED_STATES = {
    "format-1": STORED / "format-1" / "drop-ins.safetensors",
    "format-2": Path(__file__).with_name("drop-ins-2.safetensors"),
    "format-3": STORED / "format-3" / "drop-ins.safetensors",
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(kind):
    classifier, images = build(kind, pool_layer=None), torch.randn(4, 3, 16, 16)
    groups = classifier.get_parameters()
    assert [group["lr"] for group in groups] == [0.1, 1]
    assert [group["lr"] for group in build(kind, finetune=False).get_parameters(base_lr=2)] == [2, 2]
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, classifier.parameters()))

    logits, second = classifier(images)
    assert (logits.shape, second.shape) == ((4, 3), (4, 3 if "MDD" in kind else classifier.features_dim))
    twin = build(kind).eval()
    parts = [twin.backbone, twin.bottleneck] if "MDD" in kind else [twin.backbone, twin.pool_layer, twin.bottleneck]
    assert torch.equal(nn.Sequential(*parts)(images), twin.head.embedding(twin.backbone(images)))
    if "MDD" in kind:
        classifier.step()
        assert classifier.state_dict()["adversary.reversal.steps"] == 1


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
def test_one_added_line_gives_a_model_that_is_tied_to_its_images_and_can_be_stored(kind, source, tmp_path):
    target = write_domain(tmp_path, seed=1)  # unshifted: fifty steps from scratch are too few to adapt reliably
    settings = {"steps": 50, "labeler": None if "MDD" in kind else AUTO}
    loop = Loop(build(kind, finetune=False), source, target, **settings).run()
    scores = loop.scores()
    assert (scores.argmax(1) == torch.arange(3).repeat_interleave(8)).float().mean() >= 0.9
    assert ((loop.classifier.head.origins().images >= 0).sum(1) >= 3).all()
    twin = build(kind).eval()
    assert not torch.allclose(twin(loop.target_images), scores)
    twin.load_state_dict(through_a_file(loop.classifier.state_dict()))
    assert torch.equal(twin(loop.target_images), scores)


def test_a_loop_that_ignores_our_losses_gets_them_at_weight_one(source, target):
    gradients = []
    for weight in (0, 1, 2):
        loop = Loop(build("PrototypeClassifier"), source, target, labeler=AUTO)
        (weight * loop.loss()).backward()
        gradients.append(loop.gradients()["head.prototypes"])
    assert gradients[0].any()
    torch.testing.assert_close(gradients[2] - gradients[1], gradients[1] - gradients[0])


@pytest.mark.parametrize("takes_them", [False, True])
@pytest.mark.parametrize("kind", HEADS)
def test_two_forward_passes_before_one_backward_pass(kind, takes_them, source, target):
    apart, together = (Loop(build(kind), source, target, steps=20, labeler=AUTO) for _ in range(2))
    for _ in range(2):
        apart.loss().backward()
    loss = together.loss() + together.loss()
    (loss + together.classifier.extra_loss() if takes_them else loss).backward()
    torch.testing.assert_close(together.gradients(), apart.gradients())


@pytest.mark.parametrize("kind", HEADS)
def test_averages_made_before_or_after_attaching_follow_it(kind, source, target):
    def averages():
        return [(AveragedModel(classifier), "update_parameters"), *((ema(classifier, 0.5), "update") for ema in EMAS)]

    classifier = build(kind, finetune=False)
    followers = averages()
    loop = Loop(classifier, source, target, steps=60, labeler=AUTO)
    followers += averages()
    for step in range(60):
        loop.run(1)
        if step % 20 == 19:
            loop.scores()
        for follower, update in followers:
            getattr(follower, update)(classifier)
    for follower, _ in followers[1:3] + followers[4:]:
        agreed = follower.module.eval()(loop.target_images).argmax(1) == loop.scores().argmax(1)
        assert agreed.float().mean() > 0.9


def test_a_batch_that_was_mixed_in_place_is_an_error(source, target):
    loop = Loop(build("PrototypeClassifier"), source, target).run(1)
    images, _ = timm.data.Mixup(num_classes=3)(*next(loop.batches))
    with pytest.raises(TcplError, match="just as it was drawn"):
        loop.classifier(images)


def test_a_pickled_classifier_goes_on_from_its_step(source, target):
    loop = Loop(build("PrototypeClassifier"), source, target, steps=12, labeler=AUTO).run(8)
    again = Loop(pickle.loads(pickle.dumps(loop.classifier)), source, target, steps=12, labeler=AUTO, first=8)
    assert differing(*(one.run(1).classifier.state_dict() for one in (loop, again))) == []


@pytest.mark.parametrize("scale", [0, 1 / 8, 1])
def test_extra_loss_follows_the_loops_scaling(scale, source, target):
    hidden, taken = (Loop(build("PrototypeClassifier"), source, target, labeler=AUTO) for _ in range(2))
    hidden.loss().backward()
    (scale * (taken.loss() + taken.classifier.extra_loss())).backward()
    torch.testing.assert_close(taken.gradients(), {name: scale * value for name, value in hidden.gradients().items()})
    assert taken.classifier.extra_loss() == 0


def test_fp16_needs_extra_loss(source, target):
    loop = Loop(build("PrototypeClassifier"), source, target, labeler=AUTO)
    with torch.autocast("cpu", torch.float16):
        whole = loop.loss() + loop.classifier.extra_loss()
    whole.backward()
    with torch.autocast("cpu", torch.float16):
        own = loop.loss()
    with pytest.raises(TcplError, match="extra_loss"):
        own.backward()


def test_eval_projects_only_from_projection_start(source, target):
    loop = Loop(build("PrototypeClassifier", projection_start=0.5), source, target, steps=8).run(3)
    prototypes = loop.classifier.head.prototypes.detach().clone()
    assert loop.classifier.explain(target / "mug" / "2-0.png")[0].evidence
    assert torch.equal(loop.classifier.eval().head.prototypes, prototypes)
    assert (loop.classifier.head.origin_images < 0).all()
    assert (loop.run(2).classifier.eval().head.origin_images >= 0).all()


def test_eval_between_a_forward_pass_and_its_backward_pass_changes_nothing(source, target):
    plain, interrupted = (Loop(build("PrototypeClassifier", projection_start=0), source, target) for _ in range(2))
    plain.loss().backward()
    loss = interrupted.loss()
    interrupted.scores()
    loss.backward()
    assert differing(plain.gradients(), interrupted.gradients()) == []


@pytest.mark.parametrize(("labeler", "load_first"), [(AUTO, False), (COMMITTEE, True)])
def test_a_state_dict_resumes_the_step_and_the_pseudo_labels(source, target, labeler, load_first):
    settings = {"steps": 6, "labeler": labeler}
    whole = Loop(build("PrototypeClassifier"), source, target, **settings).run(4)
    state = through_a_file(whole.classifier.state_dict())
    assert (state["progress.step"], state["progress.labeler.queue.accepted"].any()) == (4, True)
    classifier = build("PrototypeClassifier", seed=1)
    if load_first:
        classifier.load_state_dict(state)
    resumed = Loop(classifier, source, target, first=4, **settings)
    if not load_first:
        classifier.load_state_dict(state)
    assert differing(*(loop.run(2).classifier.eval().state_dict() for loop in (whole, resumed))) == []


def test_finished_weights_or_other_data_start_a_new_training(source, target):
    for done, next_source in [(4, source), (2, Subset(ImageFolder(source, TRANSFORM), range(23)))]:
        classifier = build("PrototypeClassifier")
        classifier.load_state_dict(Loop(build("PrototypeClassifier"), source, target).run(done).classifier.state_dict())
        assert Loop(classifier, next_source, target).run(1).classifier.state_dict()["progress.step"] == 1


@pytest.mark.parametrize("kind", HEADS)
def test_an_attached_classifier_can_be_copied_and_pickled(kind, source, target):
    loop = Loop(build(kind), source, target).run()
    scores = loop.scores()
    twins = copy.deepcopy(loop.classifier), pickle.loads(pickle.dumps(loop.classifier))
    loop.run(1)
    teacher = copy.deepcopy(loop.classifier)
    next(loop.batches)
    assert teacher(loop.target_images[:2])[0].shape == (2, 3)
    assert not torch.equal(loop.scores(), scores)
    assert all(torch.equal(twin(loop.target_images), scores) for twin in twins)
    assert twins[0].state_dict()["progress.step"] == 4
    assert [item.label for item in twins[0].explain(target)] == [CLASSES[label] for label in scores.argmax(1)]


@pytest.mark.parametrize(
    ("kind", "options"),
    {
        "PrototypeClassifier": {"channels": 4},
        "MemoryBankClassifier": {"slots": 8},
        "PrototypeMDDClassifier": {"channels": 4, "width": 6},
    }.items(),
)
@pytest.mark.parametrize("version", STORED_STATES)
def test_a_stored_state_dict_predicts_as_it_did(kind, options, version):
    """Releases 0.1.1, 0.2.0 and 0.3.0 trained these for ten steps, and stored their scores on the target too."""
    stored = load_file(STORED_STATES[version])
    state = {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(kind)}
    images = torch.stack([image for image, _ in ImageFolder(STORED / version / "target", TRANSFORM)])
    for _ in range(2):  # and again when this release has stored it
        backbone = nn.Conv2d(3, 5, 4, 4)
        backbone.out_features = 5
        classifier = getattr(tcpl_plugin, kind)(backbone, 3, 6, **options).eval()
        optimised = set(classifier.parameters())
        classifier.load_state_dict(state)
        torch.testing.assert_close(classifier(images), stored[f"scores/{kind}"])
        assert set(classifier.parameters()) == optimised
        state = classifier.state_dict()


@pytest.mark.parametrize("kind", HEADS)
def test_a_saved_run_answers_and_explains_as_the_classifier_does(kind, source, target, tmp_path):
    loop = Loop(build(kind, finetune=False), source, target, steps=60, labeler=AUTO).run()
    scores, metrics = loop.scores(), loop.classifier.save(tmp_path / "run")
    run = load(tmp_path / "run")
    torch.testing.assert_close(run.model(loop.target_images), scores, atol=1e-3, rtol=0)
    assert metrics["target_accuracy"] == run.evaluate(target)["accuracy"] >= 90
    for ours, stored in zip(loop.classifier.explain(target / "mug"), run.explain(target / "mug"), strict=True):
        assert ours.label == stored.label
        assert (ours.score, ours.confidence) == pytest.approx((stored.score, stored.confidence), abs=1e-3)
        assert {(term.origin, term.box) for term in ours.evidence} == {(t.origin, t.box) for t in stored.evidence}
    assert open_image(ours.evidence[0].picture.file).size == (224, 224)
    with pytest.raises(TcplError, match="overwrite=True"):
        loop.classifier.save(tmp_path / "run")


def test_saving_leaves_training_as_it_would_be_and_needs_no_target(source, target, tmp_path):
    states = []
    for saves in (False, True):
        loop = Loop(build("PrototypeClassifier"), source, target, steps=8).run(2)
        if saves:
            loop.classifier.save(tmp_path / "run")
        states.append(loop.run(2).classifier.state_dict() | {"random": torch.get_rng_state()})
    assert differing(*states) == []
    assert load(tmp_path / "run").explain(target / "mug")[0].evidence


@pytest.fixture
def registered(monkeypatch):
    """The head and the labeler of the reference's examples."""
    for registry in (REGISTERED_HEADS, LABELERS):
        monkeypatch.setattr(registry, "_parts", dict(registry._parts))
    register_own_parts()


@pytest.mark.parametrize("kind", ["DropInClassifier", "DropInMDDClassifier"])
@pytest.mark.usefixtures("registered")
def test_a_users_head_and_labeler(kind, source, target, tmp_path):
    loop = Loop(build(kind, head="plain"), source, target, labeler={"labeler": "all-last"}).run()
    assert set(loop.classifier.state_dict()["progress.labeler.queue.anchor_labels"].tolist()) == {-1, 2}
    assert loop.classifier.save(tmp_path / "run")["labeler"] == "all-last"
    torch.testing.assert_close(load(tmp_path / "run").model(loop.target_images), loop.scores(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({}, {"pseudo_label", "consistency", "contrastive"}),
        ({"threshold": 0.97, "views": 3, "balanced": True}, {"pseudo_label", "consistency", "contrastive"}),
        ({"recipe": "tcpl-paper"}, {"pseudo_label", "tsallis"}),
        ({"tsallis": {"weight": 0.5}, "contrastive_weight": 0}, {"pseudo_label", "consistency", "tsallis"}),
    ],
)
def test_attach_calls_the_labeler_that_it_is_given(source, target, options, terms):
    loop = Loop(build("PrototypeClassifier"), source, target, labeler={"labeler": "committee"} | options).run()
    (record,) = loop.classifier.eval().attachment.training.records
    assert record["losses"].keys() == terms | {"source", "diversity"}
    assert len(record["accepted_by_class"]) == 3


def test_images_of_no_known_class_are_kept_out_of_self_training_and_called_unknown(
    source, target, tmp_path, monkeypatch
):
    """Which images those are is the labeler's to say, and is tested with it."""

    def last_class_is_unknown(*arguments, **options):
        proposal = propose(*arguments, **options | {"hints": None})
        return proposal._replace(labels=proposal.labels + (proposal.labels == 2))

    for module in (labelling, proposals):
        monkeypatch.setattr(module, "propose", last_class_is_unknown)
    loop = Loop(build("MemoryBankClassifier"), source, target, 60, labeler=AUTO, unknown=True, image_cache_gib=0).run()
    counts = loop.classifier.attachment.method.labeler.accepted_counts(3)
    assert counts[2] == 0 < min(counts[:2])
    assert isinstance(loop.classifier.attachment.training.target.pixels, StreamedPixels)
    loop.classifier.save(tmp_path / "run")
    for model in (loop.classifier, load(tmp_path / "run")):
        assert [why.label == "(unknown)" for why in model.explain(target)] == [False] * 16 + [True] * 8


@pytest.mark.parametrize("in_one_call", [True, False])
def test_the_targets_batch_before_the_sources_is_an_error(source, target, in_one_call):
    loop = Loop(build("DropInClassifier"), source, target)
    (images, _), shown = next(loop.batches), loop.target_images[:8]
    with pytest.raises(TcplError, match="must begin with the source batch"):
        loop.classifier(torch.cat([shown, images]) if in_one_call else shown)
    assert loop.classifier.state_dict().get("progress.step", 0) == 0


def test_mistakes_in_attaching_are_named(source, target):
    with pytest.raises(TcplError, match="Call `project` or `attach` first"):
        build("MemoryBankClassifier").explain(target)
    with pytest.raises(TcplError, match="Did you mean 'unknown'"):
        Loop(build("MemoryBankClassifier"), source, target, unknwon=True)
    with pytest.raises(TcplError, match="a pseudo-labeler or target="):
        Loop(build("MemoryBankClassifier"), source, target, unknown=True)


def test_forgetting_the_returned_iterator_is_not_silent(source):
    classifier = build("MemoryBankClassifier")
    classifier.attach(DataLoader(ImageFolder(source, TRANSFORM), 8), TRANSFORM, 10)
    with pytest.raises(TcplError, match="the iterator that `attach` returned"):
        classifier(torch.randn(16, 3, 16, 16))


def test_an_unknown_option_is_an_error():
    with pytest.raises(TcplError, match=r"Did you mean 'prototype\.per_class'"):
        build("PrototypeClassifier", perclass=3)


def test_a_missing_tllib_is_named(refused, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tllib", None)
    tcpl_plugin.register.cache_clear()
    (tmp_path / "dann.py").write_text("import tllib")
    assert "tllib cannot be imported" in refused("tllib", "--", tmp_path / "dann.py")
