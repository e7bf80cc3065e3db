"""No command replaces or removes what it cannot show it wrote, nor an input; each replaces its own earlier output."""

import errno
import io
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from synthetic import TINY, contents, differing, flags, read_json, write_domain

from tcpl_plugin import TcplError, load
from tcpl_plugin.cli import main
from tcpl_plugin.data import cache as row_store
from tcpl_plugin.data import digits
from tcpl_plugin.report import comparison
from tcpl_plugin.runs import demo
from tcpl_plugin.utils.outputs import Output

STORED = Path(__file__).parents[1] / "stored" / "format-1"
OTHERS = ["notes.txt", ".lock", "index-2024.html", "gallery-9.html", "999.jpg", "source-999.jpg", "mine/config.yaml"]


@pytest.fixture(autouse=True)
def quick_drawing(monkeypatch):
    """What is in a chart has no say in where it is written."""
    monkeypatch.setattr(comparison, "_plot", lambda _, rows, __: Figure((1, len(rows))))


@pytest.fixture
def commands(trained, source, target, monkeypatch):
    """Each writing command as a function of its folder and of a turn, which changes what it writes."""
    few = digits.load_digits()
    few.update(images=few.images[:10], target=few.target[:10])
    monkeypatch.setattr(digits, "load_digits", lambda: few)
    monkeypatch.setattr(digits, "TYPEFACES", digits.TYPEFACES[:1])
    monkeypatch.setattr(digits, "PRINTS_OF_EACH", 1)
    train = demo.train
    monkeypatch.setattr(demo, "train", lambda *data, **settings: train(*data, **TINY | settings))
    data, runs = ["--source", source, "--target", target, *flags(TINY)], [trained("prototype"), trained("memory")]
    return {
        "train": lambda out, turn: [*data, "--report=on", f"--seed={turn}", "--out", out],
        "demo": lambda out, turn: ["--seed", turn, "--out", out],
        "prune": lambda out, turn: [runs[turn], "--fraction", 0.5, "--out", out],
        "predict": lambda out, turn: [runs[0], target, "--reject-rate", turn / 2, "--out", out / "answers.csv"],
        "export": lambda out, turn: [runs[turn], "--out", out / "model.onnx"],
        "select": lambda out, turn: [runs[turn], "--fraction=0.5", "--out", out / "a.txt", "--scores", out / "a.csv"],
        "explain": lambda out, turn: [runs[turn], target / "mug", "--out", out],
        "compare": lambda out, turn: [*data, "--methods", *["source-only", "mcc"][: turn + 1], "--out", out],
    }


def plant(top):
    folders = [top, *(path for path in top.rglob("*") if path.is_dir() and "data" not in path.relative_to(top).parts)]
    planted = {folder / name: f"{name} is mine".encode() for folder in folders for name in OTHERS}
    planted |= {page.with_name("index-2.html"): page.read_bytes() for page in top.rglob("index.html")}
    for file, content in planted.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    return planted


WRITERS = ["train", "demo", "prune", "predict", "select", "explain", "compare"]


