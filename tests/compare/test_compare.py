"""`tcpl compare`."""

import importlib
import runpy
import shutil
import statistics
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from synthetic import CLASSES, TINY, flags, read_rows, write_domain, write_labels

from tcpl_plugin import TcplError, load
from tcpl_plugin.compare import compare as comparing
from tcpl_plugin.compare import grid
from tcpl_plugin.compare.grid import plan
from tcpl_plugin.compare.shapes import kept_rows
from tcpl_plugin.config.settings import flattened
from tcpl_plugin.nn.registry import LOSSES
from tcpl_plugin.report.comparison import write_comparison
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.settings import stored
from tcpl_plugin.utils.outputs import Output


@pytest.fixture
def compare(tcpl, source, target, tmp_path):
    def run(*arguments, **changes):
        data = (
            []
            if "--tasks" in arguments
            else ["--source", source, *["--target", target] * ("--target" not in arguments)]
        )
        ended = tcpl("compare", *data, "--out", tmp_path / "out", *flags(TINY | changes), *arguments)
        return ended, read_rows(tmp_path / "out" / "results.csv")

    return run


def test_the_default_methods_share_their_steps_and_are_named_as_in_a_paper(compare, target, tmp_path):
    ended, rows = compare()
    assert ended.status == 0
    assert list(rows[0])[:4] == ["method", "task", "seed", "accuracy"]
    assert {row["method"]: row["title"] for row in rows[5:]} == {
        "shot": "SHOT",
        "spl": "SPL",
        "label-propagation": "Label propagation",
        "tcpl-paper": "TCPL",
        "idc-paper": "IDC",
        "nearest-examples": "Nearest examples (ours)",
    }
    assert {row["steps"] for row in rows} == {"6"}
    for row in rows:
        run = tmp_path / "out" / row["method"] / "day-to-dusk" / "0"
        assert float(row["accuracy"]) == load(run).evaluate(target)["accuracy"]


def test_on_a_public_dataset_methods_share_the_backbone_and_keep_their_schedules(tmp_path):
    def planned(**settings):
        methods = ["dann", "mcc", "idc-paper", "tcpl-paper", "nearest-examples"]
        cells = plan(tmp_path, methods, [], [], None, {"source": tmp_path, "target": tmp_path} | settings)
        assert len({(cell.config.backbone, cell.config.preprocessing) for cell in cells}) == 1
        return [cell.config.with_steps(320, 320).steps for cell in cells]

    assert planned(dataset="office31") == [20000, 10000, 4000, 2500, 3000]
    assert planned(dataset="visda") == [30000, 30000, 5000, 2500, 10000]
    assert planned(dataset="office31", steps=7) == [7] * 5
    assert planned(dataset="office31", freeze_backbone=True) == [600] * 5
    assert planned() == [3000] * 5


@pytest.mark.parametrize("group", ["tcpl-ablations", "idc-ablations"])
def test_each_row_of_an_ablation_differs_from_the_next_in_one_setting(tmp_path, group):
    rows = [flattened(cell.config.model_dump()) for cell in plan(tmp_path, [group], [], [], None, {})]
    assert [sum(row[key] != following[key] for key in row) for row, following in pairwise(rows)] == [1] * len(rows[1:])


def test_only_the_papers_recipes_bear_their_names(tmp_path):
    (own := tmp_path / "tcpl-paper.yaml").write_text("steps: 5")
    methods = ["tcpl", "idc", "cdan+prototype+pl", "spl", str(own)]
    cells = plan(tmp_path, methods, [], [], None, {"class_shares": "even", "labeler": "committee"})
    assert [cell.title for cell in cells] == [
        "Prototypes (ours), even class shares",
        "Memory (ours)",
        "CDAN, prototype head, our labeler, even class shares",
        "SPL",
        "tcpl-paper.yaml, even class shares",
        "Nearest examples (ours), TCPL's committee, even class shares",
    ]


def test_a_flag_for_the_committee_gives_no_row_another_labeler(tmp_path):
    cells = plan(tmp_path, ["spl", "nearest-examples", "tcpl-paper"], [], [], None, {"committee.threshold": 0.5})
    assert [cell.config.labeler for cell in cells] == ["spl", "auto", "committee"]
    assert cells[2].config.committee.threshold == 0.5


