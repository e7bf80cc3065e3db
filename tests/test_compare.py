"""`tcpl compare` and `tcpl rank`."""

import csv
import json
import shutil
import statistics
from collections import Counter

import pytest
from synthetic import TINY, flags, read_json

from tcpl_plugin import TcplError, load, recipes
from tcpl_plugin.workflows.comparing import compare as comparing
from tcpl_plugin.workflows.comparing.grid import plan
from tcpl_plugin.workflows.comparing.shapes import kept_rows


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
    assert ranked[0] == pytest.approx({"run": str(good), **read_json(good / "metrics.json")["validators"]})
