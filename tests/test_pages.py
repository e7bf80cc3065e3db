"""The pages in a real browser, and users' text in everything that we write."""

import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright
from synthetic import write_domain

from tcpl_plugin import load
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.evidence import EvidenceHead

AWKWARD = ["<b>x<b>", "=1+1", '$x_$ & "y" {{ 7 }}']


@pytest.fixture(scope="module")
def visit():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")

    def open_page(file, width=1280):
        page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("requestfailed", faults.append)
        page.on("request", lambda r: r.url.startswith(file.parent.as_uri()) or faults.append(r.url))
        page.goto(file.as_uri())
        assert faults == []
        assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for link in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
            assert (file.parent / link.partition("#")[0]).is_file()
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield open_page
        browser.close()


@pytest.mark.parametrize("head", HEADS)
def test_pages_open_from_a_moved_folder_and_show_names_as_text(visit, train, tmp_path, head):
    # A folder's name cannot hold a slash, so the class named <b>x</b> comes from a CSV file.
    names, lists = dict(zip(AWKWARD, ["<b>x</b>", *AWKWARD[1:]], strict=True)), []
    for seed in range(2):
        folder = write_domain(tmp_path / f"<i>{seed}", seed=seed, classes=AWKWARD, counts=10)
        lists.append(tmp_path / f"<i>{seed}.csv")
        with lists[-1].open("w", newline="") as stream:
            csv.writer(stream).writerows((path, names[path.parent.name]) for path in folder.glob("*/*"))
    run = train(tmp_path / "run", source=lists[0], target=lists[1], head=head, report=True, steps=30)
    pages = ["report/index.html"]
    if issubclass(HEADS[head], EvidenceHead):
        load(run).explain(lists[1], out=run / "why")
        pages += ["report/gallery.html", "why/index.html", "why/index-2.html"]
    moved = run.rename(tmp_path / "moved")
    for name in pages:
        page = visit(moved / name, width=360 if "index" in name else 1280)
        assert (
            page.locator("i, script").count()
            == page.locator("b", has_text="x").filter(has_not_text="<").filter(has_not_text="$").count()
            == 0
        )
        assert head == "linear" or "<b>x</b>" in page.inner_text("body") or name == "why/index-2.html"


def test_the_first_page_stays_small_with_345_classes(visit, train, tmp_path):
    classes = [f"class {number}" for number in range(345)]
    source, target = (write_domain(tmp_path / str(n), seed=n, classes=classes, counts=1, size=(8, 8)) for n in range(2))
    page = visit(
        train(source=source, target=target, report=True, **{"prototype.per_class": 10}) / "report" / "index.html"
    )
    assert page.locator("nav a").count() == 345
    assert page.evaluate("document.images.length") < 300


def test_formulas_stay_text_in_a_csv(tcpl, train, tmp_path):
    source = write_domain(tmp_path / "data", seed=0, classes=["=1+1", "@SUM(1)", "-2"])
    run = train(source=source, target=source, head="linear", steps=40)
    tcpl("predict", run, source, "--out", tmp_path / "answers.csv")
    rows = csv.DictReader((tmp_path / "answers.csv").read_text().splitlines())
    assert {row["label"] for row in rows} == {"'=1+1", "'@SUM(1)", "'-2"}