def test_rows_with_class_names_and_rows_without_have_rivals_of_their_own_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "reads_text", lambda backbone: "siglip" in backbone)
    cells = plan(tmp_path, ["default"], [], [], "foundation", {})
    assert {(c.config.backbone, c.config.freeze_backbone) for c in cells} == {("google/siglip-base-patch16-224", True)}
    with_names = {cell.method.name for cell in cells if cell.reads_class_names}
    assert with_names == {cell.method.name for cell in cells if cell.config.text}
    assert with_names >= {"zero-shot", "label-propagation", "nearest-examples"}
    assert {cell.method.name for cell in cells} - with_names >= {"dann", "tcpl-paper", "nearest-examples+text=off"}
    without, named = tables(tmp_path, {"dann": [70], "ours": [90], "zero-shot": [95]}, names=["ours", "zero-shot"])
    assert ("dann" in without, "ours" in without, "dann" in named, "ours" in named) == (True, False, False, True)


def test_zero_shot_gives_each_image_the_nearest_name(compare, source, tmp_path, monkeypatch):
    ended, (row,) = compare("--methods", "zero-shot")
    assert (ended.status, "needs a SigLIP or a CLIP" in row["error"]) == (1, True)
    monkeypatch.setattr(grid, "text_scorer", lambda *_: lambda pooled: torch.eye(3)[[2] * len(pooled)])
    target = write_domain(tmp_path / "mugs", seed=2, counts=[1, 1, 6])
    _, (row,) = compare("--methods", "zero-shot", "--target", target)
    assert [float(row[name]) for name in ("accuracy", "class_accuracy", "macro_f1")] == pytest.approx(
        [75, 100 / 3, 200 / 7]
    )


def tables(folder, accuracies, names=(), sampling_error=0):
    """The Markdown of each method's accuracies by seed, split where the rows with class names begin."""
    common = dict.fromkeys(["class_accuracy", "macro_f1", "h_score"]) | {"task": "a→b", "shape": "whole"}
    common |= {"seconds": 1, "steps": 1, "backbone": "net", "sampling_error": sampling_error}
    rows = [
        common | {"method": name, "title": name, "seed": seed, "accuracy": value, "reads_class_names": name in names}
        for name, values in accuracies.items()
        for seed, value in enumerate(values)
    ]
    write_comparison(rows, folder, "source-only", Output("compare"))
    return (folder / "results.md").read_text(encoding="utf-8").split("With class names")


@pytest.mark.parametrize(
    ("best", "second", "sampling_error", "doubted"),
    [
        ([90, 90.2], [85, 85.2], 0, False),
        ([90, 90.2], [89.5, 89.7], 0, True),
        ([88, 92], [83, 87], 0, True),  # 5 points, where two standard errors are 5.66
        ([90], [80], 11, True),  # as on 20 labels
    ],
)
def test_the_best_is_bold_and_a_narrow_lead_is_doubted(tmp_path, best, second, sampling_error, doubted):
    (markdown,) = tables(tmp_path, {"second": second, "best": best}, sampling_error=sampling_error)
    assert ("The lead of best is too close to trust. These may be as good: second." in markdown) == doubted
    *_, top, _, middle, plain, bold, bottom, _, _ = (tmp_path / "results.tex").read_text().splitlines()
    assert (top, middle, bottom) == (r"\toprule", r"\midrule", r"\bottomrule")
    assert (plain.count(r"\textbf"), bold.count(r"\textbf"), bold.startswith(r"best & \textbf{")) == (0, 1, True)


