"""The report and the page of `tcpl explain` in a real browser, and users' text in everything that we write."""

import csv
import json
import re
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from synthetic import CLASSES, out_of, read_json, read_rows, write_domain

from tcpl_plugin import load
from tcpl_plugin.evaluation.health import groups_of
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.nn.head import EvidenceHead, evidence_images
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.report.explanation import INEXACT_MAPS
from tcpl_plugin.report.site import NO_GRID, head_in_words, wording_of
from tcpl_plugin.runs import explain
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.report import Answers, halved_classes

AWKWARD = ["<b>x<b>", "=1+1", '$x_$ & "y" {{ 7 }}']
MARKUP = "</script><b>x</b>"


def paths_shown(page):
    return page.locator(".case .name").evaluate_all("names => names.map(name => name.title)")


def data_of(page):
    return json.loads(re.search(r"const data = (.*);\n", page.read_text(encoding="utf-8"))[1])


def cited_by(run):
    stored = StoredRun(run)
    return {stored.store.original(*key) for key in evidence_images(stored.head)}


@pytest.mark.parametrize("head", HEADS)
def test_pages_open_from_a_moved_folder_and_show_names_as_text(visit, tcpl, train, tmp_path, head):
    # A folder's name cannot hold a slash, so one class's name comes from a CSV file.
    names, lists = dict(zip(AWKWARD, [MARKUP, *AWKWARD[1:]], strict=True)), []
    for seed in range(2):
        folder = write_domain(tmp_path / f"<i>{seed}", seed=seed, classes=AWKWARD, counts=4)
        lists.append(tmp_path / f"<i>{seed}.csv")
        with lists[-1].open("w", newline="") as stream:
            csv.writer(stream).writerows((path, names[path.parent.name]) for path in folder.glob("*/*"))
    run = train(tmp_path / "run", source=lists[0], target=lists[1], head=head, report=True)
    assert tcpl("suggest", run, "--count", 2, "--out", run / "<i>.csv").status == 0
    pages = ["report/index.html", "<i>.html"]
    if issubclass(HEADS[head], EvidenceHead):
        load(run).explain(lists[1], out=run / "why")
        pages += ["report/gallery.html", "why/index.html"]
    moved = run.rename(tmp_path / "moved")
    for name in pages:
        page = visit(moved / name, width=360)
        assert page.locator("i, b:text-is('x')").count() == 0
        assert MARKUP in page.inner_text("body")
        assert head_in_words(head) in page.inner_text("body")
        assert not re.search(r"% sure|probab", page.inner_text("body"))


@pytest.fixture(scope="module")
def many_classes(train, tmp_path_factory):
    folder, classes = tmp_path_factory.mktemp("many"), [f"class {number}" for number in range(345)]
    source, target = (write_domain(folder / str(n), seed=n, classes=classes, counts=1, size=(8, 8)) for n in range(2))
    return train(folder / "run", source=source, target=target, report=True)


def test_the_first_page_stays_small_with_345_classes(visit, many_classes):
    page = visit(many_classes / "report/index.html")
    assert page.locator("#classes a").count() == 345
    assert page.evaluate("document.images.length") < 400


def test_any_of_345_classes_can_be_asked_about_in_a_small_page(visit, obey, many_classes, tmp_path):
    images = sorted((many_classes.parent / "1").glob("*/*"))[:4]
    load(many_classes).explain(images, out=tmp_path / "why")
    assert all(len(json.dumps(case)) < 2000 for case in data_of(tmp_path / "why/index.html")["cases"])
    card = visit(tmp_path / "why/index.html").locator(".case").first
    card.get_by_text("or another class?").click()
    expect(card.locator("option")).to_have_count(344)
    card.locator("select").select_option(index=343)
    name = card.locator("option").last.inner_text()
    obey(card.locator("pre").inner_text())
    (record,) = read_json(tmp_path / "why-not/explanations.json")
    assert [rival["label"] for rival in record["why_not"]] == [name]
    expect(visit(tmp_path / "why-not/index.html").locator("details .term")).to_have_count(1)


