"""The page of `tcpl suggest`, used as a person would."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from synthetic import CLASSES, out_of, read_rows, write_domain, write_labels

from tcpl_plugin import TcplError
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.pages import Worksheet, write_labelling
from tcpl_plugin.report.site import Commands
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.outputs import Output

NAMES = ["bike_helmet", "bike", "bottle", "desk_lamp", "lamp", "mug", *(f"thing {number}" for number in range(59))]


@pytest.fixture
def sheet(target, tmp_path):
    """Write a page of some of the target's images, all of which a model of 65 classes calls mug."""

    def write(rows=range(6), folder=target, name="ask", classes=NAMES, drawn=()):
        images, commands = read_domain(folder).subset(rows), Commands(Path("run"), Path("run-2"))
        cases = None if drawn else [Case(path, "mug", 0.5) for path in images.paths]
        worksheet = Worksheet(images, classes, cases, commands, commands.train("--labels"), drawn)
        write_labelling(worksheet, page := tmp_path / f"{name}.html", Output("suggest"))
        return page

    return write


def labels_in(file):
    return [row["label"] for row in read_rows(file)]


def type_in(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def label_truly(page, count):
    for _ in range(count):
        type_in(page, Path(page.get_attribute("#name", "title")).parent.name[:2])


def test_three_rounds_under_one_name_end_with_all_sixty_labels(visit, save, obey, tcpl, train, tmp_path):
    """After the first round the images move and its file is deleted. A colleague does half of the third."""
    target = write_domain(tmp_path / "images", seed=5, ground=110, counts=24)
    run, moved, given = train(tmp_path / "run", target=target), [], {}
    for number in (1, 2, 3):
        assert tcpl("suggest", run, "--count", 20, "--out", "twenty.csv", *moved).status == 0
        page = visit(tmp_path / "twenty.html")
        assert page.inner_text("#progress") == "Image 1 of 20; 0 labelled."
        if number == 3:
            theirs = visit(Path(shutil.copy(tmp_path / "twenty.html", tmp_path / "mailed.html")), person="colleague")
            for _ in range(10):
                theirs.keyboard.press("ArrowRight")
            label_truly(theirs, 10)
            page.set_input_files("#file", save(theirs))
            expect(page.locator("#message")).to_contain_text("Added 10 labels")
        label_truly(page, 10 if number == 3 else 20)
        file = save(page)
        given |= {Path(row["path"]).name: row["label"] for row in read_rows(file)}
        run = out_of(obey(page.inner_text("#command"))[0])
        if number == 1:
            moved = ["--target", target.rename(tmp_path / "moved images")]
            file.unlink()
        elif number == 2:
            moved = []
    stored = StoredRun(run).labels.values()
    assert sorted(label.round for label in stored) == [1] * 20 + [2] * 20 + [3] * 20
    assert {label.path.name: label.name for label in stored} == given
    assert all(name == CLASSES[int(file[0])] for file, name in given.items())


def test_an_empty_sheet_says_where_the_labels_went(tcpl, refused, trained, tmp_path):
    run, file = trained("linear"), tmp_path / "five.csv"
    tcpl("suggest", run, "--count", 5, "--out", file)
    assert "downloads folder" in refused("train", "--from", run, "--labels", file, "--out", tmp_path / "next")
    assert "downloads folder" in refused("evaluate", run, file)


def test_each_save_has_its_own_name_and_no_stale_command_is_shown(visit, save, sheet):
    page = visit(sheet())
    page.keyboard.press("1")
    first = save(page)
    assert first.read_bytes().startswith(b"\xef\xbb\xbfpath,label,drawn,")
    command = re.escape(f"tcpl train --from run --labels '{first}' --out run-2-")
    assert re.fullmatch(command + "[0-9a-f]{8}", page.inner_text("#command"))
    for key in ["ArrowLeft", "2"]:
        page.keyboard.press(key)
    expect(page.locator("#command")).to_be_hidden()
    second = save(page)
    assert (labels_in(first)[0], labels_in(second)[0]) == ("bike_helmet", "bike")
    page.reload()
    assert f" --labels ~/Downloads/{second.name} --out " in page.inner_text("#command")


def test_a_double_click_labels_one_image(visit, sheet):
    page = visit(sheet())
    for button in ["#choices [value=lamp]", "#agree"]:
        page.dblclick(button)
    assert page.inner_text("#progress") == "Image 3 of 6; 2 labelled."


def test_part_of_a_name_gives_its_match(visit, save, sheet):
    page = visit(sheet())
    for text in ["bot", "bike", "Lamp", "helm", "Desk L"]:
        type_in(page, text)
    page.keyboard.type("bi")
    for key in ["ArrowDown", "Enter"]:
        page.keyboard.press(key)
    assert labels_in(save(page)) == ["bottle", "bike", "lamp", "bike_helmet", "desk_lamp", "bike"]


def test_a_new_class_takes_a_confirmation_and_goes_when_unused(visit, sheet):
    page = visit(sheet())
    page.once("dialog", lambda dialog: dialog.dismiss())
    type_in(page, "cup")
    assert page.inner_text("#progress") == "Image 1 of 6; 0 labelled."
    page.once("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Enter")
    expect(page.locator("#choices [value=cup]")).to_have_count(1)
    page.click("#undo")
    expect(page.locator("#choices [value=cup]")).to_have_count(0)
    assert page.inner_text("#progress") == "Image 1 of 6; 0 labelled."


def test_unsaved_work_is_offered_back_by_the_next_page_of_that_name(visit, save, sheet):
    page = visit(sheet(range(4)))
    page.keyboard.type("123")
    sheet(range(2, 8))
    page.reload()
    expect(page.locator("#earlier")).to_contain_text("3 labels that you never saved")
    page.click("text=Add them here")
    assert page.inner_text("#progress").endswith("; 1 labelled.")
    assert sorted(filter(None, labels_in(save(page)))) == ["bike", "bike_helmet", "bottle"]
    sheet(range(10, 12))
    page.reload()
    assert page.inner_text("#earlier") == ""


def test_an_unsaved_sample_is_offered_back_only_as_its_own_file(visit, save, sheet):
    drawn = ["random no. 1", "random no. 2", "random no. 3"]
    page = visit(sheet(range(3), drawn=drawn))
    page.keyboard.type("12")
    sheet(range(5, 8))
    page.reload()
    expect(page.get_by_text("Add them here")).to_have_count(0)
    file = save(page, "#earlier >> text=Save them")
    assert [(row["label"], row["drawn"]) for row in read_rows(file)] == list(zip([*NAMES[:2], ""], drawn, strict=True))
    page.set_input_files("#file", file)
    expect(page.locator("#message")).to_contain_text("Left out 2 labels")
    expect(page.locator("#save")).to_be_disabled()


@pytest.mark.parametrize("flag", ["--random", "--changed"])
def test_a_sample_hides_the_answers_and_leads_to_a_measurement(visit, save, obey, tcpl, train, target, tmp_path, flag):
    # After one step many answers differ from the baseline's.
    run, pages = train(tmp_path / "run", steps=1, head="prototype", freeze_backbone=True), []
    for _ in range(2):
        assert tcpl("suggest", run, flag, "--count", 4, "--out", "check.csv").status == 0
        pages.append(json.loads(re.search(r"const data = (.*);\n", (tmp_path / "check.html").read_text("utf-8"))[1]))
    assert pages[0]["cases"] != pages[1]["cases"]
    assert {key for case in pages[1]["cases"] for key in case} == {"path", "picture", "fingerprint", "drawn"}
    assert (pages[1]["units"], len(pages[1]["pictures"])) == ([], 4)
    page = visit(tmp_path / "check.html")
    page.keyboard.press("Enter")
    assert page.inner_text("#progress") == "Image 1 of 4; 0 labelled."
    for _ in range(4):
        assert page.locator("#choices button").evaluate_all("all => all.map(b => b.value)") == [*CLASSES, "(unknown)"]
        label_truly(page, 1)
    asked, saved = read_rows(tmp_path / "check.csv"), read_rows(save(page))
    assert [(row["path"], row["drawn"]) for row in saved] == [(row["path"], row["drawn"]) for row in asked]
    words, out = obey(page.inner_text("#command"))
    assert (words[0], json.loads(out)["gain"] is None) == ("evaluate", False)


def test_number_keys_stay_through_new_classes_and_filters(visit, save, sheet):
    page = visit(sheet(classes=NAMES[:6]))
    page.once("dialog", lambda dialog: dialog.accept())
    type_in(page, "aardvark")
    page.keyboard.type("la")
    assert page.locator("#choices [value]").all_inner_texts() == ["5 lamp", "4 desk_lamp"]
    page.keyboard.press("Escape")
    page.keyboard.type("15")
    assert labels_in(save(page))[:3] == ["aardvark", "bike_helmet", "lamp"]


def test_digits_type_the_names_that_begin_with_one(visit, save, sheet):
    page = visit(sheet(classes=["01", "02", "10", "100"]))
    for text in ["10", "2", "01"]:
        type_in(page, text)
    assert labels_in(save(page))[:3] == ["10", "02", "01"]


def test_enter_does_not_press_the_last_button_again(visit, sheet):
    page = visit(sheet(drawn=[f"random no. {place}" for place in range(1, 7)]))
    for button in ["#choices [value=lamp]", "#skip"]:
        page.click(button)
        page.keyboard.press("Enter")
    assert page.inner_text("#progress") == "Image 3 of 6; 1 labelled."


def test_two_tabs_keep_each_other_s_labels(visit, save, sheet):
    first, second = visit(file := sheet()), visit(file)
    second.keyboard.press("ArrowLeft")
    for count, (page, other, key) in enumerate([(first, second, "1"), (second, first, "2"), (first, second, "3")], 1):
        page.keyboard.press(key)
        expect(other.locator("#save")).to_contain_text(f"Save {count} label")
    assert labels_in(save(second)) == ["bike_helmet", "bottle", "", "", "", "bike"]


@pytest.mark.parametrize(("width", "height"), [(1366, 650), (683, 650), (360, 640)])
def test_image_and_classes_fit_one_window(visit, sheet, width, height):
    page = visit(sheet(), width, height)
    for part in ["#image", "#choices [value=mug]", "#skip", "#save"]:
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    page.click("#choices [value='thing 58']")
    expect(page.locator("#image")).to_be_in_viewport(ratio=1)
    assert page.locator("#image").bounding_box()["height"] > 0.28 * height


def test_the_overview_groups_the_labels_and_leads_back_to_an_image(visit, sheet):
    page = visit(sheet(range(22)))
    page.keyboard.type("2" * 12 + "5" * 8)
    page.click("#review")
    assert page.locator("#overview h3").all_inner_texts() == ["bike (12)", "lamp (8)", "Not labelled (2)"]
    page.get_by_text("Remove label").first.click()
    assert page.locator("#overview h3").all_inner_texts() == ["bike (11)", "lamp (8)", "Not labelled (3)"]
    page.locator("#overview .thumbnail").nth(11).click()
    assert (page.inner_text("#progress"), page.inner_text("#given")) == (
        "Image 13 of 22; 19 labelled.",
        "Your label: lamp",
    )


def test_a_colleague_s_file_is_matched_by_content_and_overwrites_nothing(visit, save, sheet, target, tmp_path):
    theirs = visit(sheet(range(4), shutil.copytree(target, tmp_path / "their copy"), "theirs"), person="colleague")
    theirs.keyboard.type("1234")
    page = visit(sheet(range(3)))
    page.keyboard.press("6")
    page.set_input_files("#file", save(theirs))
    expect(page.locator("#message")).to_contain_text("(yours mug, theirs bike_helmet)")
    rows = read_rows(save(page))
    assert [row["label"] for row in rows] == ["mug", "bike", "bottle", "desk_lamp"]
    assert [Path(row["path"]).is_relative_to(target) for row in rows] == [True, True, True, False]
    page.click("text=Use theirs")
    assert labels_in(save(page))[0] == "bike_helmet"


def test_a_spreadsheet_s_file_loads_and_a_bad_one_says_why(visit, save, sheet, target, tmp_path):
    page, paths, file = visit(sheet(range(8, 11))), read_domain(target).paths[8:11], tmp_path / "filled.csv"
    text = f'predicted;Label;path\r\nmug;Desk Lamp;{paths[0]}\r\nmug;;{paths[1]}\r\nmug;"\'=a;""b""";{paths[2]}\r\n'
    faulty = {
        "not UTF-8": text.encode("cp1252"),
        "needs the columns": f"path,predicted\n{paths[0]},mug\n".encode(),
        "no label filled in": f"path,label,predicted\n{paths[0]},,mug\n".encode(),
    }
    for message, content in (faulty | {"Added 2 labels": text.encode("utf-8-sig")}).items():
        file.write_bytes(content)
        page.set_input_files("#file", file)
        expect(page.locator("#message")).to_contain_text(message)
    assert labels_in(save(page)) == ["desk_lamp", "", '\'=a;"b"']


def test_a_browser_that_keeps_nothing_says_so_and_still_saves(visit, save, sheet):
    page = visit(sheet())
    page.keyboard.press("1")
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    page.keyboard.type("23")
    expect(page.locator("#unkept")).to_be_visible()
    assert labels_in(save(page))[:3] == NAMES[:3]


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_enter_agrees_after_an_undo_by_keyboard(visit, save, sheet, key):
    page = visit(sheet())
    page.keyboard.type("123")
    page.focus("#undo")
    press(page, key, "Enter", "Enter")
    assert labels_in(save(page)) == ["bike_helmet", "bike", "mug", "mug", "", ""]


def test_keys_undo_and_redo_until_a_new_label_is_given(visit, save, sheet):
    page = visit(sheet())
    page.keyboard.type("123")
    press(page, *["Control+z"] * 3, "Control+Shift+Z", "Control+y")
    assert labels_in(save(page))[:3] == ["bike_helmet", "bike", ""]
    page.keyboard.type("la")
    press(page, "Control+z", "Escape")  # which takes back only the typing
    expect(page.locator("#save")).to_have_text("Save 2 labels")
    press(page, "5")
    expect(page.locator("#redo")).to_be_disabled()


def test_enter_keeps_a_person_s_label_and_moves_on(visit, save, sheet):
    page = visit(sheet())
    press(page, "2", "ArrowLeft")
    assert page.inner_text("#agree") == "Enter keeps your label: bike"
    press(page, "Enter")
    assert page.inner_text("#progress") == "Image 2 of 6; 1 labelled."
    assert labels_in(save(page))[0] == "bike"


def test_the_keys_work_after_a_letter_is_erased_and_one_backspace_too_many_clears_nothing(visit, save, sheet):
    page = visit(sheet())
    press(page, "b", "Backspace", "2", "b", "Backspace", "Enter", "/", "ArrowLeft")
    press(page, "b", "Backspace", "Backspace")
    assert labels_in(save(page))[:3] == ["bike", "mug", ""]
    press(page, "ArrowLeft", "Backspace")
    assert labels_in(save(page))[:3] == ["", "mug", ""]


LAND = ["bridge", "forest", "road", "Straße", "defect_03", "éclair été"]
NO_NEW_CLASS = ["forrest", "road|bridge", "road, bridge", "['road']", "unlabelled", "No label", "-1", "NA", "#N/A", "7"]


def test_a_typo_gives_its_near_match_and_what_the_command_would_refuse_is_no_new_class(visit, save, sheet):
    page = visit(sheet(classes=LAND))
    for name in NO_NEW_CLASS:
        page.fill("#typed", name)
        expect(page.locator("#add")).to_have_count(0)
        expect(page.locator("#objection")).to_contain_text(name)
    page.fill("#typed", "fores")
    expect(page.locator("#objection")).to_be_hidden()
    press(page, "Escape")
    for name in ["forrest", "brigde"]:
        type_in(page, name)
    assert labels_in(save(page))[:2] == ["forest", "bridge"]


def test_the_page_and_the_command_agree_on_every_name(visit, save, sheet, target, tmp_path):
    spellings = {"STRASSE": "Straße", "ｒｏａｄ": "road", "Road.": "road", "éclairété": "éclair été"}
    new = ["roads and rails", "toad", "defect_04", "tench, Tinca tinca"]
    wanted = spellings | {name: name for name in new} | dict.fromkeys([*NO_NEW_CLASS, "forests"], "")
    paths, classes = read_domain(target).paths[: len(wanted)], Classes(LAND, {})
    page = visit(sheet(range(len(wanted)), classes=LAND))
    page.set_input_files("#file", write_labels(tmp_path / "theirs.csv", zip(paths, wanted, strict=True)))
    expect(page.locator("#message")).to_contain_text("“NA” means no label")
    file = save(page)
    assert labels_in(file) == list(wanted.values())
    names = classes.given_names(read_domain(file))
    assert [name or "" for name in names] == list(wanted.values())
    assert classes.with_new(names, file).names == [*LAND, *sorted(new)]
    with pytest.raises(TcplError, match="mistyped"):
        classes.given_names(read_domain(write_labels(tmp_path / "typo.csv", [(paths[0], "forests")])))


def test_relative_paths_are_matched_by_their_end_or_left_out(visit, save, sheet, target, tmp_path):
    copy = shutil.copytree(target, tmp_path / "copy")
    (copy / "mug/2-0.png").rename(copy / "mug/0-0.png")
    page, file = visit(sheet([0, 1, 2, 16], copy)), tmp_path / "filled.csv"
    page.set_input_files("#file", write_labels(file, [("other/0-1.png", "bike"), ("pack/0-1.png", "bike")]))
    expect(page.locator("#message")).to_contain_text("Added 0 labels from filled.csv. None matched")
    expect(page.locator("#save")).to_be_disabled()
    rows = [("0-0.png", "bottle"), ("./back_pack/0-1.png", "bike"), ("..\\copy\\back_pack\\0-2.png", "lamp")]
    page.set_input_files("#file", write_labels(file, rows))
    expect(page.locator("#message")).to_contain_text("Left out 1 label: The path fits several images")
    saved = save(page)
    assert labels_in(saved) == ["", "bike", "lamp", ""]
    assert all(Path(row["path"]).is_file() for row in read_rows(saved))


def test_each_save_from_one_page_trains_a_run_of_its_own(visit, save, obey, tcpl, trained, tmp_path):
    run = shutil.copytree(trained("linear"), tmp_path / "run")
    tcpl("suggest", run, "--count", 4, "--out", "four.csv")
    page = visit(tmp_path / "four.html")
    for count in (1, 2):
        label_truly(page, 1)
        save(page)
        words, _ = obey(page.inner_text("#command") + " --steps 2")
        assert len(StoredRun(out_of(words)).labels) == count


def test_what_an_earlier_release_kept_in_the_browser_still_loads(visit, save, sheet):
    page = visit(sheet(classes=LAND))
    page.evaluate("""() => {
      const {path, fingerprint} = data.cases[0], rows = [{path, label: "forrest", drawn: data.chosen, fingerprint}];
      const command = "tcpl train --from run --out run-2 --labels";
      const work = {rows, saved: null, unsaved: true, address: location.pathname, blind: false, command};
      for (const key of [data.key, "another page"]) localStorage.setItem(`tcpl-labels/${key}`, JSON.stringify(work));
    }""")
    page.reload()
    expect(page.locator("#message")).to_contain_text("“forrest” looks like a typo of forest")
    assert labels_in(save(page))[0] == "forrest"
    file = save(page, "#earlier >> text=Save them")
    assert page.inner_text("#command") == f"tcpl train --from run --out run-2 --labels '{file}'"