def test_methods_are_named_by_their_parts(tmp_path):
    cells = plan(
        tmp_path,
        ["cdan+memory+pl", "prototype+mcc+seed=9", "tcpl+mdd+prototype.pool_sizes=1,2"],
        [],
        [],
        None,
        {"head": "linear"},
    )
    assert [(c.method.name, c.config.head, c.config.alignment, c.config.pseudo_labels) for c in cells] == [
        ("cdan+memory+pl", "memory", "cdan", True),
        ("prototype+mcc+seed=9", "prototype", "mcc", False),
        ("tcpl+mdd+prototype.pool_sizes=1,2", "prototype", "mdd", True),
        ("nearest-examples+linear", "linear", "none", True),
    ]
    assert cells[2].config.prototype.pool_sizes == (1, 2)
    assert plan(tmp_path, ["cdan+mcc"], [], [], None, {})[0].config.alignments == ["cdan", "mcc"]
    with pytest.raises(TcplError, match="Did you mean 'memory'"):
        plan(tmp_path, ["cdan+memroy"], [], [], None, {})


def test_tables_give_the_mean_and_deviation_over_seeds(compare, source, tmp_path):
    tasks = ["--data-root", source.parent, "--tasks", "day:dusk", "dusk:day"]
    _, rows = compare(*tasks, "--methods", "tcpl+committee.weight=1", "--seeds", 0, 1, 2, steps=2)
    means = [statistics.mean(float(row["accuracy"]) for row in rows if row["seed"] == seed) for seed in "012"]
    entry = f"{statistics.mean(means):.1f} ± {statistics.stdev(means):.1f}"
    assert statistics.stdev(means) > 0
    assert f"| {entry} |" in (tmp_path / "out" / "results.md").read_text(encoding="utf-8")
    latex = (tmp_path / "out" / "results.tex").read_text(encoding="ascii")
    assert entry.replace("±", r"$\pm$") in latex
    assert r"accuracies, \%" in latex
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("shape", "counts"),
    [("tail", [40, 19, 9, 4, 2]), ("partial", [40, 40, 0, 0, 0]), ("open", [40, 40, 40, 0, 0])],
)
def test_a_shape_keeps_this_many_of_each_class(shape, counts):
    names, digests = list("abcde") * 40, list(map(str, range(200)))
    rows, other_draw = (kept_rows(shape, names, digests, "dbeac", draw) for draw in (0, 1))
    assert [Counter(names[row] for row in rows)[name] for name in "dbeac"] == counts
    assert (rows != other_draw) == (shape == "tail")


def test_every_method_gets_the_same_cut_and_each_seed_another(compare, tmp_path):
    arguments = "--methods", "source-only", "tcpl+unknown=on", "--shapes", "tail", "partial", "open", "--seeds", 0, 1
    ended, rows = compare(*arguments, steps=1)
    assert ended.status == 0

    def counts(method, shape, seed, role):
        config = stored(tmp_path / "out" / method / f"day-to-dusk,{shape}" / seed / "config.yaml")
        return Counter(row["label"] for row in read_rows(getattr(config, role)))

    tail = counts("source-only", "tail", "0", "target")
    assert sorted(tail.values()) == [1, 2, 8]
    assert counts("tcpl+unknown=on", "tail", "0", "target") == tail != counts("source-only", "tail", "1", "target")
    assert [len(counts("source-only", "partial", "0", role)) for role in ("source", "target")] == [3, 2]
    assert [len(counts("source-only", "open", "0", role)) for role in ("source", "target")] == [2, 3]
    assert {row["task"] for row in rows if row["h_score"]} == {"day→dusk open"}
    by_cell = {(row["method"], row["task"], row["seed"]): float(row["accuracy"]) for row in rows}
    worst = min(
        value - by_cell["source-only", *cell[1:]] for cell, value in by_cell.items() if cell[0] != "source-only"
    )
    assert f"| {worst:+.1f} |" in ended.out
    assert compare(*arguments, steps=1)[1] == rows


def test_it_survives_a_failed_cell_and_then_repeats_only_that(compare, monkeypatch):
    tried, train = [], comparing.train_task

    def fail_once(config, *arguments, **how):
        tried.append(config.alignment)
        return 1 / 0 if tried == ["dann"] else train(config, *arguments, **how)

    monkeypatch.setattr(comparing, "train_task", fail_once)
    ended, rows = compare("--methods", "dann", "mcc")
    assert ended.status == 1
    assert [(bool(row["accuracy"]), row["error"]) for row in rows] == [
        (False, "ZeroDivisionError('division by zero')"),
        (True, ""),
    ]
    assert compare("--methods", "dann", "mcc")[0].status == 0
    assert tried == ["dann", "mcc", "dann"]
    ended, _ = compare("--methods", "dann", "mcc", steps=7)
    assert "steps was 6, and is now 7" in ended.err