@pytest.fixture(scope="module")
def mixed(train, tmp_path_factory):
    """A run with wrong, unknown and changed answers, faulty images and a mislabelled one, and its pages."""
    folder, classes = tmp_path_factory.mktemp("mixed's"), ["a", "b", "c", "d", "e"]
    source = write_domain(folder / "source", seed=0, classes=classes, counts=[12, 12, 12, 0, 0])
    target = write_domain(folder / "target", seed=1, classes=classes, ground=110)
    (source / "a" / "0-1.png").rename(source / "c" / "0-1.png")
    (target / "a" / "0-0.png").rename(target / "b" / "0-0.png")
    Image.new("RGB", (24, 24)).save(target / "c" / "2-0.png")
    told = [f"{path},(unknown)" for name in "de" for path in sorted((target / name).iterdir())]
    (folder / "told.csv").write_text("\n".join(["path,label", *told]))
    settings = {"unknown": True, "labels": folder / "told.csv", "steps": 40, "optimizer.lr": 5e-3, "report": True}
    # Frozen, since a backbone that trains from random weights has no baseline.
    run = train(folder / "run", source=source, target=target, freeze_backbone=True, **settings)
    load(run).explain(target, out=folder / "why")
    return folder


def test_the_report_shows_the_target_s_faults_and_then_the_figures_of_metrics_json(visit, mixed):
    page, metrics = visit(mixed / "run/report/index.html"), read_json(mixed / "run/metrics.json")
    opening = page.inner_text("h1 + #health")
    assert "blank: 1" in opening
    assert "Blank: 1\n\n2-0.png" in opening
    assert page.locator("#verdict p").all_inner_texts() == in_words(metrics).splitlines()
    figures = [f"{metrics[key]:.1f}%" for key in ("baseline_accuracy", "target_accuracy")]
    assert page.locator("#verdict b").all_inner_texts() == figures
    assert f"copies of {metrics['images_held']} of your images" in page.inner_text("#holds")
    assert f"{metrics['labeler']}\nlabeler" in page.inner_text("#training")
    records = read_json(mixed / "why/explanations.json")
    grouped = page.locator("#unknown figcaption").all_inner_texts()
    assert set() < set(grouped) <= {Path(item["path"]).name for item in records if item["label"] == "(unknown)"}


def test_the_table_by_class_agrees_with_the_answers(visit, mixed):
    page, records = visit(mixed / "run/report/index.html"), read_json(mixed / "why/explanations.json")
    header, *rows = (line.split("\t") for line in page.inner_text("#classes").splitlines())
    table = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert list(table) == ["a", "b", "c", "(unknown)"]
    for name, count in Counter(item["label"] for item in records).items():
        assert table[name]["Answers"] == f"{count} ({count / 40:.1%})"
    changed = read_json(mixed / "run/metrics.json")["changed_images"]
    assert [sum(int(row[f"Changed {way} it"]) for row in table.values()) for way in ("to", "from")] == [changed] * 2
    mistakes = Counter(item["label"] for item in records if item["true_label"] == "b" != item["label"])
    most = max(mistakes.values())
    assert table["b"]["In the source"] == "12 (33.3%)"
    assert table["b"]["Accuracy"] == f"{1 - mistakes.total() / 9:.1%}"
    assert table["b"]["Most often taken for"] in [f"{name} ({most})" for name in mistakes if mistakes[name] == most]


def test_the_report_s_next_steps_run(visit, obey, mixed):
    commands = visit(mixed / "run/report/index.html").locator("#next pre").all_inner_texts()
    assert [obey(command)[0][0] for command in commands if "export" not in command][-2:] == ["suggest", "explain"]


