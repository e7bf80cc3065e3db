"""A training step is one graph, whatever the recipe, and stays that graph."""

import functools
import itertools

import pytest
import torch
from functorch.compile import make_boxed_func
from synthetic import differing
from torch._dynamo.backends.common import aot_autograd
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
def test_a_step_compiles_whole_and_once_across_refreshes_and_projections(trainer_of, monkeypatch, recipe):
    settings = {"recipe": "idc", "pseudo_labels": True} if " " in recipe else {"recipe": recipe}
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(training, "compiled", lambda module, _: torch.compile(module, backend=counter, fullgraph=True))
    compiled = losses_of(trainer_of(**settings, steps=22, compile=True))
    assert counter.frame_count == 1 + (recipe == "shot")  # whose second stage has other losses
    torch.testing.assert_close(compiled[:3], losses_of(trainer_of(**settings, steps=22))[:3], atol=1e-3, rtol=1e-3)


def test_the_compiled_backward_pass_keeps_the_head_in_fp32(trainer_of, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    gradients = []
    for switch in (False, True):
        trainer = trainer_of("source-only", precision="bf16", compile=switch)
        trainer.step()
        gradients.append(trainer.training.method.classifier.head.classifier.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)


def as_it_is(graph, _):
    return make_boxed_func(graph.forward)


def refusing(graph, _):
    raise RuntimeError("no kernel for this")


def failing_in_the_second_step(graph, _):
    """As the capture of a CUDA graph may."""
    calls = itertools.count(1)

    def run(*inputs):
        outputs = graph.forward(*inputs)
        if next(calls) == 2:
            raise RuntimeError("operation not permitted when stream is capturing")
        return outputs

    return make_boxed_func(run)


@pytest.mark.parametrize(
    ("forward", "backward"), [(refusing, as_it_is), (as_it_is, refusing), (as_it_is, failing_in_the_second_step)]
)
def test_a_step_that_fails_to_compile_is_taken_eagerly_on_the_same_schedule(
    trainer_of, monkeypatch, caplog, forward, backward
):
    backend = aot_autograd(fw_compiler=forward, bw_compiler=backward)
    monkeypatch.setattr(training, "compiled", lambda module, _: torch.compile(module, backend=backend))
    states = []
    for switch in (True, False):
        trainer = trainer_of("dann", steps=4, compile=switch)
        losses_of(trainer)
        states.append(trainer.training.method.state_dict())
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)
    assert caplog.text.count("could not be compiled") == 1


def test_a_fault_of_the_method_is_not_blamed_on_the_compiler(trainer_of, monkeypatch, caplog):
    monkeypatch.setattr(training, "compiled", lambda module, _: module)
    trainer = trainer_of("dann", compile=True)
    monkeypatch.setattr(trainer.training.method, "forward", lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.step()
    assert "could not be compiled" not in caplog.text


def test_every_recipe_of_a_process_is_compiled(trainer_of, monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(training, "compiled", lambda module, _: torch.compile(module, backend=counter, dynamic=False))
    for size in range(2, 12):
        trainer = trainer_of("dann", freeze_backbone=True, batch_size=size, steps=2, compile=True)
        losses_of(trainer)
        assert trainer.training.method.terms["alignment"].adversary.reversal.steps == 2
    assert counter.frame_count == 10


def test_the_reversal_keeps_its_schedule_where_torch_leaves_a_step_uncompiled(trainer_of, monkeypatch):
    monkeypatch.setattr(training, "compiled", lambda module, _: module)
    trainers = [trainer_of("dann", steps=3, compile=switch) for switch in (True, False)]
    for trainer in trainers:
        losses_of(trainer)
    assert differing(*(trainer.training.method.state_dict() for trainer in trainers)) == []


@pytest.mark.cuda
@pytest.mark.real_gpu
@pytest.mark.parametrize("settings", [{"recipe": "tcpl"}, {"recipe": "cdan"}, {"recipe": "idc", "pseudo_labels": True}])
def test_cuda_graphs_follow_the_eager_path_and_a_step_never_waits_for_the_gpu(trainer_of, settings):
    settings = settings | {"device": "cuda", "precision": "fp32", "steps": 12}
    trainer = trainer_of(**settings, compile=True)
    compiled, eager = losses_of(trainer), losses_of(trainer_of(**settings, compile=False))
    torch.testing.assert_close(compiled[:5], eager[:5], atol=0.05, rtol=0.05)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_without_a_compiler_the_message_says_what_to_do(trainer_of):
    with (
        torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True}),
        pytest.raises(TcplError, match="Use --compile off"),
    ):
        trainer_of(compile=True)
