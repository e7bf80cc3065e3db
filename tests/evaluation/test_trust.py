"""The verdict, the promised accuracy, the warning of changed images, confidence and a target's health, on arrays."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import betabinom
from torch import nn
from torch.nn import functional as F

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.evaluation.confidence import fit_confidence, fit_reference, has_shifted
from tcpl_plugin.evaluation.health import examine
from tcpl_plugin.evaluation.predictions import wilson_interval
from tcpl_plugin.evaluation.verdict import (
    CHOSEN,
    RANDOM,
    cells,
    changed_pool,
    in_words,
    measure_gain,
    measure_gain_on_sample,
    read_draw,
)
from tcpl_plugin.labelers.proposal import Proposal
from tcpl_plugin.nn.head import Head, HeadOutput
from tcpl_plugin.runs.accepting import threshold_for
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features

BEFORE, AFTER = np.zeros(400, int), (np.arange(400) < 100).astype(int)


def labelled(won, lost, tied=0, skipped=0):
    """Labels for the first of 100 changed answers among 400, and which were drawn."""
    drawn = [1] * won + [0] * lost + [2] * tied + [-1] * skipped
    return np.array(drawn + [-1] * (400 - len(drawn))), np.arange(400) < len(drawn)


def test_without_labels_nothing_is_claimed():
    assert measure_gain(BEFORE, AFTER, *labelled(0, 0)) == {"verdict": "unsure", "gain": None, "gain_interval": None}


@pytest.mark.parametrize(
    ("won", "lost", "verdict", "gain"), [(16, 2, "helped", 17.5), (2, 16, "harmed", -17.5), (10, 8, "unsure", 2.5)]
)
def test_the_gain_is_the_changed_share_times_the_net_wins(won, lost, verdict, gain):
    said = measure_gain(BEFORE, AFTER, *labelled(won, lost, 2))
    low, high = said["gain_interval"]
    assert (said["verdict"], said["gain"]) == (verdict, pytest.approx(gain))
    assert low < gain < high
    assert (low > 0 or high < 0) == (verdict != "unsure")


def test_the_interval_is_near_the_beta_binomials_when_no_change_is_a_tie():
    wins = 17 + betabinom.ppf([0.025, 0.975], 80, 17.5, 3.5)
    assert measure_gain(BEFORE, AFTER, *labelled(17, 3))["gain_interval"] == pytest.approx((2 * wins - 100) / 4, abs=1)


def test_labels_on_every_changed_answer_give_the_exact_gain():
    said = measure_gain(BEFORE, AFTER, *labelled(45, 41, 14))
    assert said == {"verdict": "helped", "gain": 1, "gain_interval": [1, 1]}


def test_a_model_that_is_no_better_is_seldom_called_better():
    generator, truth, verdicts = np.random.default_rng(0), labelled(40, 40, 20)[0], []
    for _ in range(150):
        drawn = np.isin(np.arange(400), generator.permutation(100)[:20])
        verdicts.append(measure_gain(BEFORE, AFTER, np.where(drawn, truth, -1), drawn)["verdict"])
    assert verdicts.count("helped") <= 12
    assert verdicts.count("harmed") <= 12


def test_labels_of_unknown_provenance_stand_for_no_other_image():
    few, most = (measure_gain(BEFORE, AFTER, labelled(won, 0)[0], np.zeros(400, bool)) for won in (20, 80))
    assert few == {"verdict": "unsure", "gain": None, "gain_interval": None}
    assert most == {"verdict": "helped", "gain": 20, "gain_interval": [15, 25]}


def test_skipped_images_count_against_the_claim():
    assert measure_gain(BEFORE, AFTER, *labelled(10, 1))["verdict"] == "helped"
    assert measure_gain(BEFORE, AFTER, *labelled(10, 1, skipped=9))["verdict"] == "unsure"
    assert wilson_interval(8, 10, skipped=2) == [wilson_interval(8, 12)[0], wilson_interval(10, 12)[1]]


def test_a_test_set_gives_the_difference_of_the_accuracies():
    said = measure_gain_on_sample(BEFORE, AFTER, np.maximum(0, labelled(80, 20)[0]))
    margin = 100 * 1.96 * ((0.25 - 0.15**2) / 400) ** 0.5
    assert said["gain"] == pytest.approx(15)
    assert said["gain_interval"] == pytest.approx([15 - margin, 15 + margin], abs=0.3)


def test_an_unchecked_run_ends_with_the_command_that_checks_it():
    metrics = {"verdict": "unsure", "baseline_description": "yours", "changed_images": 7, "changed_share": 0.07}
    words = in_words(metrics, "my run")
    assert "changed 7 of" in words
    assert "The baseline is yours." in words
    assert "tcpl suggest 'my run' --changed --count 7" in words
    assert "tcpl" not in in_words(metrics | {"verdict": "harmed", "gain": -3, "gain_interval": [-5, -1]}, "run")


def sheet(names, drawn):
    return Domain(Path("sheet.csv"), [Path(str(row)) for row in range(len(names))], names, drawn=drawn)


def test_rows_that_were_not_reached_are_no_part_of_the_sample_in_any_order():
    names, drawn = ["a", None, "a", None], cells(RANDOM, 4)
    assert read_draw(sheet(names, drawn)).random.tolist() == [True, True, True, False]
    assert read_draw(sheet(names[::-1], drawn[::-1])).random.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("names", "drawn", "expected"),
    [
        (["a", "b"], [], (True, False, True)),
        (["a", None], [], (False, False, True)),
        (["a", "b"], ["by Ann", "2024"], (True, False, True)),
        (["a", "b"], [CHOSEN] * 2, (False, False, False)),
        (["a", "b"], cells(changed_pool(["y", "x"]), 2), (False, True, False)),
        (["a", "b"], cells(changed_pool(["x"]), 2), (False, False, False)),
    ],
)
def test_how_a_file_was_drawn(names, drawn, expected):
    assert tuple(marks.any() for marks in read_draw(sheet(names, drawn), ["x", "y"])) == expected


def test_a_promise_of_95_percent_takes_45_faultless_labels():
    assert 0.95**45 < 0.1 < 0.95**44
    confidence = np.linspace(1, 0.5, 45)
    assert threshold_for(0.95, confidence, np.ones(45, bool)) == (0.5, 0)
    assert threshold_for(0.95, confidence[:30], np.ones(30, bool)) == (np.inf, 15)
    assert threshold_for(0.95, confidence, np.arange(45) % 2 == 1) == (np.inf, None)


@pytest.mark.parametrize("digits", [1, 6])
def test_the_promise_is_kept_and_many_answers_are_accepted(digits):
    generator = np.random.default_rng(0)
    confidence = generator.uniform(0, 1, 20_000).round(digits)
    correct, shares, misses = generator.uniform(0, 1, 20_000) < 1 - 0.5 * (1 - confidence) ** 2, [], 0
    for drawn in generator.integers(20_000, size=(200, 100)):
        accepted = confidence >= threshold_for(0.9, confidence[drawn], correct[drawn]).confidence
        shares.append(accepted.mean())
        misses += correct[accepted].sum() < 0.9 * accepted.sum()
    assert misses <= 20
    assert np.mean(shares) > 1 / 3  # with every label known, it would be three quarters


def clusters(count, seed, classes=3):
    labels = torch.arange(count) % classes
    noise = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return 1 + 4 * torch.eye(32)[labels] + 0.3 * noise, labels


def test_only_a_changed_batch_is_warned_of():
    reference, batch = fit_reference(*clusters(300, 0)), clusters(100, 1)[0]
    alike = [batch, batch[::3], batch[:25].repeat(4, 1), batch[:1] + 9]
    assert [has_shifted(pooled, reference) for pooled in alike] == [False] * 4
    changed = [batch + torch.eye(32)[9], torch.cat([batch[:80], torch.ones(20, 32)]), torch.ones(50, 32)]
    assert [has_shifted(pooled, reference) for pooled in changed] == [True] * 3


def test_one_class_is_no_change_though_the_run_does_not_tell_it_from_another():
    def six_classes(count, seed):
        pooled, groups = clusters(count, seed)
        labels = torch.arange(count) % 6
        return pooled + 0.7 * torch.eye(32)[10 + labels], groups, labels

    reference, (batch, _, labels) = fit_reference(*six_classes(600, 0)[:2]), six_classes(600, 1)
    assert [has_shifted(batch[labels == label], reference) for label in range(6)] == [False] * 6
    assert [has_shifted(batch[labels == label] + torch.eye(32)[9], reference) for label in range(6)] == [True] * 6


class Fixed(Head):
    def forward(self, encoded):
        return HeadOutput(9 * encoded.pooled[:, :3], encoded.pooled)


def decided(asked, unknown):
    """By a head that is always sure, for a target whose fourth group is of no class."""
    target, labels = clusters(80, 0, classes=4)
    proposal = Proposal(labels, F.one_hot(labels % 3).float(), labels, "given")
    confidence = fit_confidence(clusters(30, 1), target, proposal, torch.ones(1, 32))
    classifier, features = Classifier(nn.Identity(), Fixed(32, 3), confidence, unknown), Features(None, asked)
    return classifier.decide(features, classifier.head(features))


def test_confidence_falls_to_nothing_for_a_blank_and_for_an_answer_that_no_neighbour_backs():
    decision = decided(torch.cat([clusters(4, 2, classes=4)[0], torch.ones(1, 32)]), unknown=False)
    assert decision.labels[:3].tolist() == [0, 1, 2]
    assert decision.confidence.tolist() == pytest.approx([1, 1, 1, 0, 0], abs=0.01)


def test_a_new_image_among_the_proposals_unknown_ones_is_unknown():
    decision = decided(clusters(4, 2, classes=4)[0], unknown=True)
    assert decision.labels.tolist() == decision.probabilities.argmax(1).tolist() == [0, 1, 2, 3]
    assert decision.probabilities.sum(1).tolist() == pytest.approx([1] * 4)


def test_a_targets_faults_are_found(target, tmp_path):
    Image.new("RGB", (90, 70), "navy").save(tmp_path / "blank.jpg")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)).save(tmp_path / "n.png")
    paths = [*sorted(target.rglob("*.png"))[:10], tmp_path / "blank.jpg", tmp_path / "n.png"]
    paths[4] = paths[7] = paths[1]
    pooled = clusters(12, 0)[0]
    pooled[[4, 7, 9]], pooled[5] = 1.001 * pooled[1] + 0.001, 9 * torch.eye(32)[20]
    health = examine(paths, NO_SCALE, pooled, clusters(30, 1)[0])
    assert health[:3] == ([[1, 4, 7]], [10], [11])
    assert health.unlike_source[0] == 5


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_fine_stripes_are_not_noise(tmp_path, period):
    rows, columns = np.mgrid[:64, :64]
    Image.fromarray((128 + 90 * np.cos(2 * np.pi * (rows + columns) / period)).astype(np.uint8)).save(
        tmp_path / "s.png"
    )
    assert examine([tmp_path / "s.png"], NO_SCALE, clusters(1, 0)[0], None).noisy == []
