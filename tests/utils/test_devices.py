"""The rules of a GPU, on a real one or on the pretend one."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from pretend_gpu import pretend_gpu
from synthetic import StopAt, read_json, read_rows
from torch.backends import cuda, cudnn, mkldnn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook

from tcpl_plugin import load, main
from tcpl_plugin.config import recipes
from tcpl_plugin.data import views as pixels
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.nn.patches import coarsened
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils import devices, ranks
from tcpl_plugin.utils.features import send

HEADS = ["examples", *(pytest.param(name, marks=pytest.mark.slow) for name in ("prototype", "memory"))]


@pytest.mark.parametrize("recipe", recipes.recipe_names())
@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_never_waits_for_the_device(trainer_of, recipe, frozen):
    with pretend_gpu() as waits:
        trainer = trainer_of(recipe, device="cuda:0", freeze_backbone=frozen, steps=3)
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


def test_only_a_pinned_copy_does_not_wait():
    with pretend_gpu() as waits:
        send(torch.ones(3), torch.device("cuda:0"))
        assert waits == {}
        torch.ones(3).to("cuda:0", non_blocking=True)
        assert [reason for _, reason in waits] == ["a copy from pageable memory"]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_images_stay_on_a_gpu_only_if_they_leave_it_most_of_its_free_memory(source, kind):
    paths, how = sorted(source.glob("*/*")), Preprocessing(8, 8, [0] * 3, [1] * 3)
    size, found = len(paths) * 8 * 8 * 3, {}
    for free in (2 * size, 10 * size):
        with pretend_gpu(kind, free):
            opened = pixels.open_pixels(paths, how, torch.device(kind, 0), memory_gib=4)
            found[type(opened)] = opened[torch.tensor([23, 0])].cpu()
    assert list(found) == [pixels.StreamedPixels, pixels.ResidentPixels]
    assert torch.equal(*found.values())


def switches():
    """As a user reads them. An older one raises while it disagrees with the newer ones."""
    owners = torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn, mkldnn.conv, mkldnn.matmul
    found = [cudnn.benchmark, *(owner.fp32_precision for owner in owners)]
    for read in (lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append(None)
    return found


@pytest.fixture
def default_switches_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = cuda.matmul.fp32_precision = mkldnn.matmul.fp32_precision = "none"
    cudnn.allow_tf32 = True


SWITCHES = {
    "cudnn on": lambda: setattr(cudnn, "allow_tf32", True),
    "cudnn off": lambda: setattr(cudnn, "allow_tf32", False),
    "convolutions off": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    "all off": lambda: setattr(torch.backends, "fp32_precision", "ieee"),
    "all on": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "products high": lambda: torch.set_float32_matmul_precision("high"),
    "products medium": lambda: torch.set_float32_matmul_precision("medium"),
    "products on": lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.usefixtures("default_switches_afterwards")
def test_fp32_is_not_tf32_and_the_users_switch_is_kept(train, target, switch):
    seen = set()

    def note(module, *_):
        if isinstance(module, torch.nn.Conv2d):
            newer = {owner.fp32_precision for owner in (cudnn.conv, cuda.matmul, mkldnn.conv, mkldnn.matmul)}
            seen.add((*newer, cudnn.allow_tf32, cuda.matmul.allow_tf32))

    SWITCHES[switch]()
    before = switches()
    with register_module_forward_hook(note):
        run = load(train(precision="fp32", freeze_backbone=switch.startswith(("all", "products")), seed=77))
        run.predict(target)
        run.explain(target / "mug")
    assert seen == {("ieee", False, False)}
    assert switches() == before


@pytest.mark.usefixtures("default_switches_afterwards")
def test_a_switch_that_was_inherited_still_is():
    torch.backends.fp32_precision = "tf32"
    with devices.without_tf32():
        pass
    torch.backends.fp32_precision = "ieee"
    assert cuda.matmul.fp32_precision == mkldnn.conv.fp32_precision == "ieee"


@pytest.mark.usefixtures("default_switches_afterwards")
def test_a_run_is_exported_whatever_the_switches(tcpl, train, tmp_path):
    SWITCHES["convolutions off"]()
    SWITCHES["products on"]()
    before = switches()
    assert tcpl("export", train(head="linear"), "--out", tmp_path / "model.onnx").status == 0
    assert switches() == before


@pytest.mark.parametrize(
    ("capability", "has_instructions", "expected"),
    [("AVX512", True, torch.bfloat16), ("AVX512", False, torch.float32), ("AVX2", True, torch.float32)],
)
def test_a_cpu_computes_in_bf16_only_with_its_instructions(monkeypatch, capability, has_instructions, expected):
    assert devices.choose_dtype("auto", torch.device("cpu")) == torch.float32  # as in all other tests
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    monkeypatch.setattr(mkldnn, "is_available", lambda: True)
    assert devices.choose_dtype("auto", torch.device("cpu")) == expected


def dtypes_of_predicting(run, images, cache, monkeypatch):
    monkeypatch.setenv("TCPL_CACHE", str(cache))
    opened, seen = load(run), set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and len(output) > 1:  # one image alone only measures the grid
            seen.add(output.dtype)

    with register_module_forward_hook(note):
        opened.predict(images)
    return seen


@pytest.mark.usefixtures("bf16_cpu")
def test_a_frozen_run_answers_in_the_precision_that_it_recorded(train, target, tmp_path, monkeypatch):
    mixed, tuned = train(freeze_backbone=True), train()
    assert [StoredRun(run).card.precision for run in (mixed, tuned)] == ["bf16", "bf16"]
    assert dtypes_of_predicting(mixed, target, tmp_path / "a", monkeypatch) == {torch.bfloat16}
    assert dtypes_of_predicting(tuned, target, tmp_path / "b", monkeypatch) == {torch.float32}
    assert load(mixed).evaluate(target)["accuracy"] == read_json(mixed / "metrics.json")["target_accuracy"]
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(devices, "cpu_has_bf16", lambda: False)
        assert dtypes_of_predicting(mixed, target, tmp_path / "c", monkeypatch) == {torch.float32}
        plain = train(freeze_backbone=True)
    assert StoredRun(plain).card.precision == "fp32"
    assert dtypes_of_predicting(plain, target, tmp_path / "d", monkeypatch) == {torch.float32}


PAGE_FAULTS = """
import resource, torch
from tcpl_plugin.utils.devices import prepare_device

def faults_of_a_batch():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**27)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

prepare_device(torch.device("cpu"))
print(faults_of_a_batch(), faults_of_a_batch())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_second_batch_takes_the_memory_of_the_first():
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    first, second = map(int, subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], env=untuned).split())
    assert second < first / 10


def test_a_rank_decodes_with_its_share_of_the_cores(assembled, trainer_of, monkeypatch):
    monkeypatch.setattr(ranks.os, "sched_getaffinity", lambda _: range(48), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    sizes, pool = [], pixels.ThreadPoolExecutor
    monkeypatch.setattr(pixels, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    trainer_of(image_size=40).step()
    assembled(image_cache_gib=0)
    assert sizes == [6] * 4