@pytest.mark.slow
def test_array_jobs_and_devices_share_the_cells(compare):
    methods = ["--methods", "source-only", "dann", "mcc"]
    assert [row["method"] for row in compare(*methods, "--shard", "2/2")[1]] == ["dann"]
    ended, rows = compare(*methods, "--devices", "cpu", "cpu")
    assert (ended.status, len(rows)) == (0, 3)


def test_without_labels_nothing_is_ranked_until_a_test_gives_some(compare, target, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for image in target.glob("*/*"):
        shutil.copy(image, flat)
    arguments = "--methods", "mcc", "dann", "--target", flat
    ended, rows = compare(*arguments)
    assert ([row["accuracy"] for row in rows], "No target labels" in ended.out) == (["", ""], True)
    assert "textbf" not in (tmp_path / "out" / "results.tex").read_text()
    _, scored = compare(*arguments, "--test", target)
    run = tmp_path / "out" / "mcc" / "day-to-flat" / "0"
    assert (float(scored[0]["accuracy"]), scored[0]["seconds"]) == (
        load(run).evaluate(target)["accuracy"],
        rows[0]["seconds"],
    )


@pytest.mark.parametrize("flag", ["--target", "--test"])
def test_other_labels_are_scored_anew(compare, target, tmp_path, flag):
    def accuracy(name):
        labels = write_labels(tmp_path / "labels.csv", [(image, name) for image in sorted(target.glob("*/*"))])
        return float(compare("--methods", "mcc", flag, labels)[1][0]["accuracy"])

    assert sum(map(accuracy, CLASSES)) == pytest.approx(100)  # each answer is right under one of the three


def test_edited_class_names_are_trained_on_anew(compare, tmp_path, monkeypatch):
    trained, train = [], comparing.train_task

    def watch(*arguments, **how):
        trained.append(metrics := train(*arguments, **how))
        return metrics

    monkeypatch.setattr(comparing, "train_task", watch)
    for text in ("a cup", "a cup", "a beaker"):
        (tmp_path / "names.csv").write_text(f"class,text\nmug,{text}\n")
        assert compare("--methods", "spl", "--class-names", tmp_path / "names.csv")[0].status == 0
    assert [metrics["resumed_from_step"] for metrics in trained] == [0, 0]


def test_a_method_whose_code_was_edited_is_trained_anew(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(LOSSES, "_parts", dict(LOSSES._parts))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    run, logged = RunFolder(tmp_path / "out" / "mine" / "day-to-dusk" / "0"), []
    for value in (1, 2):
        code = f"class Mine(t.Loss):\n    def forward(self, s, _): return 0 * s.logits.sum() + {value}\n"
        (tmp_path / "mine.py").write_text(f"import tcpl_plugin as t\n{code}t.register_loss('mine', Mine)")
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        importlib.import_module("mine")
        assert compare("--methods", "mine")[0].status == 0
        logged.append(run.read_log()[-1]["losses"]["alignment"])
    assert logged == [1, 2]


def test_the_example_with_a_bank_of_target_features_gets_a_row(source, target, tmp_path, monkeypatch):
    script = Path(__file__).parents[2] / "examples" / "target_bank.py"
    data = ["--source", source, "--target", target, "--out", tmp_path, *flags(TINY)]
    monkeypatch.setattr(LOSSES, "_parts", dict(LOSSES._parts))
    monkeypatch.setattr(sys, "argv", list(map(str, [script, "compare", *data, "--methods", "neighbours"])))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "\n| neighbours | " in (tmp_path / "results.md").read_text(encoding="utf-8")
    run = RunFolder(tmp_path / "neighbours" / "day-to-dusk" / "0")
    bank = torch.load(run.checkpoint)["trainer"]["method"]["terms.alignment.features"]
    assert bank.norm(dim=1).tolist() == pytest.approx([1] * 24, abs=1e-5)
    assert run.read_log()[-1]["losses"]["alignment"] > 0
    assert len(script.read_text().splitlines()) < 60
