"""The training loops that speed.py times. One stopwatch times them all, from their optimizers' steps."""

import contextlib
import io
import multiprocessing
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import clock, peak_gib, seconds_of
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.compare.grid import Method
from tcpl_plugin.config import recipes
from tcpl_plugin.heads import HEADS
from tcpl_plugin.losses import LOSSES
from tcpl_plugin.tllib.compared import size_flags
from tcpl_plugin.tllib.launcher import run_script
from tcpl_plugin.training.builder import assemble
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.labelling import refresh_steps
from tcpl_plugin.training.task import read_task
from tcpl_plugin.utils import devices


class Timing(NamedTuple):
    step: float
    start_up: float
    """Seconds from the imports to the end of the first step."""
    gib: float
    profile: str = ""


class _Enough(Exception):
    pass


def timed(setup: Namespace, train_for_ever: Callable[[], object]) -> Timing:
    # This process was spawned, but loader workers should start as they do for a script run from a shell.
    multiprocessing.set_start_method(None, force=True)
    marks, steps = [clock()], 0

    def note(*_: object) -> None:
        nonlocal steps
        steps += 1
        if steps in (1, 1 + setup.warm_up, 1 + setup.warm_up + setup.steps):
            marks.append(clock())
        if len(marks) == 4:
            raise _Enough

    with register_optimizer_step_post_hook(note), contextlib.suppress(_Enough):
        train_for_ever()
    return Timing((marks[3] - marks[2]) / setup.steps, marks[1] - marks[0], peak_gib())


def script(setup: Namespace, file: Path, workers: int) -> Timing:
    flags = ["/", "-d", "Folders", "-s", setup.source, "-t", setup.target, "-a", setup.backbone, "--scratch"]
    flags += ["-b", setup.batch_size, "-j", workers, "-i", 10**6, "--log", setup.scratch / "log"]
    with contextlib.redirect_stdout(io.StringIO()):
        return timed(setup, lambda: run_script(file, [*map(str, flags), *size_flags(setup.image_size)], {}))


def recipe(setup: Namespace, name: str) -> Timing:
    """Each kind of pass between steps is timed, and counted as often as the recipe's whole schedule has it."""
    method, trainers, callbacks = Method.parse(name), [], []
    shared = {key: getattr(setup, key) for key in ("source", "target", "backbone", "image_size", "batch_size")}
    config = recipes.resolve(method.recipe, shared | method.settings | {"pretrained": False})

    def train() -> None:
        devices.prepare_device(device := devices.choose_device("auto"))
        trainers.append(trainer := assemble(config, read_task(config), device).trainer)
        callbacks[:], trainer.training.callbacks = trainer.training.callbacks, []
        while True:
            trainer.step()
            trainer.training.run_callbacks()

    timing = timed(setup, train)
    trainer, training, consensus = trainers[0], trainers[0].training, callbacks[0]
    labellings = 1 + consensus.teaches * len(refresh_steps(consensus.refreshes, training))
    between = labellings * _warm_seconds(lambda: consensus.label(training))
    between += len(Projection.steps(training) | {config.steps}) * _warm_seconds(lambda: Projection.project(training))
    profile = _profile(trainer.step) if setup.profile and name == "dann" else ""
    return timing._replace(step=timing.step + between / config.steps, gib=peak_gib(), profile=profile)


def _warm_seconds(work: Callable[[], object]) -> float:
    """The first pass also chooses kernels and imports libraries, which later ones do not repeat."""
    work()
    return seconds_of(work)


def _profile(step: Callable[[], object]) -> str:
    with torch.profiler.profile() as profiler:
        seconds_of(step, 3)
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=12)


def floor(setup: Namespace) -> Timing:
    def train() -> None:
        devices.prepare_device(device := devices.choose_device("auto"))
        backbone = create_backbone(setup.backbone, setup.image_size, pretrained=False).placed(device)
        optimizer = torch.optim.SGD(backbone.parameters(), 1e-3, momentum=0.9, nesterov=True, fused=True)
        forward = devices.compiled(backbone, device) if devices.can_compile_for(device) else backbone
        images = torch.randn(2 * setup.batch_size, setup.image_size, setup.image_size, 3, device=device)
        while True:
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with devices.autocast(device, devices.choose_dtype("auto", device)):
                forward(images.permute(0, 3, 1, 2)).float().mean().backward()
            optimizer.step()

    return timed(setup, train)


def plain_loop(setup: Namespace, workers: int) -> Timing:
    """DANN as it is commonly written: fp32, views made in loader workers, and the loss read back at each step."""

    def endless(folder: Path) -> Iterator[Any]:
        steps = [
            transforms.RandomResizedCrop(setup.image_size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
        dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
        while True:
            yield from DataLoader(dataset, setup.batch_size, shuffle=True, num_workers=workers, drop_last=True)

    def train() -> None:
        devices.prepare_device(device := devices.choose_device("auto"))
        classes, size = len(datasets.ImageFolder(setup.source).classes), setup.batch_size
        backbone = create_backbone(setup.backbone, setup.image_size, pretrained=False)
        head = HEADS["linear"](backbone.out_features, classes, HEADS["linear"].options_type())
        dann = LOSSES["dann"](head.features_dim, classes, LOSSES["dann"].options_type())
        optimizer = torch.optim.SGD(nn.ModuleList([backbone, head, dann]).to(device).parameters(), 1e-3, momentum=0.9)
        for (images, labels), (others, _) in zip(endless(setup.source), endless(setup.target), strict=True):
            output = head(backbone(torch.cat([images, others]).to(device)))
            source, target = output.rows(0, size), output.rows(size, 2 * size)
            loss = nn.functional.cross_entropy(source.logits, labels.to(device)) + dann(source, target)
            loss.item()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return timed(setup, train)
