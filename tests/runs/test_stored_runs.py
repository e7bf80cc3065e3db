"""Runs that earlier versions wrote, kept in tests/stored, still answer, explain and resume as they did.

Never rewrite a folder there. When the format changes, add one with `python tests/test_stored_runs.py`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from synthetic import TINY, differing, read_json, write_domain

import tcpl_plugin
from tcpl_plugin.config import recipes
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.formats import FORMAT

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(model.parent for model in STORED.glob("*/*/model.safetensors"))
each_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")


def answers(run, images):
    model = tcpl_plugin.load(run, device="cpu")
    found = {item.path.name: {"label": item.label, "confidence": item.confidence} for item in model.predict(images)}
    for explanation in model.explain(images) if run.name != "linear" else []:
        assert explanation.evidence[0].picture.file.is_file()
        found[explanation.path.name] |= {"score": explanation.score, "first": explanation.evidence[0].origin.name}
    return found


def test_every_format_has_a_run_of_each_head():
    wanted = {(f"format-{n + 1}", head) for n in range(FORMAT) for head in ("linear", "prototype", "memory")}
    assert wanted <= {run.parts[-2:] for run in RUNS}


@pytest.mark.parametrize("first_line", ["", "format: 1"])
@pytest.mark.parametrize("base", ["tcpl", "source-only"])
def test_a_recipe_of_format_1_fine_tunes_as_it_did(tmp_path, base, first_line):
    (tmp_path / "mine.yaml").write_text(f"{first_line}\nextends: {base}\nsteps: 10\n")
    then, now = recipes.resolve(tmp_path / "mine.yaml", {}), recipes.resolve(base, {})
    assert (then.optimizer.lr, then.optimizer.backbone_factor, then.optimizer.warmup) == (1e-3, 0.1, 0)
    assert (then.freeze_batch_norm, then.labeler) == (False, "committee")
    assert (now.freeze_batch_norm, now.labeler) == (True, "consensus")


@each_run
def test_it_gives_the_answers_that_it_gave(run):
    expected = read_json(run / "expected.json")
    assert answers(run, run.parent / "target") == {name: pytest.approx(row, abs=1e-3) for name, row in expected.items()}


@each_run
def test_its_checkpoint_and_recipe_are_read(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "model.safetensors").unlink()
    metrics = tcpl_plugin.train(run.parent / "source", run.parent / "target", out=copy, resume=True)
    assert metrics["resumed_from_step"] == recipes.resolve(run / "config.yaml", {}).steps
    assert differing(*(StoredRun(folder, "cpu").classifier.head.state_dict() for folder in (copy, run))) == []


def store_runs(folder):
    source = write_domain(folder / "source", seed=0, counts=3, size=(16, 16))
    target = write_domain(folder / "target", seed=1, counts=2, size=(16, 16), ground=110)
    small = {"freeze_backbone": True, "steps": 200}  # a frozen backbone keeps the checkpoints small
    for head, alignment in {"linear": "mdd", "prototype": "cdan", "memory": "dann"}.items():
        run = folder / head
        tcpl_plugin.train(source, target, out=run, head=head, alignment=alignment, **TINY | small)
        (run / "expected.json").write_text(json.dumps(answers(run, target), indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store_runs(Path(scratch))
        shutil.copytree(scratch, STORED / f"format-{FORMAT}", ignore=shutil.ignore_patterns(".tcpl-*"))
