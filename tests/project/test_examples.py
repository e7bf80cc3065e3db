"""The scripts in examples/, on tiny data and with no download."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import timm
from synthetic import CLASSES, TINY, differing, flags

import tcpl_plugin
from tcpl_plugin.nn.registry import LOSSES
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.launcher import EXAMPLES as TLLIB_EXAMPLES

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(LOSSES, "_parts", dict(LOSSES._parts))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
        return capsys.readouterr().out

    return run


def test_own_loss_in_our_trainer(example, train, source, target, tmp_path):
    data = ["--source", source, "--target", target, "--out", tmp_path]
    example("own_loss.py", "train", *data, *flags(TINY), "--alignment", "coral", "--coral.trade-off", 50)
    assert RunFolder(tmp_path).read_log()[-1]["losses"]["alignment"] > 0
    assert differing(tmp_path, train())


@pytest.mark.tllib
def test_own_loss_in_a_script_of_tllib(checkout, source, target, tmp_path):
    its = [source.parent, "-d", "Folders", "-s", source.name, "-t", target.name, "-a", "test_resnet.r160_in1k"]
    its += ["--scratch", "--train-resizing", "res.", "--val-resizing", "res.", "--resize-size", 32, "-b", 6, "-j", 0]
    ours = ["tllib", "--head", "prototype", "--alignment", "coral", "--report", "off"]
    command = [
        EXAMPLES / "own_loss.py",
        *ours,
        "--",
        checkout / TLLIB_EXAMPLES / "erm.py",
        *its,
        "--epochs",
        1,
        "-i",
        3,
    ]
    subprocess.run([sys.executable, *map(str, command), "--log", "log"], cwd=tmp_path, check=True)
    assert RunFolder(tmp_path / "log").read_log()[-1]["losses"]["alignment"] > 0


@pytest.mark.parametrize("name", ["own", "dann", "cdan", "mdd"])
def test_loops(example, source, target, tmp_path, monkeypatch, name):
    create, small = timm.create_model, {"pretrained_cfg_overlay": {"input_size": (3, 64, 64)}}
    tiny = create("test_resnet", **small)
    monkeypatch.setattr(timm, "create_model", lambda name, **rest: tiny if "resnet18" in name else create(name, **rest))
    assert ("Verdict: " if name == "own" else "Accuracy: ") in example(f"{name}_loop.py", source, target, tmp_path, 25)
    assert tcpl_plugin.load(tmp_path).evaluate(source)["accuracy"] > 80


def test_own_dataset(example, tmp_path, monkeypatch):
    train, shorter = tcpl_plugin.train, {"steps": 60, "batch_size": 16, "report": False, "committee.refreshes": 1}
    monkeypatch.setattr(tcpl_plugin, "train", lambda *data, **rest: train(*data, **rest | shorter), raising=False)
    assert "Measured: " in example("own_dataset.py", tmp_path)
    assert tcpl_plugin.load(tmp_path).classes == list("0123456789")


def test_serving(example, trained, target):
    printed = example("serving.py", trained("prototype"), *(next((target / name).iterdir()) for name in CLASSES))
    answers = list(map(json.loads, printed.splitlines()))
    assert [answer["label"] for answer in answers] == CLASSES
    assert {term["looks_like"][0] for term in answers[2]["evidence"]} == {"2"}
