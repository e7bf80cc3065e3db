"""Checking a run with a few labels: `suggest`, `evaluate`, `--test` and `predict --least-accuracy`."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from synthetic import read_json, read_rows, write_domain, write_labels

from tcpl_plugin import load
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.records import TargetRecord

LEARNED = {"steps": 40, "optimizer.lr": 5e-3}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("large") / "dusk", seed=2, ground=80, counts=20)


def with_a_worse_baseline(run, count):
    """As if the baseline had been wrong on `count` images, on which the run is right."""
    record = TargetRecord.read(file := RunFolder(run).target_record)
    wrong = {key: (answer + 1) % 3 for key, answer in sorted(record.answers.items())[:count]}
    replace(record, baseline=record.answers | wrong).write(file)
    return run


@pytest.fixture(scope="module")
def run(train, large):
    folder = train(target=large, **LEARNED)
    assert read_json(folder / "metrics.json")["target_accuracy"] == 100
    return with_a_worse_baseline(folder, 30)


@pytest.fixture
def suggested(tcpl, run, tmp_path):
    """A sheet with the true labels filled in, but for the `blank` rows."""

    def suggest(name, count, *flags, blank=(), of=run):
        sheet = tmp_path / f"{name}.csv"
        assert tcpl("suggest", of, "--count", count, "--out", sheet, *flags).status == 0
        rows = [
            row | {"label": "" if number in blank else Path(row["path"]).parent.name}
            for number, row in enumerate(read_rows(sheet))
        ]
        with sheet.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
        return sheet

    return suggest


def paths(sheet):
    return [row["path"] for row in read_rows(sheet)]


def test_changed_answers_give_a_verdict_and_no_accuracy(tcpl, run, suggested):
    sheet = suggested("changed", 12, "--changed")
    assert list(read_rows(sheet)[0]) == ["path", "label", "drawn"]
    ended = tcpl("evaluate", run, sheet)
    result = json.loads(ended.out)
    assert (result["verdict"], result["gain"], result["changed_share"]) == ("helped", 50, 0.5)
    assert result["accuracy"] is result["baseline_accuracy"] is None
    assert 25 < result["gain_interval"][0] < 50
    assert "It helped: +50.0 points" in ended.err


def test_changed_answers_give_no_accuracy_even_without_their_column(run, suggested, tmp_path):
    sheet = suggested("changed", 12, "--changed")
    bare = write_labels(tmp_path / "bare.csv", [(row["path"], row["label"]) for row in read_rows(sheet)])
    assert load(run).evaluate(bare) == load(run).evaluate(sheet)


def test_a_part_of_the_target_speaks_only_for_images_like_its_own(run, large, tmp_path):
    result = load(run).evaluate(write_labels(tmp_path / "mugs.csv", [(file, "mug") for file in large.glob("mug/*")]))
    assert result["gain"] == pytest.approx(result["accuracy"] - result["baseline_accuracy"])
    assert result["gain_interval"][0] < result["gain"]


def test_the_unlabelled_rest_of_a_file_may_have_any_label(run, large, tmp_path):
    rows = [(file, "mug" * (file.parent.name == "mug")) for file in large.glob("*/*")]
    result = load(run).evaluate(write_labels(tmp_path / "part.csv", rows))
    assert (result["images"], result["gain"]) == (20, None)
    assert result["accuracy_interval"][0] < 100 / 3


def test_source_images_do_not_judge(run, large, source, caplog):
    assert load(run).evaluate([large, source]) == load(run).evaluate(large)
    assert load(run).evaluate(source)["gain"] is None
    assert "this is the accuracy on training images" in caplog.text


def test_a_labelled_target_gives_the_exact_gain(run, large):
    result = load(run).evaluate(large)
    assert (result["accuracy"], result["baseline_accuracy"], result["gain_interval"]) == (100, 50, [50, 50])


def test_changed_answers_of_another_run_stand_for_nothing(run, suggested, tmp_path):
    sheet, other = suggested("changed", 12, "--changed"), shutil.copytree(run, tmp_path / "other")
    result = load(with_a_worse_baseline(other, 40)).evaluate(sheet)
    assert (result["verdict"], result["accuracy"]) == ("unsure", None)


def test_each_sample_is_fresh_and_a_filled_sheet_is_kept(refused, run, suggested):
    first, second = (suggested(name, 20, "--random") for name in ("first", "second"))
    assert paths(first) != paths(second)
    assert "changed since" in refused("suggest", run, "--random", "--count", 5, "--out", first)


def test_a_sheet_is_replaced_once_the_run_holds_all_that_was_filled_in(refused, train, run, large, suggested):
    sheet = suggested("useful", 4)
    assert "changed since" in refused("suggest", run, "--count", 4, "--out", sheet)
    first, taught, text = paths(sheet), train(target=large, labels=sheet, steps=2), sheet.read_text("utf-8")
    sheet.write_text(text.replace("drawn", "drawn,note"), "utf-8")
    assert "changed since" in refused("suggest", taught, "--count", 4, "--out", sheet)
    sheet.write_text(text, "utf-8")
    assert not set(first) & set(paths(suggested("useful", 4, of=taught)))
    assert "changed since" in refused("suggest", taught, "--count", 4, "--out", sheet)


def test_a_mistyped_label_is_neither_a_new_class_nor_an_error_of_the_run(refused, run, suggested, tmp_path):
    sheet = suggested("check", 60, "--random")
    sheet.write_text(sheet.read_text("utf-8").replace(",back_pack,", ",back_pak,", 1), "utf-8")
    for command in (["evaluate", run], ["train", "--from", run, "--out", tmp_path / "next", "--labels"]):
        assert "'back_pak'. Did you mean 'back_pack'?" in refused(*command, sheet)


def test_skipped_rows_widen_the_interval_but_rows_not_reached_do_not(run, suggested):
    blanks = {"whole": (10, ()), "stopped": (15, range(10, 15)), "skipped": (15, range(5))}
    whole, stopped, skipped = (
        load(run).evaluate(suggested(name, count, "--random", blank=blank))["accuracy_interval"][0]
        for name, (count, blank) in blanks.items()
    )
    assert skipped < stopped == whole


def test_images_for_teaching_avoid_those_for_checking_and_never_judge(train, run, large, suggested, refused, tmp_path):
    check, useful = suggested("check", 40, "--random"), suggested("useful", 6)
    assert not set(paths(check)) & set(paths(useful))
    assert load(run).evaluate(useful)["accuracy"] is None
    second = train(target=large, labels=useful, test=check, steps=2)
    assert read_json(second / "metrics.json")["test_images"] == 40
    assert load(second).evaluate(large)["images"] == 54
    assert len(paths(suggested("rest", 60, "--random", of=second))) == 14
    promise = ["--out", tmp_path / "p.csv", "--least-accuracy", 0.9, "--labels"]
    assert "was trained on 6 images" in refused("predict", second, large, *promise, large)


def test_a_biased_test_gives_no_accuracy(train, large, suggested):
    metrics = read_json(train(target=large, test=suggested("useful", 6), steps=2) / "metrics.json")
    assert metrics["test_accuracy"] is None


def test_a_promise_needs_enough_random_labels(tcpl, refused, run, large, source, suggested, tmp_path):
    command = ["predict", run, large, "--out", tmp_path / "p.csv", "--least-accuracy", 0.9, "--labels"]
    assert "are accepted" in tcpl(*command, suggested("thirty", 30, "--random")).out
    assert sum(row["rejected"] == "false" for row in read_rows(tmp_path / "p.csv")) >= 30
    assert "about 12 more labels" in tcpl(*command, suggested("ten", 10, "--random")).err
    assert {row["rejected"] for row in read_rows(tmp_path / "p.csv")} == {"true"}
    assert "not a random sample" in refused(*command, suggested("changed", 30, "--changed"))
    assert "not a random sample" in refused(*command, suggested("useful", 5))
    assert "was trained on 24 images" in refused(*command, source)
    assert "go together" in refused(*command[:-1])


def test_predict_warns_only_of_changed_images(tcpl, run, tmp_path):
    folder = write_domain(tmp_path / "new", seed=3, ground=80, counts=30)
    assert tcpl("predict", run, folder, "--out", tmp_path / "p.csv").err == ""
    write_domain(folder / "other colours", seed=4, ground=80, classes=list("abcdefg"))
    (line,) = tcpl("predict", run, folder, "--out", tmp_path / "p.csv").err.splitlines()
    assert "These 146 images differ" in line


@pytest.mark.parametrize("head", ["examples", "prototype", "memory", "linear"])
def test_blank_and_noise_images_get_low_confidence(trained, target, head):
    noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
    model = load(trained(head))
    empty = model.predict([noise, *(Image.new("RGB", (24, 24), colour) for colour in ("black", "grey", "white"))])
    assert max(item.confidence for item in empty) < 1 / 3 < np.median([one.confidence for one in model.predict(target)])


def test_runs_are_ranked_by_labels_alone(tcpl, refused, train, run, large, suggested, tmp_path):
    untrained, check = (
        train(target=large, head="linear", steps=1, **{"optimizer.lr": 1e-9}),
        suggested("c", 30, "--random"),
    )
    ended = tcpl("rank", untrained, run, "--labels", check)
    best, worst = json.loads(ended.out)
    assert (best, worst["run"], ended.err) == ({"run": str(run), "accuracy": 100, "images": 30}, str(untrained), "")
    assert "too close to trust" in tcpl("rank", run, run).err
    unlabelled = shutil.copytree(large / "mug", tmp_path / "new")
    for data in (unlabelled, suggested("changed", 9, "--changed")):
        assert "Only labels can tell" in refused("rank", untrained, run, "--target", data)
