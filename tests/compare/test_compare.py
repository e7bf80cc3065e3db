"""`tcpl compare` and `tcpl rank`."""

import csv
import json
import shutil
import statistics
from collections import Counter

import pytest
import torch
from synthetic import TINY, flags, read_json, write_domain

from tcpl_plugin import TcplError, load
from tcpl_plugin.compare import compare as comparing
from tcpl_plugin.compare import zero_shot
from tcpl_plugin.compare.grid import plan
from tcpl_plugin.compare.shapes import kept_rows
from tcpl_plugin.config import recipes
from tcpl_plugin.report.comparison import write_comparison
from tcpl_plugin.utils.outputs import Output


@pytest.fixture
def compare(tcpl, source, target, tmp_path):
    def run(*arguments, **changes):
        data = [] if "--tasks" in arguments else ["--source", source, "--target", target]
        ended = tcpl("compare", *data, "--out", tmp_path / "out", *flags(TINY | changes), *arguments)
        return ended, list(csv.DictReader((tmp_path / "out" / "results.csv").read_text(encoding="utf-8").splitlines()))

    return run


def test_the_default_methods_share_their_steps_and_report_the_last_model(compare, target, tmp_path):
    ended, rows = compare()
    assert ended.status == 0
    assert list(rows[0])[:4] == ["method", "task", "seed", "accuracy"]
    assert [row["method"] for row in rows] == ["source-only", "dann", "cdan", "mdd", "mcc", "tcpl", "idc"]
    assert "oracle" not in ended.out.lower()
    for row in rows:
        run = tmp_path / "out" / row["method"] / "day-to-dusk" / "0"
        assert float(row["accuracy"]) == load(run).evaluate(target)["accuracy"]


def test_recipes_with_their_own_lengths_get_the_same_steps_and_weights(tmp_path):
    cells = plan(
        tmp_path,
        ["default", "tcpl-ablations", "idc-ablations"],
        [],
        [],
        None,
        {"dataset": "office31", "source": tmp_path, "target": tmp_path},
    )
    assert {(cell.config.steps, cell.config.backbone) for cell in cells} == {(3000, "resnet50.tv_in1k")}
    assert (
        len(
            {
                tuple(cell.config.committee.model_dump(include={"confidence", "prediction", "prototype"}).values())
                for cell in cells
            }
        )
        == 8
    )
    assert all(cell.config.uses_committee for cell in cells if cell.method.name.startswith("tcpl-balanced"))


def test_with_the_foundation_recipe_all_methods_read_the_same_features(tmp_path, monkeypatch):
    monkeypatch.setattr(zero_shot, "reads_text", lambda backbone: "siglip" in backbone)
    cells = plan(tmp_path, ["default", "tcpl-balanced"], [], [], "foundation", {})
    assert [cells[0].method.name, cells[-1].method.name] == ["zero-shot", "foundation"]
    features = {
        (c.config.backbone, c.config.freeze_backbone, c.config.crop_fraction, c.config.pooled_output) for c in cells
    }
    assert features == {("google/siglip-base-patch16-224", True, 1, True)}
    assert plan(tmp_path, ["default"], [], [], "foundation", {"text": "off"})[0].method.name == "source-only"


def test_zero_shot_gives_each_image_the_nearest_name(compare, source, tmp_path, monkeypatch):
    ended, (row,) = compare("--methods", "zero-shot")
    assert (ended.status, "needs a SigLIP or a CLIP" in row["error"]) == (1, True)
    monkeypatch.setattr(zero_shot, "text_scorer", lambda *_: lambda pooled: torch.eye(3)[[2] * len(pooled)])
    target = write_domain(tmp_path / "mugs", seed=2, counts=[1, 1, 6])
    _, (row,) = compare("--methods", "zero-shot", "--target", target)
    assert [float(row[name]) for name in ("accuracy", "class_accuracy", "macro_f1")] == pytest.approx(
        [75, 100 / 3, 200 / 7]
    )