def test_suspect_labels_are_shown_with_a_command_that_prunes_them(visit, obey, mixed):
    page, listed = visit(mixed / "run/report/index.html"), read_json(mixed / "run/metrics.json")["suspect_labels"]
    assert str(mixed / "source/c/0-1.png") in listed
    assert "labelled c: 0-1.png. Looks like a" in page.inner_text("#suspects")
    expect(page.locator("#suspects :checked")).to_have_count(0)
    page.click("#tick-all")
    words, _ = obey(page.inner_text("#suspects pre"))
    assert sorted(words[words.index("--images") + 1 :]) == listed
    page.click("#untick-all")
    expect(page.locator("#suspects :checked")).to_have_count(0)
    assert "tcpl prune" not in page.inner_text("#suspects pre")


def test_the_gallery_and_a_card_give_the_command_that_removes_a_picture(visit, obey, mixed):
    page = visit(mixed / "run/report/gallery.html")
    (box := page.locator("[type=checkbox]").first).check()
    removed = {Path(box.get_attribute("value")): page.inner_text("pre")}
    page = visit(mixed / "why/index.html", person="colleague")
    page.locator(".term .square").nth(1).click()
    origin = read_json(mixed / "why/explanations.json")[0]["evidence"][0]["origin"]
    for image, command in [*removed.items(), (Path(origin), page.inner_text("#enlarged pre"))]:
        pruned = out_of(obey(command)[0])
        assert cited_by(mixed / "run") - cited_by(pruned) == {image}
        shutil.rmtree(pruned)


def test_ticks_add_up_over_a_run_s_pages_and_each_command_runs(visit, obey, mixed):
    page, run = visit(mixed / "run/report/gallery.html"), mixed / "run"
    box = page.locator("#class-2 .tick").first
    box.check()
    ticked = {Path(box.get_attribute("value"))}
    assert cited_by(run) - cited_by(out_of(obey(page.inner_text("pre"))[0])) == ticked
    other = visit(mixed / "why/index.html")
    other.locator(".term .square").nth(1).click()
    other.check("#enlarged .tick")
    ticked.add(Path(other.get_attribute("#enlarged .tick", "value")))
    expect(page.locator(".pruning")).to_contain_text("2 pictures ticked")
    assert page.inner_text("pre") == other.inner_text("#enlarged pre")
    assert cited_by(run) - cited_by(out_of(obey(page.inner_text("pre"))[0])) == ticked


def test_ticks_stay_through_the_gallery_s_pages(visit, many_classes):
    page, ticked = visit(many_classes / "report/gallery.html"), []
    for link in ("next", "previous"):
        box = page.locator(".tick").first
        box.check()
        ticked.append(box.get_attribute("value"))
        page.get_by_role("link", name=link).first.click()
        page.wait_for_load_state()
    expect(page.locator(".tick").first).to_be_checked()
    assert shlex.split(page.inner_text("pre"))[-3:] == ["--images", *sorted(ticked)]


def test_the_default_gallery_ranks_a_class_s_pictures_by_their_citations(visit, mixed):
    page, records = visit(mixed / "run/report/gallery.html"), read_json(mixed / "why/explanations.json")
    assert "rototype" not in page.inner_text("body")
    for position, name in enumerate("abc"):
        cited = Counter(term["origin"] for item in records if item["nearest"] == name for term in item["evidence"])
        counts = re.findall(r"cited (\d+)×", page.inner_text(f"#class-{position}"))
        assert list(map(int, counts)) == [count for _, count in cited.most_common(8)]


