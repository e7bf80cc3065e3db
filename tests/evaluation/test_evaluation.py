"""Accuracy, rejection and selection, against values worked out by hand."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import f1_score
from synthetic import CLASSES
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tcpl_plugin import load
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.evaluation.predictions import accuracies, fit_calibration, rejection_curve, wilson_interval
from tcpl_plugin.runs import select
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.select import MEASURES


def test_class_accuracy_is_the_mean_over_the_classes_that_occur():
    result = accuracies(np.array([0, 0, 0, 2]), np.array([0, 0, 0, 1]), ["a", "b", "c", "other"])
    assert result.pop("accuracy_interval") == pytest.approx([30.06, 95.44], abs=0.01)
    assert result == {"accuracy": 75, "class_accuracy": 50, "macro_f1": 50, "by_class": {"a": 100, "c": 0}}


def test_the_h_score_and_macro_f1():
    labels, predicted = np.array([0, 0, 0, 0, 1, 2, 2, 2, 2]), np.array([0, 0, 1, 2, 1, 2, 0, 0, 1])
    result = accuracies(labels, predicted, ["a", "b", "other"])
    assert result["h_score"] == pytest.approx(2 * 75 * 25 / (75 + 25))
    assert result["macro_f1"] == pytest.approx(100 * f1_score(labels, predicted, average="macro"))


def test_the_rejection_curve_and_its_area():
    curve = rejection_curve(np.array([False, True, True, False]), np.array([0.1, 0.9, 0.5, 0.7]))
    assert dict(zip(curve["rates"], curve["accuracy"], strict=True))[0.25] == pytest.approx(200 / 3)
    assert curve["area"] == pytest.approx((100 + 50 + 200 / 3 + 50) / 4)
    assert rejection_curve(np.array([True, False]), np.ones(2))["accuracy"] == [50] * 20


def test_isotonic_calibration_pools_what_is_out_of_order():
    knots = fit_calibration(np.array([0.1, 0.4, 0.6, 0.9]), np.array([0, 1, 0, 1]))
    assert np.interp([0.1, 0.4, 0.6, 0.9], *knots).tolist() == [0, 0.5, 0.5, 1]


@pytest.mark.parametrize("head", ["examples", "memory"])
def test_predict_rejects_by_rate_or_threshold_and_evaluate_agrees(tcpl, trained, target, tmp_path, head):
    target = shutil.copytree(target, tmp_path / "mixed")
    mug, pack = (Image.open(min(target.glob(f"{name}/*"))).convert("RGB") for name in ("mug", "back_pack"))
    for number, file in enumerate(sorted(target.glob("mug/*"))):  # images that it is less sure of
        Image.blend(mug, pack.resize(mug.size), 0.3 + number / 20).save(file)

    def predict(*flags):
        assert tcpl("predict", trained(head), target, "--out", tmp_path / "p.csv", *flags).status == 0
        return list(csv.DictReader((tmp_path / "p.csv").read_text(encoding="utf-8-sig").splitlines()))

    rows = predict("--reject-rate", 0.25)
    assert list(rows[0]) == ["path", "label", "confidence", "rejected"]
    rejected, kept = ([float(r["confidence"]) for r in rows if r["rejected"] == mark] for mark in ("true", "false"))
    assert len(rejected) == 6
    assert max(rejected) <= min(kept)
    assert {row["rejected"] for row in predict()} == {"false"}
    confidences = sorted(item.confidence for item in load(trained(head)).predict(target))
    second = sorted(set(confidences))[1]
    assert sum(row["rejected"] == "true" for row in predict("--reject-below", second)) == confidences.index(second)

    scores = json.loads(tcpl("evaluate", trained(head), target).out)
    assert scores["accuracy"] == pytest.approx(100 * np.mean([f"/{r['label']}/" in r["path"] for r in rows]))
    assert scores["rejection"]["accuracy"][0] == pytest.approx(scores["accuracy"])
    assert scores.get("linear", {}).get("calibration") == {"memory": "isotonic", "examples": None}[head]


def test_mean_similarity_equals_the_mean_of_the_whole_matrix():
    source, target = torch.randn(9, 4), torch.randn(7, 4)
    matrix = (F.cosine_similarity(source[:, None], target, dim=2) + 1) / 2
    torch.testing.assert_close(select.mean_similarity(source, target), matrix.mean(1))


def test_selection_at_visdas_size_never_builds_that_matrix():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **named or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    source, target, labels = torch.randn(150_000, 8), torch.randn(55_000, 8), torch.arange(150_000) % 12
    with Watch():
        importance = select.mean_similarity(source, target)
        assert [len(select.most_important(importance, labels, 150, name)) for name in select.STRATEGIES] == [150] * 3
    assert 0 < max(sizes) <= source.numel()


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("top", range(10)), ("proportional", [*range(8), 30, 31]), ("mixed", [*range(6), *range(30, 34)])],
)
def test_strategies(strategy, expected):
    importance, labels = -torch.arange(40.0), torch.tensor([0] * 30 + [1] * 10)
    assert select.most_important(importance, labels, 10, strategy).tolist() == list(expected)


@pytest.mark.parametrize("measure", MEASURES)
def test_select_writes_a_list_that_trains(tcpl, trained, train, tmp_path, measure):
    chosen = tmp_path / "chosen.txt"
    assert tcpl("select", trained("memory"), "--fraction", 0.5, "--measure", measure, "--out", chosen).status == 0
    domain = read_domain(chosen)
    assert len(domain) == 12
    assert domain.numbers == {name: number for number, name in enumerate(CLASSES)}
    assert load(train(source=chosen)).classes == CLASSES


def test_idc_importance_is_value_times_similarity(tcpl, train, tmp_path):
    # With more steps, the keys of a class grow too alike to tell an image's own slot.
    run = train(head="memory", steps=20, memory={"values": "learned", "value_lr": 1e-3})

    def importance(measure):
        outputs = ["--out", tmp_path / "list.txt", "--scores", tmp_path / "scores.csv"]
        tcpl("select", run, "--fraction", 1, "--measure", measure, *outputs)
        rows = csv.DictReader((tmp_path / "scores.csv").read_text(encoding="utf-8-sig").splitlines())
        return torch.tensor([float(row["importance"]) for row in rows])

    bank = StoredRun(run, "cpu").classifier.head.bank
    values = bank.values[bank.images >= 0][bank.images[bank.images >= 0].argsort()]
    assert values.std() > 0
    torch.testing.assert_close(importance("idc"), values * importance("adapted"))


def test_select_keeps_class_names_that_no_folder_gives(tcpl, trained, source, tmp_path):
    for name in CLASSES:
        shutil.copytree(source / name, tmp_path / "nested" / name / "indoors")
    command = ["select", trained("memory"), "--source", tmp_path / "nested", "--fraction", 0.5, "--out"]
    assert "Use a .csv --out" in tcpl(*command, tmp_path / "chosen.txt").err
    assert "warning" not in tcpl(*command, tmp_path / "chosen.csv").err
    chosen = read_domain(tmp_path / "chosen.csv")
    assert chosen.names == [path.parts[-3] for path in chosen.paths]


@pytest.mark.parametrize(("right", "count"), [(0, 7), (1, 1), (3, 10), (98, 100), (500, 500)])
def test_the_accuracys_interval_is_wilsons(right, count):
    low, high = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right, count) == pytest.approx([100 * low, 100 * high])
