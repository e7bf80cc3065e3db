"""`tcpl tllib` from end to end, on a script and a stand-in for tllib of our own. None of this needs a checkout."""

import errno
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from processes import kill_at, run_apart
from synthetic import CLASSES, contents, differing, read_json

from tcpl_plugin import load
from tcpl_plugin.data.images import open_image
from tcpl_plugin.runs import finish as writer
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun

SCRIPT = Path(__file__).parents[1] / "support" / "host" / "adapt.py"
PROTOTYPES, MEMORY = (["--recipe", f"dann-{head}", "--report", "off"] for head in ("prototype", "memory"))


def write_list(file, domain, classes=CLASSES):
    lines = [f"{image} {classes.index(image.parent.name)}\n" for image in sorted(domain.glob("*/*"))]
    file.write_text("".join(lines), encoding="utf-8")


@pytest.fixture
def launch(source, target, tmp_path):
    """Run the script, which must end with `status`, and return what it printed. Its log is tmp_path/`log`."""
    for domain in (source, target):
        write_list(tmp_path / f"{domain.name}.txt", domain)

    def run(ours=(), its=(), log="log", prepare=None, status=0):
        data = [tmp_path, "--source", source.name, "--target", target.name, "--scratch", "--log", log]
        ended, printed = run_apart("tllib", *ours, "--", SCRIPT, *data, *its, output=tmp_path / "out", prepare=prepare)
        assert ended == status, printed
        return printed

    return run


def checkpoint(log, name="latest"):
    return torch.load(log / "checkpoints" / f"{name}.pth", weights_only=True)


def latest_accuracy(printed):
    return float(re.search(r"latest_acc1 = ([\d.]+)", printed)[1])


def test_the_run_records_what_was_used_and_names_classes_by_their_folders(launch, target, tmp_path):
    printed, log = launch(["--recipe", "dann-prototype"]), tmp_path / "log"
    config, metrics = yaml.safe_load((log / "config.yaml").read_bytes()), read_json(log / "metrics.json")
    assert (config["alignment"], config["batch_size"], config["steps"]) == (["dann"], 6, 9)
    assert config["optimizer"] == {"name": "sgd", "lr": 0.02, "weight_decay": 1e-3, "momentum": 0.9, "nesterov": True}
    assert not config.keys() & {"memory", "cdan", "lora", "freeze_batch_norm", "holdout"}
    record = config["trained_by"]
    assert (record["script"], record["options"]) == ("adapt.py", ["--recipe=dann-prototype", "--fast=on"])
    assert record["arguments"][1:3] == ["--source", "day"]
    assert "<title>adapt.py day→dusk --recipe=dann-prototype" in (log / "report" / "index.html").read_text("utf-8")
    assert (metrics["baseline"], metrics["gain"], metrics["baseline_accuracy"]) == (None, None, None)
    assert "no verdict" in printed
    assert re.search(r"accepted by class: back_pack: \d+, café chair: \d+, mug: \d+", printed)
    assert "alignment" not in RunFolder(log).read_log()[-1]["losses"]  # the script has DANN already
    assert load(log).classes == [*CLASSES, "(class 3)"]
    assert load(log).evaluate(target)["accuracy"] == pytest.approx(latest_accuracy(printed), abs=0.1)


@pytest.mark.parametrize("ours", [PROTOTYPES, MEMORY, ["--fast"]], ids=["prototypes", "memory", "fast"])
def test_a_killed_script_resumes_bit_for_bit(launch, tmp_path, ours):
    whole = launch(ours, log="whole")
    launch(ours, prepare=partial(kill_at, 8), status=-signal.SIGKILL)
    assert latest_accuracy(launch([*ours, "--resume"])) == latest_accuracy(whole)
    for name in ("latest", "best"):
        assert differing(checkpoint(tmp_path / "whole", name), checkpoint(tmp_path / "log", name)) == []
    if ours != ["--fast"]:
        assert differing(tmp_path / "whole", tmp_path / "log") == []
        assert read_json(tmp_path / "log" / "metrics.json")["resumed_from_step"] == 6
        assert RunFolder(tmp_path / "log").read_log() == RunFolder(tmp_path / "whole").read_log()


def failing_to_write_the_model(error):
    def fail(*_):
        raise error

    writer.save_model = fail


def test_a_training_that_ended_needs_only_its_run_written_and_the_same_options(launch, tmp_path):
    launch(MEMORY, prepare=partial(failing_to_write_the_model, KeyboardInterrupt()), status=130)
    before = checkpoint(tmp_path / "log")
    assert "lr was 0.02, and is now 0.1" in launch([*MEMORY, "--resume"], ["--lr", 0.1], status=1)
    launch([*MEMORY, "--resume"], prepare=partial(kill_at, 1))
    assert differing(before, checkpoint(tmp_path / "log")) == []
    assert read_json(tmp_path / "log" / "metrics.json")["steps"] == 9


def test_a_run_is_replaced_only_on_request_and_only_by_a_whole_one(launch, tmp_path):
    def kept():
        return {name: data for name, data in contents(tmp_path / "log").items() if name.parts[0] != "checkpoints-new"}

    launch(PROTOTYPES)
    old, again = kept(), [*MEMORY, "--overwrite"]
    assert "--resume or --overwrite" in launch(MEMORY, status=1)
    launch(again, prepare=partial(kill_at, 5), status=-signal.SIGKILL)
    assert kept() == old
    full_disk = partial(failing_to_write_the_model, OSError(errno.ENOSPC, "full"))
    assert "the disk is full" in launch([*MEMORY, "--resume"], prepare=full_disk, status=1)
    assert kept() == old
    launch([*MEMORY, "--resume"])
    assert "head.bank.keys" in checkpoint(tmp_path / "log")
    assert StoredRun(tmp_path / "log").card.head == "memory"
    assert not (tmp_path / "log" / "checkpoints-new").exists()