def test_a_class_is_halved_by_its_right_answers_or_by_all_its_answers():
    before = np.repeat([0, 1, 2, 3], [10, 10, 4, 10])
    after = np.repeat([0, 3, 1, 3], [5, 5, 1, 23])
    unlabelled = Answers(np.full(34, -1), before, after, before != after)
    assert list(halved_classes(list("abcd"), unlabelled).items()) == [
        ("b", "its answers fell from 10 to 1"),
        ("a", "its answers fell from 10 to 5"),
    ]
    swapped = Answers(before, before, np.array([1, 0, 2, 3])[before], before < 2)
    assert halved_classes(list("abcd"), swapped) == dict.fromkeys("ab", "its right answers fell from 10 to 0")
    assert halved_classes(list("abcd"), swapped._replace(before=None)) == {}


def test_the_report_points_out_a_halved_class(visit, train, monkeypatch):
    monkeypatch.setattr("tcpl_plugin.runs.report.halved_classes", lambda *_: {"mug": "its answers fell"})
    page = visit(train(head="linear", steps=1, report=True) / "report/index.html")
    assert "mug: its answers fell" in page.inner_text("#verdict + #halved")
    assert page.locator("#classes .halved th").all_inner_texts() == ["mug"]


@pytest.mark.parametrize("head", ["examples", "prototype", "memory"])
def test_a_page_claims_only_the_marks_that_it_draws_and_asks_about_the_runner_up(
    visit, trained, target, tmp_path, head
):
    items = load(trained(head)).explain(target, out=tmp_path)
    page, wording = visit(tmp_path / "index.html"), wording_of(head)
    opening = page.inner_text("h1 + p")
    assert (wording.box in opening) == (page.locator(".box").count() > 0) is True
    assert (wording.tint in opening) == (page.locator(".term .map").count() > 0) is True
    assert (page.locator(".term .square:last-child .map").count() > 0) == (head != "prototype")
    assert wording.unit in page.locator(".term figcaption").first.inner_text()
    asked = [item.runner_up if item.label == item.path.parent.name else item.path.parent.name for item in items[:20]]
    assert page.get_by_text("or another class?").all_inner_texts() == [
        f"Why not {name}, or another class?" for name in asked
    ]


def test_a_card_opens_on_the_contrast_which_the_keyboard_enlarges(visit, trained, target, tmp_path):
    (item,) = load(trained("prototype")).explain(target / "mug/2-0.png", out=tmp_path)
    page = visit(tmp_path / "index.html")
    contrast = page.locator(".case > .row + .contrast")
    expect(contrast).to_contain_text(f"Why {item.label}, and not {item.runner_up}? It leads by")
    origins = contrast.locator("[data-origin]").evaluate_all("frames => frames.map(frame => frame.dataset.origin)")
    assert origins == [str(item.evidence[0].origin), str(item.runner_up_evidence[0].origin)]
    contrast.locator(".square").first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#enlarged .map")).to_be_visible()


def test_a_card_shows_all_four_of_idc_s_terms(visit, train, target, tmp_path):
    load(train(head="memory", **{"memory.neighbours": 4})).explain(target / "mug/2-0.png", out=tmp_path)
    page = visit(tmp_path / "index.html")
    assert page.locator(".term").count() == 4
    assert "not shown" not in page.inner_text("body")


@pytest.mark.parametrize("head", ["examples", "prototype"])
def test_a_backbone_with_no_grid_gets_no_boxes_and_the_pages_say_why(visit, train, target, tmp_path, head):
    settings = {"backbone": "dtn", "image_size": 32, "steps": 2, "prototype.box": "percentile", "report": True}
    run = train(tmp_path / "run", head=head, **settings)
    load(run).explain(target / "mug", out=tmp_path / "why")
    names = ["why/index.html", "run/report/index.html"]
    if head == "prototype":
        names.append("run/report/gallery.html")
    for name in names:
        page = visit(tmp_path / name)
        assert page.locator(".box, .map").count() == 0
        assert NO_GRID in page.inner_text("body")
        assert "stands out" not in page.inner_text("body")


