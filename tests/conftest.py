import functools
import os
import platform
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from pretend_gpu import pretend_gpu
from synthetic import TINY, write_domain

import tcpl_plugin
from tcpl_plugin.cli import main
from tcpl_plugin.config import recipes
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.task import read_task
from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.utils import devices

# The same results with and without bf16 instructions, in child processes too. torch reads this at its first kernel.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    absent = {
        "real_gpu": None if torch.cuda.is_available() else "the pretend GPU has no compiler",
        "tllib": None if os.environ.get("TLLIB_CHECKOUT") else "TLLIB_CHECKOUT is not set",
    }
    for item in items:
        for marker, reason in absent.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def gpu(request):
    """Without a real device, a `cuda` test runs on the pretend one."""
    pretends = request.node.get_closest_marker("cuda") and not torch.cuda.is_available()
    with pretend_gpu() if pretends else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's cache. One thread each, since the tensors are tiny and tests run side by side."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCPL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture
def bf16_cpu(monkeypatch):
    """The CPU claims to have bf16. Without the instructions, torch emulates them."""
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("data") / "day", seed=0)


@pytest.fixture(scope="session")
def target(source):
    return write_domain(source.parent / "dusk", seed=1, ground=110)


@pytest.fixture(scope="session")
def train(source, target, tmp_path_factory):
    """Train a tiny run, and return its folder."""

    def run(out=None, **changes):
        out = out or tmp_path_factory.mktemp("run")
        tcpl_plugin.train(out=out, **{"source": source, "target": target} | TINY | changes)
        return out

    return run


@pytest.fixture(scope="session")
def trained(train):
    """A run of a head that has learned the task. Tests share it, so none may change it."""
    return functools.cache(lambda head: train(head=head, steps=60, holdout=0.25, **{"optimizer.lr": 5e-3}))


@pytest.fixture(scope="session")
def assembled(source, target):
    def build(recipe=recipes.DEFAULT_RECIPE, **changes):
        config = recipes.resolve(recipe, {"source": source, "target": target} | TINY | changes)
        return assemble(config, read_task(config), torch.device(config.device))

    return build


@pytest.fixture(scope="session")
def trainer_of(assembled):
    def build(*recipe, **changes):
        experiment = assembled(*recipe, **changes)
        return Trainer(experiment.training, experiment.config)

    return build


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tcpl(capsys):
    """Run the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return Ended(status, *capsys.readouterr())

    return run


@pytest.fixture
def refused(tcpl):
    """Run a command that must end with one message, and return that."""

    def run(*arguments):
        ended = tcpl(*arguments)
        assert ended.status == 1
        assert ended.err.count("error: ") == 1
        return ended.err

    return run


@pytest.fixture(scope="session")
def checkout():
    return Path(os.environ["TLLIB_CHECKOUT"])
