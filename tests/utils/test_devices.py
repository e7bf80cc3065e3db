"""The rules of a GPU, on a real one or on the pretend one."""

import pytest
import torch
from pretend_gpu import pretend_gpu
from synthetic import CLASSES
from torch.nn.modules.module import register_module_forward_hook

from tcpl_plugin import load
from tcpl_plugin.config import recipes
from tcpl_plugin.data import pixels
from tcpl_plugin.heads import prototype_losses
from tcpl_plugin.utils import ranks


@pytest.mark.parametrize("recipe", recipes.recipe_names())
@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_never_waits_for_the_device(assembled, recipe, frozen):
    with pretend_gpu() as waits:
        trainer = assembled(recipe, device="cuda:0", freeze_backbone=frozen, steps=3).trainer
        trainer.step()
        trainer.training.run_callbacks()
        waits.clear()
        loss = trainer.step()["source"]
        assert waits == {}
        loss.item()
        assert waits.total() == 1


def test_a_tensor_made_without_its_device_is_caught(assembled, monkeypatch):
    class Forgetful:
        def __getattr__(self, name):
            return (lambda count, device: torch.arange(count)) if name == "arange" else getattr(torch, name)

    monkeypatch.setattr(prototype_losses, "torch", Forgetful())
    assembled().trainer.step()
    with pretend_gpu(), pytest.raises(RuntimeError, match="same device"):
        assembled(device="cuda:0").trainer.step()


@pytest.mark.parametrize("head", ["prototype", "memory"])
def test_an_apple_gpu_which_has_no_float64(train, target, head):
    with pretend_gpu("mps"):
        with pytest.raises(TypeError, match="float64"):
            torch.zeros(1, device="mps").double()
        run = load(train(device="mps", head=head, freeze_backbone=True, holdout=0.25, report=True), device="mps")
        assert {item.label for item in run.explain(target / "mug")} <= set(CLASSES)


@pytest.mark.parametrize("settings", [{"precision": "fp32"}, {"freeze_backbone": True, "seed": 77}])
def test_fp32_is_not_tf32(train, target, settings):
    allowed = set()

    def note(module, *_):
        if isinstance(module, torch.nn.Conv2d):
            allowed.add(torch.backends.cudnn.allow_tf32)

    with register_module_forward_hook(note):
        run = load(train(**settings))
        run.predict(target)
        run.explain(target / "mug")
    assert allowed == {False}
    assert torch.backends.cudnn.allow_tf32


def test_a_rank_decodes_with_its_share_of_the_cores(assembled, monkeypatch):
    monkeypatch.setattr(ranks.os, "sched_getaffinity", lambda _: range(48), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    sizes, pool = [], pixels.ThreadPoolExecutor
    monkeypatch.setattr(pixels, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    assembled()
    assembled(image_cache_gib=0)
    assert sizes == [6] * 4