def test_a_correction_offers_the_near_match_and_is_undone_by_key(visit, trained, target, tmp_path):
    load(trained("examples")).explain(target / "mug", out=tmp_path)
    page = visit(tmp_path / "index.html")
    page.on("dialog", lambda dialog: dialog.accept())
    box = page.locator(".case input").first
    for name, kept in [("unlabelled", ""), ("backpak", "back_pack"), ("mug|back_pack", "back_pack")]:
        box.fill(name)
        page.keyboard.press("Enter")
        expect(box).to_have_value(kept)
    expect(page.locator(".case .guess").first).to_contain_text("list of classes")
    page.keyboard.press("Control+z")
    expect(page.locator("#save")).to_have_text("Save 0 labels")


def test_groups_are_the_planted_ones_with_the_largest_first():
    members = torch.tensor([0] * 5 + [1] * 12 + [2] * 8)
    features = torch.eye(3)[members] + 0.05 * torch.randn(25, 3, generator=torch.Generator().manual_seed(0))
    assert [members[group].tolist() for group in groups_of(features)] == [[1] * 12, [2] * 8, [0] * 5]
    assert groups_of(torch.ones(1, 3)) == [[0]]


def test_the_explain_page_filters_sorts_searches_and_enlarges(visit, mixed):
    page, records = visit(mixed / "why/index.html"), read_json(mixed / "why/explanations.json")

    def shows(test):
        wanted = [item["path"] for item in records if test(item, Path(item["path"]).parent.name)]
        assert 0 < len(wanted) < len(records)
        assert paths_shown(page) == wanted[:20]
        assert page.inner_text("#count").endswith(f" of {len(wanted)}")

    page.click("#next")
    assert paths_shown(page) == [item["path"] for item in records[20:]]
    marks = {
        "#wrong": lambda item, folder: item["label"] != (folder if folder in "abc" else "(unknown)"),
        "#unknown": lambda item, _: item["label"] == "(unknown)",
        "#changed": lambda item, _: item["label"] != item["source_only_label"],
    }
    for mark, test in marks.items():
        page.check(mark)
        shows(test)
        page.uncheck(mark)
    page.select_option("#truth", "b")
    shows(lambda _, folder: folder == "b")
    page.select_option("#predicted", "a")
    shows(lambda item, folder: (item["label"], folder) == ("a", "b"))
    page.reload()
    page.fill("#search", "-3.PNG")
    shows(lambda item, _: item["path"].endswith("-3.png"))
    confidence = {item["path"]: round(item["confidence"], 5) for item in records}
    for order in ("least", "most"):
        page.select_option("#order", order)
        shown = [confidence[path] for path in paths_shown(page)]
        assert shown == sorted(shown, reverse=order == "most")
    small = page.locator(".case .frame").first
    small.click()
    assert page.locator("#enlarged .frame").bounding_box()["width"] > 2 * small.bounding_box()["width"]


def test_a_card_shows_three_pairs_of_maps_whose_terms_make_the_score(visit, mixed):
    page, item = visit(mixed / "why/index.html"), read_json(mixed / "why/explanations.json")[0]
    card, amounts = page.locator(".case").first, [term["contribution"] for term in item["evidence"]]
    assert [term.locator(".map").count() for term in card.locator(".term").all()] == [2, 2, 2]
    assert [float(text) for text in card.locator(".term b").all_inner_texts()] == pytest.approx(amounts, abs=0.006)
    card.get_by_text(f"{item['nearest']} scores").click()
    assert float(card.locator("table b").inner_text()) == pytest.approx(sum(amounts), abs=1e-3)
    for name in ("maps.npz", "cited_maps.npz"):
        assert np.load(mixed / "why" / name)["0"].sum((1, 2)) == pytest.approx(amounts, abs=1e-3)


