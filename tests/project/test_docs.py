"""The manual keeps up with the code."""

import re
import runpy
from pathlib import Path

import tcpl_plugin

PROJECT = Path(__file__).parents[2]


def test_the_api_reference_is_current_and_whole():
    writer = runpy.run_path(str(PROJECT / "docs" / "write_api.py"))
    page = writer["page"]()
    assert page == writer["FILE"].read_text(encoding="utf-8"), "Run: python docs/write_api.py"
    assert set(re.findall(r"^### (\w+)", page, re.MULTILINE)) == {*tcpl_plugin.__all__, *tcpl_plugin.nn.__all__, "Run"}


def test_every_link_leads_somewhere():
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            file = page.parent / name if name else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
