"""Adapters train alone, and a stored run has them merged."""

import sys

import pytest
import torch
from pretend_gpu import pretend_gpu
from safetensors.torch import load_file
from synthetic import StopAt, differing

from tcpl_plugin import Callback, TcplError, load
from tcpl_plugin.backbones import create_backbone, lora
from tcpl_plugin.config import recipes

VIT = {"backbone": "test_vit", "image_size": 32, "head": "linear", "steps": 4, "optimizer.lr": 1e-2}
LORA = VIT | {"tune": "lora", "lora.rank": 2}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Last(Callback):
    def on_step(self, training):
        self.classifier = training.classifier


@pytest.fixture(scope="module")
def tuned(train):
    return train(**LORA, callbacks=[last := Last()]), last.classifier.eval()


def test_only_linear_layers_change_and_each_by_the_rank(tuned):
    torch.manual_seed(0)
    start, stored = create_backbone("test_vit", 32, pretrained=False), load_file(tuned[0] / "model.safetensors")
    changes = {name: stored[f"backbone.{name}"] - tensor for name, tensor in start.state_dict().items()}
    ranks = {name: int(torch.linalg.matrix_rank(one, rtol=1e-4)) for name, one in changes.items() if one.any()}
    layers = ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    assert ranks == {f"network.blocks.{block}.{layer}.weight": 2 for block in range(6) for layer in layers}


def test_the_stored_run_is_the_trained_function_and_needs_no_peft(tuned, monkeypatch):
    out, classifier = tuned
    monkeypatch.setitem(sys.modules, "peft", None)
    torch.testing.assert_close(load(out).model(IMAGES), classifier(IMAGES), rtol=1e-4, atol=1e-4)


def test_resuming_is_exact(train, tuned, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **LORA, callbacks=[StopAt(3)])
    assert differing(train(tmp_path, **LORA, resume=True), tuned[0]) == []


def test_a_frozen_run_goes_on_with_adapters(train):
    frozen = train(**VIT, freeze_backbone=True)
    changed = differing(train(**LORA, from_run=frozen), frozen)
    assert "backbone.network.blocks.0.attn.qkv.weight" in changed
    assert "backbone.network.pos_embed" not in changed


def test_a_step_never_waits_for_the_device(trainer_of):
    with pretend_gpu() as waits:
        trainer = trainer_of(**LORA, device="cuda:0")
        trainer.step()
        trainer.training.run_callbacks()  # the proposer works between steps
        waits.clear()
        trainer.step()
        assert waits == {}


def test_what_it_cannot_do_is_named(assembled, monkeypatch):
    with pytest.raises(TcplError, match="'small-cnn' has no linear layers"):
        assembled(tune="lora")
    monkeypatch.setattr(lora, "find_spec", lambda _: None)
    with pytest.raises(TcplError, match=r"its extra: \[lora\]"):
        assembled(**LORA)


@pytest.mark.parametrize(
    ("recipe", "settings", "frozen"),
    [
        ("tcpl", {"tune": "none"}, True),
        ("tcpl", {"tune": "none", "freeze_backbone": "on"}, True),
        ("tcpl", {"tune": "all"}, False),
        ("foundation", {"tune": "lora"}, False),
    ],
)
def test_tune_decides_what_a_recipe_freezes(recipe, settings, frozen):
    config = recipes.resolve(recipe, settings)
    assert (config.freeze_backbone, config.steps) == (frozen, 600 if frozen else 3000)


@pytest.mark.parametrize(("tune", "freeze"), [("lora", "on"), ("all", True), ("none", "off")])
def test_flags_that_disagree_are_refused(tune, freeze):
    with pytest.raises(TcplError, match="disagree on whether the backbone trains"):
        recipes.resolve("tcpl", {"tune": tune, "freeze_backbone": freeze})
