"""Runs that earlier versions wrote, kept in tests/stored, still answer, explain and resume as they did.

Never rewrite a folder there. When the format changes, add one with `PYTHONPATH=tests/support python
tests/runs/test_stored_runs.py`.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from synthetic import TINY, differing, read_json, write_domain, write_labels

import tcpl_plugin
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils import FORMAT

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(model.parent for model in STORED.glob("*/*/model.safetensors"))
WITH_THEIR_DATA = [run for run in RUNS if run.name != "unknown"]


def each(runs):
    return pytest.mark.parametrize("run", runs, ids=lambda run: f"{run.parent.name}-{run.name}")


def answers(run, images):
    model = tcpl_plugin.load(run, device="cpu")
    found = {item.path.name: {"label": item.label} for item in model.predict(images)}
    for explanation in model.explain(images) if run.name != "linear" else []:
        assert explanation.evidence[0].picture.file.is_file()
        found[explanation.path.name] |= {"score": explanation.score, "first": explanation.evidence[0].origin.name}
    return found


def test_every_format_has_stored_runs():
    assert {run.parent.name for run in RUNS} == {f"format-{number + 1}" for number in range(FORMAT)}


def test_no_other_module_names_an_earlier_format():
    package = Path(tcpl_plugin.__file__).parent
    pattern = re.compile(r"format[ _-][123]\b|release 0\.[123]|\b0\.[123]\.\d", re.IGNORECASE)
    files = [file for suffix in ("py", "yaml") for file in package.rglob(f"*.{suffix}")]
    assert [file.name for file in files if pattern.search(file.read_text(encoding="utf-8"))] == ["migrate.py"]


@pytest.mark.parametrize(
    ("text", "method"),
    [
        ("steps: 10", ("examples", "auto", "unknown", 3)),
        ("format: 2", ("prototype", "auto", "unknown", 3)),
        ("format: 2\nextends: foundation", ("prototype", "auto", "unknown", 3)),
        ("format: 2\nlabeler: consensus", ("prototype", "auto", "unknown", 3)),
        ("format: 2\ncommittee: {threshold: 0.9}", ("prototype", "committee", "even", 3)),
        ("format: 2\nextends: tcpl-paper", ("prototype", "committee", "unknown", 10)),
        ("format: 1\nprototype: {guide: on}", ("prototype", "committee", "even", 10)),
    ],
)
def test_a_recipe_keeps_its_method_or_is_told_of_the_successor(tmp_path, caplog, text, method):
    (tmp_path / "mine.yaml").write_text(text)
    config = settings.resolve(tmp_path / "mine.yaml", {})
    assert (config.head, config.labeler, config.class_shares, config.prototype.per_class) == method
    assert ("takes its place" in caplog.text) == (method[:2] == ("prototype", "auto"))


@each(RUNS)
def test_it_gives_the_answers_that_it_gave(run):
    expected = {name: row | {"confidence": None} for name, row in read_json(run / "expected.json").items()}
    found = answers(run, run / "images" if run.name == "unknown" else run.parent / "target")
    assert {name: row | {"confidence": None} for name, row in found.items()} == {
        name: pytest.approx(row, abs=1e-3) for name, row in expected.items()
    }
    assert ("(unknown)" in {row["label"] for row in found.values()}) == (run.name == "unknown")


@each(WITH_THEIR_DATA)
def test_its_checkpoint_is_resumed(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "model.safetensors").unlink()
    metrics = tcpl_plugin.train(run.parent / "source", run.parent / "target", out=copy, resume=True)
    assert metrics["resumed_from_step"] == settings.stored(run / "config.yaml").steps
    assert differing(*(StoredRun(folder, "cpu").classifier.head.state_dict() for folder in (copy, run))) == []


@each(WITH_THEIR_DATA)
def test_its_recipe_trains_and_it_goes_on_without_its_source(run, tmp_path):
    source, target = run.parent / "source", run.parent / "target"
    tcpl_plugin.train(source, target, out=tmp_path / "again", recipe=run / "config.yaml", steps=4)
    assert StoredRun(tmp_path / "again", "cpu").card.preprocessing == StoredRun(run, "cpu").card.preprocessing
    metrics = tcpl_plugin.train(target=target, out=tmp_path / "next", from_run=run, steps=20)
    assert metrics["target_accuracy"] >= tcpl_plugin.load(run).evaluate(target)["accuracy"]


def store_runs(folder):
    source = write_domain(folder / "source", seed=0, counts=3, size=(16, 16))
    target = write_domain(folder / "target", seed=1, counts=2, size=(16, 16), ground=110)
    small = {"freeze_backbone": True, "steps": 200}  # a frozen backbone keeps the checkpoints small
    labels = write_labels(folder / "labels.csv", [(next((target / "mug").iterdir()), "mug")])
    narrow = {"prototype": {"prototype.channels": 16}, "memory": {"memory.width": 16}}
    for head, own in ({"examples": {"labels": labels}} | narrow).items():
        tcpl_plugin.train(source, target, out=(run := folder / head), head=head, **TINY | small | own)
        (run / "expected.json").write_text(json.dumps(answers(run, target), indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store_runs(Path(scratch))
        shutil.copytree(scratch, STORED / f"format-{FORMAT}", ignore=shutil.ignore_patterns(".tcpl-*"))
