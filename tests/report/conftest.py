"""A real browser for the pages."""

import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=program))
        launched.close()


@pytest.fixture
def visit(browser):
    """Open a page that must be whole, in a new tab. It may log nothing, and load nothing from elsewhere.

    Each `person` has a browser profile of their own.
    """
    profiles, faults = {}, []

    def open_page(file, width=1280, height=800, person="me"):
        if person not in profiles:
            profiles[person] = browser.new_context()
        page = profiles[person].new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(file.parent.as_uri()) or faults.append(request.url))
        page.set_viewport_size({"width": width, "height": height})
        page.goto(file.as_uri())
        assert faults == []
        page.wait_for_function("document.images.length && [...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for link in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
            assert (file.parent / link.partition("#")[0]).is_file()
        return page

    yield open_page
    for profile in profiles.values():
        profile.close()
    assert faults == []


@pytest.fixture
def save(tmp_path):
    """Press a button that saves, and return the file. The page is told which folder that went to."""

    def press(page, button="#save"):
        with page.expect_download() as download:
            page.click(button)
        download.value.save_as(file := tmp_path / "my downloads" / download.value.suggested_filename)
        page.fill("#folder", str(file.parent))
        page.locator("#folder").blur()
        return file

    return press


@pytest.fixture
def obey(tcpl, tmp_path, monkeypatch):
    """Run a command as a page shows it, which must succeed. Return its words and its output."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        program, *words = shlex.split(command)
        ended = tcpl(*words)
        assert (program, ended.status) == ("tcpl", 0), ended.err
        return words, ended.out

    return run