@pytest.mark.parametrize("head", ["examples", "prototype"])
def test_a_box_lies_where_the_match_is_in_an_oblong_image(visit, trained, tmp_path, head):
    images = write_domain(tmp_path / "wide", seed=2, counts=2, size=(48, 24))
    load(trained(head)).explain(images, out=tmp_path / "why")
    terms = [term for item in read_json(tmp_path / "why/explanations.json") for term in item["evidence"][:3]]
    frames = visit(tmp_path / "why/index.html").locator(".term .square:first-child .frame").all()
    assert any("box" in term for term in terms)
    for frame, term in zip(frames, terms, strict=True):
        assert frame.locator(".box").count() == ("box" in term)
        if "box" in term:
            outer, inner = frame.bounding_box(), frame.locator(".box").bounding_box()
            corner = [48 * (inner[axis] - outer[axis]) / outer["width"] for axis in "xy"]
            assert corner == pytest.approx(term["box"][:2], abs=1.1)


def test_a_flat_map_gets_no_box_and_an_inexact_one_is_called_so(visit, trained, target, tmp_path, monkeypatch):
    load(trained("examples")).explain(target / "mug", out=tmp_path / "exact")
    assert INEXACT_MAPS not in visit(tmp_path / "exact/index.html").inner_text("body")
    # Every cell is the same, and the pooled vector is not their mean, as under a class token.
    monkeypatch.setattr(
        explain.Classifier,
        "encode",
        lambda self, inputs, encode=explain.Classifier.encode: (found := encode(self, inputs))._replace(
            maps=torch.ones_like(found.maps)
        ),
    )
    load(trained("examples")).explain(target / "mug", out=tmp_path / "flat")
    page = visit(tmp_path / "flat/index.html")
    assert (page.locator(".box").count(), page.get_by_text("No one part stands out").count()) == (0, 8 * 3)
    assert INEXACT_MAPS in page.inner_text("body")


def test_why_not_opens_on_the_true_class_and_offers_every_other(visit, mixed, monkeypatch, tmp_path):
    monkeypatch.setattr("tcpl_plugin.runs.cases.MOST_PAIRS", 0)
    image = mixed / "target/a/0-2.png"
    (item,) = load(mixed / "run").explain(image)
    (last,) = {"b", "c"} - {item.runner_up}
    (tmp_path / "one.csv").write_text(f"path,label\n{image},{last}\n")
    load(mixed / "run").explain(tmp_path / "one.csv", out=tmp_path / "why")
    card = visit(tmp_path / "why/index.html").locator(".case")
    card.get_by_text(f"Why not {last}, or another class?").click()
    for name in (last, item.runner_up):
        expect(card.locator("details p")).to_contain_text(f"{name} scores")
        amounts = map(float, card.locator("details .term b").all_inner_texts())
        assert sum(amounts) == pytest.approx(item.scores["abc".index(name)], abs=0.02)
        card.locator("select").select_option(index=0)


def test_why_not_refuses_a_class_that_the_run_lacks(refused, trained, target, tmp_path):
    assert "Did you mean 'mug'" in refused(
        "explain", trained("examples"), target, "--why-not", "mog", "--out", tmp_path
    )


def test_evidence_that_is_a_guess_says_so(visit, target, tmp_path):
    load(Path(__file__).parents[1] / "stored/format-1/prototype").explain(target / "mug", out=tmp_path)
    shown = [term["labelled"] for item in read_json(tmp_path / "explanations.json") for term in item["evidence"]]
    captions = visit(tmp_path / "index.html").locator(".term figcaption").all_inner_texts()
    assert False in shown
    assert ["guess" not in caption for caption in captions] == shown


def test_of_ten_thousand_images_only_twenty_are_drawn(visit, mixed):
    text, data = (mixed / "why/index.html").read_text(encoding="utf-8"), data_of(mixed / "why/index.html")
    written = re.search(r"const data = (.*);\n", text)[1]
    (many := mixed / "why/many.html").write_text(
        text.replace(written, json.dumps(data | {"cases": 250 * data["cases"]}))
    )
    page = visit(many)
    assert (page.inner_text("#count"), page.locator(".case").count()) == ("1–20 of 10000", 20)


