"""The whole product on a generated shift: five hues, on a ground that turns from grey to orange."""

import pytest
from synthetic import read_json, write_domain

NAMES = list("abcde")


@pytest.fixture
def adapted(train, tmp_path):
    def run(counts, *recipes):
        source = write_domain(tmp_path / "grey", seed=0, classes=NAMES, counts=16)
        target = write_domain(tmp_path / "orange", seed=1, classes=NAMES, counts=counts, ground=(130, 55, 20))
        shared = {"source": source, "target": target, "freeze_backbone": True, "steps": 160, "batch_size": 16}
        return [read_json(train(**shared, **recipe) / "metrics.json") for recipe in recipes]

    return run


@pytest.mark.parametrize("told", [{}, {"class_shares": "even"}], ids=["default", "even"])
def test_adapting_beats_the_source_alone_and_labels_say_so(adapted, told):
    before, after = adapted([24] * 5, {"recipe": "source-only"}, told)
    assert after["target_accuracy"] > max(95, before["target_accuracy"] + 5)
    assert after["verdict"] == "helped"


def test_missing_classes_do_no_harm_and_are_seen_to_be_missing(adapted):
    before, after = adapted([0, 40, 0, 40, 0], {"recipe": "source-only"}, {"head": "memory"})
    assert after["target_accuracy"] >= before["target_accuracy"]
    assert list(after["class_shares"].values()) == pytest.approx([0, 0.5, 0, 0.5, 0], abs=0.03)
