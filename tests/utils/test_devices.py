"""The rules of a GPU, on a real one or on the pretend one."""

import pytest
import torch
from pretend_gpu import pretend_gpu
from synthetic import StopAt, read_json, read_rows
from torch.backends import cudnn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook

from tcpl_plugin import load, main
from tcpl_plugin.config import recipes
from tcpl_plugin.data import pixels
from tcpl_plugin.nn.heads.windows import coarsened
from tcpl_plugin.utils import ranks

HEADS = ["examples", *(pytest.param(name, marks=pytest.mark.slow) for name in ("prototype", "memory"))]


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


@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("cuda", lambda maps: maps + torch.ones(3), "same device"),
        ("cuda", lambda maps: maps.to("cpu", non_blocking=True), "before it has landed"),
        ("mps", lambda maps: torch.ones(3).to(maps.device, non_blocking=True), "before it has landed"),
        ("mps", lambda maps: maps.double(), "float64"),
        ("mps", lambda maps: F.adaptive_avg_pool2d(maps, 2), "divisible"),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_gets_wrong(kind, mistake, message):
    with pretend_gpu(kind), pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(1, 1, 3, 3, device=kind))


def use_everything(train, target, out, **settings):
    run = train(holdout=0.25, unknown=True, report=True, **settings)
    for command in (
        ["predict", run, target, "--out", out / "answers.csv"],
        ["explain", run, target / "mug", "--out", out / "why"],
        ["audit", run, target / "mug"],
    ):
        assert main([*map(str, command), "--device", settings["device"]]) == 0
    assert len(read_rows(out / "answers.csv")) == 24
    assert len(read_json(out / "why" / "explanations.json")) == 8


@pytest.mark.cuda
@pytest.mark.parametrize("head", HEADS)
def test_a_run_is_trained_and_used_on_a_gpu(train, target, tmp_path, head):
    use_everything(train, target, tmp_path, device="cuda", head=head)


@pytest.mark.parametrize("head", HEADS)
def test_a_run_is_trained_and_used_on_an_apple_gpu(train, target, tmp_path, head):
    with pretend_gpu("mps"):
        use_everything(train, target, tmp_path, device="mps", head=head, freeze_backbone=True)


def test_an_apple_gpu_pools_a_grid_that_does_not_divide():
    maps = torch.randn(1, 2, 9, 9)
    with pretend_gpu("mps"):
        pooled = coarsened(maps.to("mps"), 8).cpu()
    torch.testing.assert_close(pooled, F.adaptive_avg_pool2d(maps, 5))


@pytest.mark.cuda
def test_a_stopped_run_goes_on_on_a_gpu(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, device="cuda", callbacks=[StopAt(4)])
    assert read_json(train(tmp_path, device="cuda", resume=True) / "metrics.json")["resumed_from_step"] == 3


def switches():
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision


@pytest.mark.parametrize(
    ("owner", "name", "value", "frozen"),
    [
        (cudnn, "allow_tf32", True, False),
        (cudnn, "allow_tf32", False, False),
        (cudnn.conv, "fp32_precision", "ieee", False),
        (torch.backends, "fp32_precision", "ieee", True),
        (torch.backends, "fp32_precision", "tf32", True),
    ],
)
def test_fp32_is_not_tf32_and_the_users_switch_is_kept(train, target, owner, name, value, frozen):
    seen = set()

    def note(module, *_):
        if isinstance(module, torch.nn.Conv2d):
            seen.add((cudnn.conv.fp32_precision, cudnn.allow_tf32))

    setattr(owner, name, value)
    try:
        before = switches()
        with register_module_forward_hook(note):
            run = load(train(precision="fp32", freeze_backbone=frozen, seed=77))
            run.predict(target)
            run.explain(target / "mug")
        assert seen == {("ieee", False)}
        assert (switches(), getattr(owner, name)) == (before, value)
    finally:
        torch.backends.fp32_precision, cudnn.allow_tf32 = "none", True


def test_a_rank_decodes_with_its_share_of_the_cores(assembled, monkeypatch):
    monkeypatch.setattr(ranks.os, "sched_getaffinity", lambda _: range(48), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    sizes, pool = [], pixels.ThreadPoolExecutor
    monkeypatch.setattr(pixels, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    assembled()
    assembled(image_cache_gib=0)
    assert sizes == [6] * 4
