"""The pages in a real browser, and users' text in everything that we write."""

import csv
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from synthetic import CLASSES, read_json, write_domain

from tcpl_plugin import load
from tcpl_plugin.evaluation.grouping import groups_of
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.runs.reader import StoredRun

AWKWARD = ["<b>x<b>", "=1+1", '$x_$ & "y" {{ 7 }}']
MARKUP = "</script><b>x</b>"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=program))
        launched.close()


@pytest.fixture
def visit(browser):
    """Open a page that must be whole. For the rest of the test, it may log nothing and load nothing from elsewhere."""
    page, faults, folders = browser.new_page(), [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(tuple(folders)) or faults.append(request.url))

    def open_page(file, width=1280):
        folders.append(file.parent.as_uri())
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri())
        assert faults == []
        assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for link in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
            assert (file.parent / link.partition("#")[0]).is_file()
        return page

    yield open_page
    page.close()
    assert faults == []


def saved(page, folder):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def rows_of(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def paths_shown(page):
    return page.locator(".case .name").evaluate_all("names => names.map(name => name.title)")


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


def test_the_first_page_stays_small_with_345_classes(visit, train, tmp_path):
    classes = [f"class {number}" for number in range(345)]
    source, target = (write_domain(tmp_path / str(n), seed=n, classes=classes, counts=1, size=(8, 8)) for n in range(2))
    page = visit(train(source=source, target=target, report=True, **{"prototype.per_class": 1}) / "report/index.html")
    assert page.locator("nav a").count() == 345
    assert page.evaluate("document.images.length") < 300


@pytest.fixture(scope="module")
def mixed(train, tmp_path_factory):
    """A run with wrong, unknown and changed answers, and its pages. The source lacks two of the classes."""
    folder, classes = tmp_path_factory.mktemp("mixed"), ["a", "b", "c", "d", "e"]
    source = write_domain(folder / "source", seed=0, classes=classes, counts=[8, 8, 8, 0, 0])
    target = write_domain(folder / "target", seed=1, classes=classes, ground=110)
    (target / "a" / "0-0.png").rename(target / "b" / "0-0.png")
    told = [f"{path},(unknown)" for name in "de" for path in sorted((target / name).iterdir())]
    (folder / "told.csv").write_text("\n".join(["path,label", *told]))
    settings = {"unknown": True, "labels": folder / "told.csv", "steps": 40, "optimizer.lr": 5e-3, "report": True}
    run = train(folder / "run", source=source, target=target, **settings)
    load(run).explain(target, out=folder / "why")
    return folder


def test_the_report_opens_with_the_verdict_and_what_changed(visit, mixed):
    page, metrics = visit(mixed / "run/report/index.html"), read_json(mixed / "run/metrics.json")
    opening, records = page.inner_text("h1 + *"), read_json(mixed / "why/explanations.json")
    assert opening.startswith(in_words(metrics))
    assert f"{metrics['estimated_source_only_accuracy']:.1f}%\t{metrics['estimated_accuracy']:.1f}%" in opening
    assert re.search(rf"\nb\n33.3%\n{metrics['class_shares']['b']:.1%}", page.inner_text("#shares"))
    changed = [item for item in records if item["source_only_label"] != item["label"]]
    assert f"changed {len(changed)} of 40 answers" in page.inner_text("#changes")
    grouped = page.locator(".unknown figcaption").all_inner_texts()
    assert set() < set(grouped) <= {Path(item["path"]).name for item in records if item["label"] == "(unknown)"}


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


def test_a_card_shows_the_boxes_the_sum_and_other_images_that_match(visit, mixed):
    page, item = visit(mixed / "why/index.html"), read_json(mixed / "why/explanations.json")[0]
    card = page.locator(".case").first
    assert "×" not in card.inner_text()
    own = card.locator(".frame").first
    frame = own.bounding_box()
    for box, term in zip(own.locator(".box").all(), item["evidence"], strict=True):
        found = box.bounding_box()
        corner = [24 * (found[axis] - frame[axis]) / frame["width"] for axis in "xy"]
        assert corner == pytest.approx(term["box"][:2], abs=1)
    matches = card.locator(".matches img").evaluate_all("images => images.map(image => image.getAttribute('src'))")
    assert len(matches) == 6
    assert own.locator("img").get_attribute("src") not in matches
    card.get_by_text("The sum: this evidence is the whole score").click()
    expect(card.locator("table")).to_contain_text(f"Score of {item['nearest']}")
    assert float(card.locator("table b").inner_text()) == pytest.approx(item["score"], abs=1e-3)


def test_evidence_that_is_a_guess_says_so(visit, target, tmp_path):
    load(Path(__file__).parents[1] / "stored/format-1/prototype").explain(target / "mug", out=tmp_path)
    shown = [term["labelled"] for item in read_json(tmp_path / "explanations.json") for term in item["evidence"][:3]]
    captions = visit(tmp_path / "index.html").locator(".term p").all_inner_texts()
    assert False in shown
    assert ["guess" not in caption for caption in captions] == shown


def test_of_ten_thousand_images_only_twenty_are_drawn(visit, mixed):
    text = (mixed / "why/index.html").read_text(encoding="utf-8")
    data = json.loads(written := re.search(r"const data = (.*);\n", text)[1])
    assert len(json.dumps(data["cases"], separators=",:")) < 1000 * len(data["cases"])
    (many := mixed / "why/many.html").write_text(
        text.replace(written, json.dumps(data | {"cases": 250 * data["cases"]}))
    )
    page = visit(many)
    assert page.inner_text("#count") == "1–20 of 10000"
    assert page.evaluate("document.images.length") == 20 * 10


def test_a_correction_is_kept_saved_and_trained_on(visit, train, trained, target, tmp_path):
    load(trained("memory")).explain(target, out=tmp_path / "why")
    page, typed = visit(tmp_path / "why/index.html"), {1: "Café  Chair", 2: '=new, "odd"'}
    for position, name in typed.items():
        page.locator(".case input").nth(position).fill(name)
        page.keyboard.press("Enter")
    page.reload()
    page.check("#corrected")
    paths, file = paths_shown(page), saved(page, tmp_path)
    assert [tuple(row.values()) for row in rows_of(file)] == list(
        zip(paths, ["café chair", "'" + typed[2]], strict=True)
    )
    assert load(train(labels=file, head="linear")).classes == [*CLASSES, typed[2]]


def test_three_images_are_labelled_saved_and_trained_on(visit, tcpl, train, trained, tmp_path):
    assert tcpl("suggest", trained("prototype"), "--count", 5, "--out", tmp_path / "ask/five.csv").status == 0
    asked = rows_of(tmp_path / "ask/five.csv")
    page = visit(Path(shutil.copy(tmp_path / "ask/five.html", tmp_path)))
    assert page.locator(".term").count() == 3
    page.click("#choices [value=mug]")
    page.keyboard.press("2")
    page.reload()
    assert (page.inner_text("#progress"), paths_shown(page)) == ("Image 3 of 5; 2 labelled.", [asked[2]["path"]])
    for key in ["Enter", "ArrowLeft", "Backspace", "ArrowRight", "/", *"cup", "Enter"]:
        page.keyboard.press(key)
    file = saved(page, tmp_path)
    given = {row["path"]: label for row, label in zip(asked, ["mug", "café chair", "", "cup", ""], strict=True)}
    assert (file.name, {row["path"]: row["label"] for row in rows_of(file)}) == ("five.csv", given)
    run = StoredRun(train(labels=file))
    assert (run.card.classes.names, len(run.target_record.labelled)) == ([*CLASSES, "cup"], 3)
    evidence = [run.store.original(*key) for key in run.head.origins().in_use()]
    assert Counter(evidence)[Path(asked[3]["path"])] > 0


def test_suggestions_can_be_filled_in_with_a_spreadsheet(tcpl, refused, train, trained, tmp_path):
    command = "suggest", trained("linear"), "--count", 4, "--out", (file := tmp_path / "four.csv")
    tcpl(*command)
    rows = [[row["path"], "mug" * (n == 1), row["predicted"]] for n, row in enumerate(rows_of(file))]
    file.write_text("".join(";".join(row) + "\r\n" for row in [["path", "label", "predicted"], *rows]), "utf-8-sig")
    assert len(StoredRun(train(labels=file, head="linear")).target_record.labelled) == 1
    assert "changed since" in refused(*command)
    (tmp_path / "mine.html").write_text("mine")
    assert "mine.html would be replaced" in refused(*command[:-1], tmp_path / "mine.csv")
    assert not (tmp_path / "mine.csv").exists()


def test_formulas_stay_text_in_a_csv(tcpl, train, tmp_path):
    source = write_domain(tmp_path / "data", seed=0, classes=["=1+1", "@SUM(1)", "-2"])
    run = train(source=source, target=source, head="linear", steps=40)
    tcpl("predict", run, source, "--out", tmp_path / "answers.csv")
    assert {row["label"] for row in rows_of(tmp_path / "answers.csv")} == {"'=1+1", "'@SUM(1)", "'-2"}