@pytest.mark.parametrize("name", WRITERS)
def test_other_peoples_files_in_and_around_the_output_stay(tcpl, commands, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    planted = plant(tmp_path)
    assert tcpl(name, *commands[name](out, 0)).status == 0
    planted |= plant(tmp_path)
    before, turn = contents(out), 1
    ended = tcpl(name, *commands[name](out, turn))
    if name in ("train", "demo", "prune"):
        assert "holds a run already" in ended.err
        assert ("--overwrite" in ended.err, "--resume" in ended.err) == (name != "prune", name == "train")
        assert contents(out) == before
    if name in ("train", "demo"):
        ended = tcpl(name, *commands[name](out, turn), "--overwrite")
    if name != "prune":
        assert ended.status == 0, ended.err
        assert contents(out) != before
    assert {file: file.read_bytes() for file in planted} == planted


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("train", file) for file in ("config.yaml", "model.safetensors", "log.jsonl", "report/index.html")),
        *(("compare", f"results.{suffix}") for suffix in ("csv", "md", "tex", "png")),
        ("demo", "data/handwritten/0/0.png"),
        ("prune", "metrics.json"),
        ("predict", "answers.csv"),
        ("export", "model.onnx"),
        ("select", "a.txt"),
        ("select", "a.csv"),
        ("explain", "index.html"),
    ],
)
def test_another_persons_file_in_the_place_of_ours_is_named(refused, commands, tmp_path, name, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("mine")
    message = refused(name, *commands[name](tmp_path, 0), *["--overwrite"] * (name in ("train", "demo")))
    assert str(tmp_path / file.partition("/")[0]) in message
    assert (tmp_path / file).read_text() == "mine"


def test_answers_that_a_user_has_corrected_are_kept(tcpl, refused, commands, tmp_path):
    tcpl("predict", *commands["predict"](tmp_path, 0))
    (tmp_path / "answers.csv").write_bytes(
        corrected := (tmp_path / "answers.csv").read_bytes().replace(b",mug", b",jug")
    )
    assert "has been changed since" in refused("predict", *commands["predict"](tmp_path, 0))
    assert (tmp_path / "answers.csv").read_bytes() == corrected


def test_a_copied_config_does_not_make_a_folder_a_run(refused, trained, target, tmp_path, monkeypatch):
    shutil.copy(trained("linear") / "config.yaml", tmp_path)
    for name in ("evidence", "report"):
        shutil.copytree(target, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    for change in (["--target", "evidence"], ["--target", "evidence", "--overwrite"], []):
        assert "not part of a tcpl run" in refused("train", "--recipe", "config.yaml", *change, "--out", ".")
    assert contents(tmp_path).items() >= before.items()


def test_inputs_and_a_runs_files_are_never_an_output(tcpl, refused, train, trained, source, target, tmp_path):
    listed = tmp_path / "chosen.csv"
    tcpl("select", trained("memory"), "--fraction", 0.5, "--out", listed)
    run = train(tmp_path / "run", source=listed)
    (tmp_path / "link").symlink_to(tmp_path)
    before = contents(tmp_path)
    for file in (listed, tmp_path / "link" / listed.name):
        assert "is an input" in refused("select", run, "--fraction", 0.5, "--out", file)
    for file in (run / "model.safetensors", run / "metrics.json", target / "mug" / "2-0.png"):
        assert "would be replaced" in refused("predict", run, target, "--out", file)
    again = ["train", "--source", source, "--target", target, *flags(TINY), "--out", run, "--overwrite"]
    for own in (["--target", run / "evidence"], ["--recipe", run / "config.yaml"], ["--weights", run]):
        assert "is an input" in refused(*again, *own)
    assert contents(tmp_path) == before


def test_an_edited_config_is_the_recipe_of_its_own_folder(tcpl, train):
    config = train() / "config.yaml"
    config.write_text(edited := config.read_text().replace("steps: 6", "steps: 4 # fewer"))
    for how in ("--overwrite", "--resume"):
        assert tcpl("train", "--recipe", config, "--out", config.parent, how).status == 0
    assert (config.read_text(), read_json(config.parent / "metrics.json")["steps"]) == (edited, 4)


def test_a_run_that_was_copied_without_its_manifest_is_overwritten_whole(train, tmp_path):
    run = shutil.copytree(STORED / "prototype", tmp_path / "run")
    (run / "evidence" / "notes.txt").write_text("mine")
    train(run, head="linear", overwrite=True)
    assert not list(run.glob("evidence/*.jpg"))
    assert ((run / "evidence" / "notes.txt").read_text(), (run / "expected.json").exists()) == ("mine", True)


def test_an_edited_copy_of_predictions_is_not_replaced(tcpl, refused, commands, tmp_path):
    tcpl("predict", *commands["predict"](tmp_path / "first", 0))
    (tmp_path / "answers.csv").write_bytes((tmp_path / "first" / "answers.csv").read_bytes().replace(b",mug", b",jug"))
    assert "nothing shows that this command wrote it" in refused("predict", *commands["predict"](tmp_path, 0))


@pytest.mark.parametrize("fatal", ["replace", "unlink"])
def test_a_command_that_dies_halfway_can_be_repeated(tmp_path, monkeypatch, fatal):
    def command(text):
        output = Output("test")
        output.write_text(tmp_path / "a", text)
        output.clear(tmp_path)
        output.write_text(tmp_path / "a", text)
        with output.growing(tmp_path / "log"):
            (tmp_path / "log").write_text(text)

    command("first")
    with monkeypatch.context() as patch:
        patch.setattr(Path, fatal, lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            command("second")
    command("third")
    assert [file.read_text() for file in tmp_path.glob("[!.]*")] == ["third", "third"]


def test_a_full_disk_is_named_and_the_earlier_file_kept(tcpl, refused, commands, tmp_path, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tcpl("predict", *commands["predict"](tmp_path, 0))
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert "answers.csv: the disk is full" in refused("predict", *commands["predict"](tmp_path, 1))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("share", [0, 0.3, 0.6])
@pytest.mark.parametrize("name", ["metrics.json", "config.yaml", "evidence/source-3.jpg", "evidence/paths.json"])
def test_a_file_of_a_run_that_was_cut_short_is_named(refused, trained, tmp_path, name, share):
    file = shutil.copytree(trained("memory"), tmp_path / "run") / name
    file = next(file.parent.glob("*.jpg")) if file.suffix == ".jpg" else file
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert str(file) in refused("prune", tmp_path / "run", "--fraction", 0.5, "--out", tmp_path / "pruned")


def test_a_damaged_run_can_be_overwritten(train):
    run = train()
    for name, size in {"checkpoint.pt": 1000, "model.safetensors": 0, "metrics.json": 9}.items():
        (run / name).write_bytes((run / name).read_bytes()[:size])
    assert read_json(train(run, overwrite=True) / "metrics.json")["steps"] == 6


def test_a_whole_cache_is_read_without_writing_to_it(train, monkeypatch):
    first = train(freeze_backbone=True)
    monkeypatch.setattr(row_store.RowStore, "_insert", None)
    assert differing(train(freeze_backbone=True), first) == []


def test_a_pruned_run_has_no_figure_of_its_parent(tcpl, train, target, tmp_path):
    tcpl("prune", train(test=target, head="prototype"), "--units", "mug:0", "--out", tmp_path)
    assert "test_accuracy" not in read_json(tmp_path / "metrics.json")


def test_an_unregistered_head_is_named(trained, tmp_path):
    stored = (trained("linear") / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(stored.replace(rb"\"linear\"", rb"\"theirs\""))
    with pytest.raises(TcplError, match="the head 'theirs', which is not registered"):
        load(tmp_path)


def test_names_stay_text_on_any_console_and_in_tables(tmp_path, monkeypatch):
    source, target = (write_domain(tmp_path / name, seed=len(name), classes=["猫", "b"]) for name in ("$x_1$", "t"))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    data = ["--source", str(source), "--target", str(target)]
    assert main(["check", *data]) == main(["compare", *data, *flags(TINY), "--methods=mcc", f"--out={tmp_path}"]) == 0
    assert rb"\u732b" in console.buffer.getvalue()
    assert r"\$x_1\$→t" in (tmp_path / "results.md").read_text(encoding="utf-8")
