"""From a first run to a better one: a few labels, new images, unknown classes, and no source."""

import shutil
from pathlib import Path

import pytest
from synthetic import (
    CLASSES,
    TINY,
    StopAt,
    contents,
    differing,
    flags,
    read_json,
    read_rows,
    write_domain,
    write_labels,
)

import tcpl_plugin
from tcpl_plugin.runs import settings as stored_settings

FROZEN = {"freeze_backbone": True, "steps": 60}
HEADS = ["examples", "linear", "prototype", "memory"]


@pytest.fixture
def labels(target, tmp_path):
    return write_labels(tmp_path / "labels.csv", [(sorted((target / name).iterdir())[0], name) for name in CLASSES])


@pytest.mark.parametrize("freeze", [True, False])
def test_only_the_labels_that_were_given_change_a_weight(train, target, labels, tmp_path, freeze):
    images = sorted(target.glob("*/*"))
    scrambled = write_labels(tmp_path / "scrambled.csv", [(path, CLASSES[n % 3]) for n, path in enumerate(images)])
    run = train(labels=labels, freeze_backbone=freeze)
    assert differing(run, train(labels=labels, target=scrambled, freeze_backbone=freeze)) == []
    assert differing(run, train(freeze_backbone=freeze)) != []
    assert read_json(run / "metrics.json")["target_images"] == len(images) - 3


def test_suggestions_filled_in_in_part_are_trained_on_and_not_suggested_again(trained, tcpl, tmp_path):
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    assert tcpl("suggest", trained("prototype"), "--count", 5, "--out", first).status == 0
    rows = read_rows(first)
    assert {row["label"] for row in rows} == {""}
    filled = [(row["path"], Path(row["path"]).parent.name * (n < 3)) for n, row in enumerate(rows)]
    write_labels(first, filled)
    ended = tcpl("train", "--from", trained("prototype"), "--labels", first, "--steps", 6, "--out", tmp_path / "next")
    assert (ended.status, read_json(tmp_path / "next" / "metrics.json")["target_images"]) == (0, 21)
    assert tcpl("suggest", tmp_path / "next", "--count", 99, "--out", second).status == 0
    again = {row["path"] for row in read_rows(second)}
    assert [path in again for path, _ in filled] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("head", HEADS)
def test_a_label_may_name_a_new_class(train, target, tmp_path, head):
    four = (
        write_domain(tmp_path / "four", seed=2, classes=[f"c{n}" for n in range(6)], counts=[0, 0, 0, 8, 0, 0]) / "c3"
    )
    labels = write_labels(tmp_path / "labels.csv", [(path, "kettle") for path in sorted(four.iterdir())[:3]])
    earlier = train(head=head, **FROZEN)
    tcpl_plugin.train(target=[target, four], out=tmp_path / "run", from_run=earlier, labels=labels, steps=150)
    run = tcpl_plugin.load(tmp_path / "run")
    assert run.classes == [*CLASSES, "kettle"]
    assert [item.label for item in run.predict(four)].count("kettle") >= 7
    if head != "linear":
        evidence = run.explain(sorted(four.iterdir())[-1])[0].evidence
        assert {term.origin.parent for term in evidence} == {four}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("freeze", [True, False])
def test_a_run_goes_on_once_its_source_is_gone(train, source, tmp_path, tcpl, head, freeze):
    own = shutil.copytree(source, tmp_path / "source")
    earlier = train(source=own, head=head, freeze_backbone=freeze, steps=60, **{"optimizer.lr": 5e-3})
    before, later = contents(earlier), write_domain(tmp_path / "later", seed=5, ground=100)
    shutil.rmtree(own)
    ended = tcpl("train", "--from", earlier, "--target", later, "--steps", 30, "--out", tmp_path / "run")
    assert (ended.status, contents(earlier)) == (0, before)
    accuracy = read_json(tmp_path / "run" / "metrics.json")["target_accuracy"]
    assert accuracy >= max(80, tcpl_plugin.load(earlier).evaluate(later)["accuracy"] - 5)
    shutil.rmtree(earlier)
    for explanation in tcpl_plugin.load(tmp_path / "run").explain(later)[:2] if head != "linear" else []:
        for term in explanation.evidence:
            assert term.picture.file.is_file()
            assert term.origin.parent == own / explanation.label


