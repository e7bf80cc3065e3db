"""A training step is one graph, whatever the recipe, and stays that graph."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tcpl_plugin import TcplError
from tcpl_plugin.config import recipes
from tcpl_plugin.training import trainer as training


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def losses_of(trainer):
    found = []
    for _ in range(trainer.options.steps):
        found.append(trainer.step())
        trainer.training.run_callbacks()
    return found


# Between them, these have every head that explains, both labelers and a reversal.
QUICK = [recipes.DEFAULT_RECIPE, "tcpl-paper", "idc with pseudo-labels"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in recipes.recipe_names() if name not in QUICK]


@pytest.mark.parametrize("recipe", QUICK + SLOW)
def test_a_step_compiles_whole_and_once_across_refreshes_and_projections(assembled, monkeypatch, recipe):
    settings = {"recipe": "idc", "pseudo_labels": True} if " " in recipe else {"recipe": recipe}
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(training, "compiled", lambda module, _: torch.compile(module, backend=counter, fullgraph=True))
    compiled = losses_of(assembled(**settings, steps=22, compile=True).trainer)
    assert counter.frame_count == 1 + (recipe == "shot")  # whose second stage has other losses
    torch.testing.assert_close(
        compiled[:3], losses_of(assembled(**settings, steps=22).trainer)[:3], atol=1e-3, rtol=1e-3
    )


def test_the_compiled_backward_pass_keeps_the_head_in_fp32(assembled, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    gradients = []
    for switch in (False, True):
        trainer = assembled("source-only", precision="bf16", compile=switch).trainer
        trainer.step()
        gradients.append(trainer.training.method.classifier.head.classifier.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)


@pytest.mark.cuda
@pytest.mark.real_gpu
@pytest.mark.parametrize("settings", [{"recipe": "tcpl"}, {"recipe": "cdan"}, {"recipe": "idc", "pseudo_labels": True}])
def test_cuda_graphs_follow_the_eager_path_and_a_step_never_waits_for_the_gpu(assembled, settings):
    settings = settings | {"device": "cuda", "precision": "fp32", "steps": 12}
    trainer = assembled(**settings, compile=True).trainer
    compiled, eager = losses_of(trainer), losses_of(assembled(**settings, compile=False).trainer)
    torch.testing.assert_close(compiled[:5], eager[:5], atol=0.05, rtol=0.05)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_without_a_compiler_the_message_says_what_to_do(assembled):
    with (
        torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}),
        pytest.raises(TcplError, match="Use --compile off"),
    ):
        assembled(compile=True)