def test_no_remnant_lets_another_training_take_a_finished_ones_place(launch, source, target, tmp_path):
    launch(["--fast"], ["--epochs", 1])
    best = (checkpoints := tmp_path / "log" / "checkpoints").joinpath("best.pth").read_bytes()
    (tmp_path / "log" / "checkpoints-new").mkdir()  # of an --overwrite that was killed in its first epoch
    assert "lr was 0.02" in launch(["--fast", "--resume"], ["--lr", 0.1], status=1)
    write_list(tmp_path / "day.txt", source, CLASSES[::-1])
    write_list(tmp_path / "dusk.txt", target, CLASSES[::-1])
    assert "trained on other data" in launch(["--fast", "--resume"], status=1)
    for name in ("latest.pth", "resume.pt"):
        (checkpoints / name).unlink()
    assert "--resume or --overwrite" in launch(["--fast"], status=1)
    assert "Start again with --overwrite" in launch(["--fast", "--resume"], status=1)
    assert (checkpoints / "best.pth").read_bytes() == best


def test_a_training_goes_on_when_its_images_have_moved_and_one_has_gone(launch, target, tmp_path):
    launch(MEMORY, ["--epochs", 1])
    next((moved := shutil.copytree(target, tmp_path / "moved")).glob("*/*")).unlink()
    write_list(tmp_path / "dusk.txt", moved)
    launch([*MEMORY, "--resume"], ["--epochs", 2])
    assert read_json(tmp_path / "log" / "metrics.json")["resumed_from_step"] == 3


def test_with_no_options_it_gives_the_last_accuracy_on_the_test_split_and_keeps_its_log(launch, source, tmp_path):
    write_list(tmp_path / "test.txt", source, CLASSES[::-1])
    its = ["--target", "dusk", "test", "--epochs", 1, "--iters-per-epoch", 40]
    printed = launch(its=its)
    validated, tested = map(float, re.findall(r"Acc@1 (\S+)", printed))
    assert latest_accuracy(printed) == pytest.approx(tested, abs=0.05) != validated
    assert "--resume or --overwrite" in launch(status=1)


def test_lists_that_number_their_folders_differently_are_refused(launch, target, tmp_path):
    write_list(tmp_path / "dusk.txt", target, CLASSES[::-1])
    assert "back_pack is 0 in the source and 2 in the target" in launch(MEMORY, prepare=partial(kill_at, 1), status=1)


@pytest.mark.parametrize(
    "its",
    [
        ["--arch", "convnext_atto"],
        ["--arch", "mobilenetv3_small_050"],
        ["--arch", "ghostnet_050"],
        ["--arch", "test_vit", "--class-token"],
        ["--arch", "lenet", "--data", "GreyLists", "--no-pool", "--resize-size", 28],
        ["--parallel", "--jitter"],
    ],
    ids=lambda its: its[1],
)
def test_the_run_answers_as_the_script_did(launch, target, tmp_path, its):
    printed, run = launch(MEMORY, [*its, "--epochs", 1, "--iters-per-epoch", 8]), load(tmp_path / "log")
    assert run.evaluate(target)["accuracy"] == pytest.approx(latest_accuracy(printed), abs=0.1)
    assert StoredRun(tmp_path / "log").card.pooled_output == ("--class-token" in its)
    for why in run.explain(target / "mug"):  # a key is its own picture's, so the backbones must be one function
        keys = run.model.head.features(run.model.encode(run.transform(why.evidence[0].origin)[None]))
        stored = run.model.head.bank.keys[run.classes.index(why.label), why.evidence[0].unit]
        assert torch.cosine_similarity(keys[0], stored, dim=0) > 0.999


def test_images_are_read_as_the_script_reads_them(launch, source, tmp_path):
    own = shutil.copytree(source, tmp_path / "own")
    (exif := Image.Exif())[0x0112] = 6
    Image.open(own / "mug" / "2-0.png").resize((24, 12)).save(own / "mug" / "turned.jpg", exif=exif)
    frames = [Image.new("RGB", (24, 24), colour) for colour in ("blue", "red")]
    frames[0].save(own / "mug" / "moving.jpg", "gif", save_all=True, append_images=frames[1:])
    write_list(tmp_path / "day.txt", own)
    launch(MEMORY, ["--epochs", 1])
    run = load(tmp_path / "log")
    pictures = {original.name: file for file, original in originals(tmp_path / "log").items()}
    assert open_image(pictures["turned.jpg"]).size == (224, 112)
    assert np.array(open_image(pictures["moving.jpg"])).mean((0, 1)).argmax() == 2
    for why in run.explain([own / "mug" / "turned.jpg", own / "mug" / "moving.jpg"], why_not=["mug"]):
        nearest = max(why.evidence if why.label == "mug" else why.rivals["mug"].evidence, key=lambda t: t.similarity)
        assert nearest.similarity == pytest.approx(1, abs=1e-5)


def originals(log):
    return {log / "evidence" / name: Path(path) for name, path in read_json(log / "evidence" / "paths.json").items()}


@pytest.mark.parametrize("ours", [[], MEMORY], ids=["plain", "ours"])
def test_divergence_is_named(launch, ours):
    printed = launch(ours, ["--lr", 1e9], status=1)
    assert "Train again with a lower --lr" in printed
    assert "Traceback" not in printed