def test_going_on_uses_the_source_while_it_is_there_and_says_when_it_is_not(train, source, tmp_path, caplog):
    own = shutil.copytree(source, tmp_path / "source")
    earlier = train(source=own)

    def source_of(name, **changes):
        tcpl_plugin.train(from_run=earlier, out=tmp_path / name, **changes)
        return stored_settings.stored(tmp_path / name / "config.yaml").source

    assert (source_of("with"), source_of("asked", source=[])) == (own, None)
    assert "goes on without" not in caplog.text
    shutil.rmtree(own)
    assert source_of("gone") is None
    assert f"no longer at {own}, so it goes on without" in caplog.text
    tcpl_plugin.train(from_run=tmp_path / "asked", out=tmp_path / "again")
    assert "not on record, so it goes on without" in caplog.text


@pytest.mark.parametrize("way", ["recipe", "from_run"])
def test_a_setting_of_the_committee_chooses_it_over_a_runs_own_labeler(trained, tmp_path, way):
    earlier = {way: trained("linear") / ("config.yaml" if way == "recipe" else "")}
    metrics = tcpl_plugin.train(out=tmp_path, steps=6, committee={"threshold": 0.4}, **earlier)
    assert (metrics["labeler"], stored_settings.stored(tmp_path / "config.yaml").committee.threshold) == (
        "committee",
        0.4,
    )


def test_going_on_is_resumed_exactly(trained, labels, tmp_path):
    settings = {"from_run": trained("prototype"), "labels": labels, "steps": 6}
    tcpl_plugin.train(out=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        tcpl_plugin.train(out=tmp_path / "cut", callbacks=[StopAt(3)], **settings)
    assert 0 < tcpl_plugin.train(out=tmp_path / "cut", resume=True)["resumed_from_step"] <= 3
    assert differing(tmp_path / "whole", tmp_path / "cut") == []


def test_another_recipe_keeps_the_data_and_the_frozen_backbone(train, tcpl, source, target, labels, tmp_path):
    earlier = train(labels=labels, tune="none")
    assert (
        tcpl(
            "train", "--from", earlier, "--source", source, "--recipe", "mcc", *flags(TINY), "--out", tmp_path / "a"
        ).status
        == 0
    )
    config = stored_settings.stored(tmp_path / "a" / "config.yaml")
    assert (config.alignment, config.freeze_backbone, config.target) == ("mcc", True, target)
    assert read_json(tmp_path / "a" / "metrics.json")["labels"] == 3
    tcpl_plugin.train(from_run=earlier, tune="all", out=tmp_path / "b")
    tcpl_plugin.train(from_run=tmp_path / "b", freeze_backbone=True, out=tmp_path / "c")
    assert [stored_settings.stored(tmp_path / name / "config.yaml").freeze_backbone for name in "bc"] == [False, True]
    assert "mug" in tcpl("check", "--from", earlier).out


def test_what_cannot_go_on_is_refused(trained, refused, target, tmp_path):
    run, image = trained("linear"), next(target.glob("mug/*"))
    assert "new folder" in refused("train", "--from", run, "--out", run, "--overwrite")
    assert "Leave out --from" in refused("compare", "--from", run, "--target", target, "--out", tmp_path / "all")
    going_on = "train", "--from", run, "--out", tmp_path / "run"
    assert "Leave out --backbone" in refused(*going_on, "--backbone", "resnet18")
    assert "Give --source" in refused(*going_on, "--source", "--alignment", "dann")
    for message, names in {"has a label": [""], "cannot be used": CLASSES[:2], "Did you mean 'mug'": ["Mug"]}.items():
        assert message in refused(*going_on, "--labels", write_labels(tmp_path / "l.csv", [(image, n) for n in names]))


def test_unknown_classes_are_predicted_as_such(tcpl, tmp_path):
    names = ["red", "yellow", "green", "cyan", "blue", "pink"]
    source = write_domain(tmp_path / "source", seed=0, classes=names, counts=[12, 12, 12, 12, 0, 0])
    target = write_domain(tmp_path / "target", seed=1, classes=names, counts=[20, 20, 20, 20, 0, 40], ground=70)
    command = "train", "--source", source, "--target", target, *flags(TINY | FROZEN)
    assert tcpl(*command, "--unknown", "on", "--out", tmp_path / "open").status == 0
    run = tcpl_plugin.load(tmp_path / "open")
    assert run.evaluate(target)["h_score"] > 75
    outlier = next(item for item in run.predict(target / "pink") if item.label == "(unknown)")
    assert outlier.probabilities["(unknown)"] == pytest.approx(outlier.confidence)
    assert sum(outlier.probabilities.values()) == pytest.approx(1, abs=1e-4)