@pytest.mark.parametrize(
    ("key", "best", "second", "doubted"),
    [
        ("accuracy", [90, 90.2], [85, 85.2], False),
        ("accuracy", [90, 90.2], [89.5, 89.7], True),
        ("accuracy", [88, 92], [83, 87], True),  # 5 points, where two standard errors are 5.66
        ("consensus", [0.9], [0.8], False),
        ("consensus", [0.9], [0.88], True),
    ],
)
def test_the_best_is_bold_and_a_narrow_lead_is_doubted(tmp_path, key, best, second, doubted):
    empty = dict.fromkeys(["accuracy", "class_accuracy", "macro_f1", "h_score"]) | {"task": "a→b", "shape": "whole"}
    rows = [
        empty | {"method": method, "seed": seed, "seconds": 1, key: value}
        for method, values in {"second": second, "best": best}.items()
        for seed, value in enumerate(values)
    ]
    write_comparison(rows, tmp_path, "consensus", Output("compare"))
    sentence = "The lead of best is too close to trust. These may be as good: second."
    assert (sentence in (tmp_path / "results.md").read_text(encoding="utf-8")) == doubted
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
        ("tcpl+linear", "linear", "none", True),
    ]
    assert cells[2].config.prototype.pool_sizes == (1, 2)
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
        config = recipes.stored(tmp_path / "out" / method / f"day-to-dusk,{shape}" / seed / "config.yaml")
        with getattr(config, role).open(encoding="utf-8") as listed:
            return Counter(row["label"] for row in csv.DictReader(listed))

    tail = counts("source-only", "tail", "0", "target")
    assert sorted(tail.values()) == [1, 2, 8]
    assert counts("tcpl+unknown=on", "tail", "0", "target") == tail != counts("source-only", "tail", "1", "target")
    assert [len(counts("source-only", "partial", "0", role)) for role in ("source", "target")] == [3, 2]
    assert [len(counts("source-only", "open", "0", role)) for role in ("source", "target")] == [2, 3]
    assert {row["task"] for row in rows if row["h_score"]} == {"day→dusk open"}
    assert compare(*arguments, steps=1)[1] == rows


def test_it_survives_a_failed_cell_and_then_repeats_only_that(compare, monkeypatch):
    tried, train = [], comparing.train

    def fail_once(**settings):
        tried.append(settings["alignment"])
        return 1 / 0 if tried == ["dann"] else train(**settings)

    monkeypatch.setattr(comparing, "train", fail_once)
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


def test_array_jobs_and_devices_share_the_cells(compare):
    methods = ["--methods", "source-only", "dann", "mcc"]
    assert [row["method"] for row in compare(*methods, "--shard", "2/2")[1]] == ["dann"]
    ended, rows = compare(*methods, "--devices", "cpu", "cpu")
    assert (ended.status, len(rows)) == (0, 3)


def test_snapshots_add_an_oracle_column_that_is_marked_so(compare, target, tmp_path):
    ended, (row,) = compare("--methods", "tcpl", snapshots=2, steps=30)
    run = tmp_path / "out" / "tcpl" / "day-to-dusk" / "0"
    accuracies = [load(model).evaluate(target)["accuracy"] for model in [*sorted(run.glob("snapshots/*")), run]]
    assert len(accuracies) == 3
    assert (float(row["accuracy"]), float(row["oracle_accuracy"])) == (accuracies[-1], max(accuracies))
    result = read_json(run / "result.json")
    assert float(row["consensus"]) == read_json(run / "metrics.json")["estimated_accuracy"] / 100
    assert (
        float(row["chosen_accuracy"]) == max([*result["snapshots"], result], key=lambda m: m["consensus"])["accuracy"]
    )
    assert "Oracle (uses target labels)" in ended.out


def test_without_labels_the_validator_ranks(compare, tcpl, train, trained, target, tmp_path):
    (tmp_path / "flat").mkdir()
    for image in target.glob("*/*"):
        shutil.copy(image, tmp_path / "flat")
    ended, (row,) = compare("--methods", "mcc", "--target", tmp_path / "flat")
    assert row["accuracy"] == ""
    assert "No target labels" in ended.out

    poor, good = train(steps=2, snapshots=1), trained("prototype")
    ranked = json.loads(tcpl("rank", poor, good, "--target", tmp_path / "flat").out)
    assert len(ranked) == 3
    accuracies = [load(entry["run"]).evaluate(target)["accuracy"] for entry in ranked]
    assert accuracies == sorted(accuracies, reverse=True) != sorted(accuracies)
    assert [100 * entry["consensus"] for entry in ranked] == pytest.approx(accuracies, abs=10)
    of_good = next(entry for entry in ranked if entry["run"] == str(good))
    assert of_good["class_ami"] == pytest.approx(read_json(good / "metrics.json")["validators"]["class_ami"])