@pytest.mark.parametrize("head", ["examples", "prototype", "memory"])
def test_corrections_are_reviewed_undone_trained_on_and_cited_as_the_target_s(
    visit, save, obey, train, target, tmp_path, head
):
    load(train(tmp_path / "run", head=head)).explain(target, out=tmp_path / "why")
    page, typed = visit(tmp_path / "why/index.html"), ["Café  Chair", "mu", "back", '=new, "odd"']
    page.on("dialog", lambda dialog: dialog.accept())
    for position, name in enumerate(typed):
        page.locator(".case input").nth(position).fill(name)
        page.keyboard.press("Enter")
    page.reload()
    paths = paths_shown(page)
    page.click("#review")
    assert page.locator("#overview h3").all_inner_texts() == [
        f"{n} (1)" for n in [*CLASSES, f"{typed[3]}, a new class"]
    ]
    page.get_by_text("Remove label").first.click()
    page.get_by_text("Remove label").first.click()
    page.click("#undo")
    assert page.locator("#cards input").first.input_value() == "café chair"
    saved = {row["path"]: (row["label"], row["drawn"]) for row in read_rows(save(page))}
    assert saved == {paths[n]: (name, "corrected") for n, name in [(0, "café chair"), (1, "mug"), (3, "'" + typed[3])]}
    out = out_of(obey(page.inner_text("#command") + " --report on")[0])
    run = load(out)
    assert run.classes == [*CLASSES, typed[3]]
    (item,) = run.explain(paths[3], why_not=[typed[3]])
    terms = item.evidence if item.nearest == typed[3] else item.rivals[typed[3]].evidence
    assert {(term.domain, term.labelled, str(term.origin)) for term in terms} == {("target", True, paths[3])}
    assert "source" not in visit(out / "report/gallery.html").inner_text("#class-3")


@pytest.mark.parametrize("name", ["mug", "W" * 120, "a long name " * 12])
def test_a_figure_clips_nothing(trained, target, tmp_path, name):
    item = load(trained("examples")).explain(target / "mug/2-0.png")[0]
    rivals = {name: item.rivals[item.runner_up]}
    replace(item, label=name, nearest=name, runner_up=name, rivals=rivals).save(tmp_path / "why.png")
    pixels = np.asarray(Image.open(tmp_path / "why.png").convert("L"))
    assert pixels.min() == 0
    assert min(pixels[:3].min(), pixels[-3:].min(), pixels[:, :3].min(), pixels[:, -3:].min()) == 255


def test_suggestions_can_be_filled_in_with_a_spreadsheet(tcpl, refused, train, trained, tmp_path):
    command = "suggest", trained("linear"), "--count", 4, "--out", (file := tmp_path / "four.csv")
    tcpl(*command)
    rows = [[row["path"], "mug" * (n == 1), row["predicted"]] for n, row in enumerate(read_rows(file))]
    file.write_text("".join(";".join(row) + "\r\n" for row in [["path", "label", "predicted"], *rows]), "utf-8-sig")
    assert len(StoredRun(train(labels=file, head="linear")).labels) == 1
    assert "changed since" in refused(*command)
    (tmp_path / "mine.html").write_text("mine")
    assert "mine.html would be replaced" in refused(*command[:-1], tmp_path / "mine.csv")
    assert not (tmp_path / "mine.csv").exists()


def test_formulas_stay_text_in_a_csv(tcpl, train, tmp_path):
    source = write_domain(tmp_path / "data", seed=0, classes=["=1+1", "@SUM(1)", "-2"])
    run = train(source=source, target=source, head="linear", steps=40)
    tcpl("predict", run, source, "--out", tmp_path / "answers.csv")
    assert {row["label"] for row in read_rows(tmp_path / "answers.csv")} == {"'=1+1", "'@SUM(1)", "'-2"}
