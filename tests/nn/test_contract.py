"""Every head × alignment × pseudo-labeler. A new entry in a registry is tested here without a change."""

import pytest
import torch
from synthetic import CLASSES, differing
from torch import nn

from tcpl_plugin import load
from tcpl_plugin.config import recipes
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.runs import train as training
from tcpl_plugin.runs.reader import StoredRun


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("pseudo_labels", [False, True])
@pytest.mark.parametrize("alignment", ["none", *LOSSES])
@pytest.mark.parametrize("head", HEADS)
def test_it_trains_saves_reloads_and_predicts(train, target, monkeypatch, head, alignment, pseudo_labels, device):
    seen, finish, make_trainer = {}, training.finish, training.Trainer

    def watch(*arguments):
        seen["trainer"] = trainer = make_trainer(*arguments)
        seen["start"] = {name: p.detach().clone() for name, p in trainer.training.method.named_parameters()}
        return trainer

    monkeypatch.setattr(training, "Trainer", watch)
    monkeypatch.setattr(training, "finish", lambda done, *rest: finish(seen.setdefault("done", done), *rest))
    # Without weight decay, only a gradient can move a parameter.
    settings = {"optimizer.weight_decay": 0, "device": device}
    run = train(head=head, alignment=alignment, pseudo_labels=pseudo_labels, **settings)

    trainer = seen["trainer"]
    optimised = {parameter for group in trainer.optimizer.param_groups for parameter in group["params"]}
    assert optimised == set(trainer.training.method.parameters())
    assert differing(seen["start"], dict(trainer.training.method.named_parameters())) == list(seen["start"])
    assert [name for name, p in trainer.training.method.named_parameters() if p.grad is None or not p.grad.any()] == []

    images = torch.randn(5, 3, 16, 16, device=device)
    torch.testing.assert_close(StoredRun(run, device).classifier(images), seen["done"].classifier.eval()(images))
    predictions = load(run, device=device).predict(target)
    assert len(predictions) == 24
    assert all(item.label in CLASSES and 0 <= item.confidence <= 1 for item in predictions)


@pytest.mark.parametrize("head", HEADS)
def test_it_learns_the_task(trained, target, head):
    assert load(trained(head)).evaluate(target)["accuracy"] >= 90


@pytest.mark.parametrize("recipe", recipes.recipe_names())
@pytest.mark.parametrize("frozen", [False, True])
def test_every_shipped_recipe_trains(train, target, recipe, frozen):
    run, stated = train(recipe=recipe, freeze_backbone=frozen), recipes.resolve(recipe)
    stored = StoredRun(run)
    assert type(stored.classifier.head) is HEADS[stated.head]
    losses = {name for record in stored.folder.read_log() for name in record["losses"]}
    assert ("alignment" in losses, "pseudo_label" in losses) == (bool(stated.alignments), stated.pseudo_labels)
    assert {item.label for item in load(run).predict(target)} <= set(CLASSES)


@pytest.mark.parametrize("head", [name for name, kind in HEADS.items() if not kind.needs_patches])
def test_a_head_that_needs_no_patches_answers_the_same_from_their_mean(trained, head):
    model, maps = StoredRun(trained(head), "cpu").classifier.head, torch.rand(4, 96, 4, 4)
    pooled = nn.functional.adaptive_avg_pool2d(maps, 1)
    torch.testing.assert_close(model.scores(model(pooled)), model.scores(model(maps)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("head", "alignment"), list(zip([*HEADS] * 2, LOSSES, strict=False)))
def test_it_trains_in_half_precision(trainer_of, head, alignment, device, precision):
    trainer = trainer_of(head=head, alignment=alignment, precision=precision, device=device)
    for _ in range(6):
        assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in trainer.step().values())
        trainer.training.run_callbacks()


def test_a_first_step_that_overflows_in_fp16_leaves_no_momentum(trainer_of):
    trainer = trainer_of("dann", precision="fp16")
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    trainer.step()
    assert trainer.scaler.get_scale() == 2.0**99
    assert not any(state["momentum_buffer"].any() for state in trainer.optimizer.state.values())


def test_a_checkpoint_goes_on_where_the_device_needs_loss_scaling(trainer_of):
    before, after = (trainer_of(precision=precision) for precision in ("fp32", "fp16"))
    before.step()
    after.load_state_dict(before.state_dict())
    after.step()
    assert after.training.steps_done == 2
