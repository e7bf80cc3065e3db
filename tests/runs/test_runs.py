"""A run is repeatable, blind to the target's labels, and never lost."""

import errno
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from processes import run_apart
from synthetic import CLASSES, COMMITTEE, TINY, contents, differing, flags, read_json

from tcpl_plugin import TcplError, load
from tcpl_plugin.labelers.proposal import LABELERS
from tcpl_plugin.nn import losses as tsallis
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs import finish as writer
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.records import read_source_features
from tcpl_plugin.training.trainer import Trainer

# Dropout, a reversal's counter, pseudo-labels and projections all have state that a resumed run must find again.
STATEFUL = {"steps": 40, "alignment": "mdd", "committee.refreshes": 5, "memory.slots": 4, "holdout": 0.2}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_scrambling_the_targets_labels_changes_no_weight(train, target, tmp_path, head, frozen):
    chance = random.Random(0)
    for number, image in enumerate(chance.sample(sorted(target.glob("*/*")), 24)):
        (tmp_path / CLASSES[number % 3]).mkdir(exist_ok=True)
        shutil.copy(image, tmp_path / CLASSES[number % 3] / f"{number}.png")
    settings = {
        "head": head,
        "alignment": "dann",
        "steps": 80 if frozen else 20,
        "freeze_backbone": frozen,
        "optimizer.lr": 0.01,
    }
    honest, scrambled = train(**settings), train(target=tmp_path, **settings)
    assert differing(honest, scrambled) == []
    accuracies = [read_json(run / "metrics.json")["target_accuracy"] for run in (honest, scrambled)]
    assert accuracies[0] > accuracies[1]


def test_the_seed_decides_the_model(train):
    first = train(seed=1)
    assert differing(first, train(seed=1, report=True)) == []
    assert "head.learned.weight" in differing(first, train(seed=2))


def test_a_moved_run_explains_without_its_data(train, source, target, tmp_path):
    data = shutil.copytree(source, tmp_path / "data")
    before = load(train(tmp_path / "run", source=data)).predict(target)
    shutil.rmtree(data)
    moved = load((tmp_path / "run").rename(tmp_path / "moved"))
    assert moved.predict(target) == before
    assert len(moved.explain(target, out=tmp_path / "pages")) == 24


def signal_during_step(number, count):
    step, taken = Trainer.step, []

    def interrupted(self):
        taken.append(step(self))
        if len(taken) == count:
            os.kill(os.getpid(), number)
        return taken[-1]

    Trainer.step = interrupted


def kill_during_save(count, share_written):
    save, saved = torch.save, []

    def interrupted(state, stream):
        saved.append(save(state, stream))
        if len(saved) == count:
            stream.truncate(int(share_written * stream.tell()))
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = interrupted


def kill_while_finishing():
    writer.save_model = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def train_apart(source, target, tmp_path):
    def run(prepare=None, **changes):
        data = ["--source", source, "--target", target, "--out", tmp_path / "run", "--resume"]
        return run_apart("train", *data, *flags(TINY | STATEFUL | changes), output=tmp_path / "out", prepare=prepare)

    return run


@pytest.mark.parametrize(
    "head", ["examples", *(pytest.param(name, marks=pytest.mark.slow) for name in ("prototype", "memory"))]
)
def test_a_run_killed_ten_times_ends_as_an_unbroken_one(train, train_apart, tmp_path, head):
    chance = random.Random(head)
    kills = [partial(signal_during_step, signal.SIGKILL, chance.randint(3, 8)) for _ in range(6)]
    kills += [partial(kill_during_save, count, chance.random()) for count in (1, 2, 2)]
    chance.shuffle(kills)
    for kill in [*kills, kill_while_finishing]:
        assert train_apart(kill, head=head)[0] == -signal.SIGKILL
    assert train_apart(head=head)[0] == 0
    unbroken = train(head=head, **STATEFUL)
    assert differing(tmp_path / "run", unbroken) == []
    assert RunFolder(tmp_path / "run").read_log() == RunFolder(unbroken).read_log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_of_that_very_step(tcpl, train, train_apart, tmp_path, number):
    status, printed = train_apart(partial(signal_during_step, number, 7))
    assert (status, printed.splitlines()[-1]) == (
        128 + number,
        "Stopped at step 7 of 40. Add --resume to go on from there.",
    )
    assert tcpl("train", "--out", tmp_path / "run", "--resume").status == 0
    assert read_json(tmp_path / "run" / "metrics.json")["resumed_from_step"] == 7
    assert differing(tmp_path / "run", train(**STATEFUL)) == []


def test_resuming_with_changes_names_them_and_loses_nothing(train, source):
    run = train()
    before = contents(run)
    with pytest.raises(TcplError, match=r"(?s)seed was 0, and is now 5.*the target was 24 images"):
        train(run, resume=True, seed=5, target=source / "mug")
    assert contents(run) == before


def test_a_run_is_replaced_only_when_asked_and_only_once_the_new_one_can_start(train):
    run = train()
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    with pytest.raises(TcplError, match="holds a run already"):
        train(run)
    with pytest.raises(TcplError, match="no backbone named"):
        train(run, overwrite=True, backbone="resnet")
    assert contents(run) == before
    train(run, overwrite=True, head="linear")
    assert (run / "notes.txt").read_text() == "mine"
    assert "head: linear" in (run / "config.yaml").read_text()


def test_other_peoples_files_are_not_replaced(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(TcplError, match="is not part of a tcpl run"):
        train(tmp_path, overwrite=True)


def test_two_processes_cannot_write_one_run(train_apart, tmp_path):
    with RunFolder(tmp_path / "run").writing():
        status, printed = train_apart()
    assert status == 1
    assert "Another process is writing" in printed


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, monkeypatch):
    save = torch.save

    def fill_up(state, stream):
        if state["trainer"]["step"] == 4:
            stream.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, stream)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_up)
        with pytest.raises(TcplError, match="is the disk full"):
            train(tmp_path)
    assert differing(train(tmp_path, resume=True), train()) == []
    assert read_json(tmp_path / "metrics.json")["resumed_from_step"] == 3


def test_a_loss_that_is_not_finite_is_named_and_the_last_good_checkpoint_kept(train, tmp_path, monkeypatch):
    factors = iter([1, 1, 1, torch.nan])
    monkeypatch.setattr(tsallis, "tsallis_entropy", lambda logits, *_: logits.mean() * next(factors))
    with pytest.raises(TcplError, match="The 'tsallis' loss stopped being finite by step 4"):
        train(tmp_path, tsallis={"weight": 1}, **COMMITTEE)
    state = torch.load(tmp_path / "checkpoint.pt")["trainer"]
    assert state["step"] == 3
    assert all(tensor.isfinite().all() for tensor in state["method"].values())


def test_features_that_overflow_are_named_before_they_reach_the_labeler(assembled):
    training = assembled(pretrained=True).training
    with torch.no_grad():
        training.classifier.backbone.network[0].weight.mul_(1e30)
    with pytest.raises(TcplError, match="The features stopped being finite"):
        training.run_callbacks()


def test_out_of_memory_names_the_setting(train, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda self: torch.empty(2**50))
    with pytest.raises(TcplError, match="Lower --batch-size"):
        train()


def test_an_emptied_class_is_named_and_a_target_of_one_class_is_not(train, target, caplog, monkeypatch):
    settings = {"steps": 60, "head": "linear", "freeze_backbone": True}
    train(target=target / "mug", **settings)
    assert "No target image is answered" not in caplog.text
    monkeypatch.setitem(LABELERS._parts, "mugs", lambda _, __, images: torch.full((len(images),), 2))
    train(labeler="mugs", **settings, **{"committee.weight": 100})
    assert "the baseline gave them many: back_pack (8), café chair (8)" in caplog.text


def test_an_idle_committee_gives_advice(train, caplog):
    train(**{"committee.threshold": 0.9999999})
    assert "lower --committee.threshold" in caplog.text


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("damage", ["cut short", "newer", "with code"])
def test_a_checkpoint_that_cannot_be_trusted_gets_a_clear_error(train, tmp_path, damage):
    checkpoint = train() / "checkpoint.pt"
    if damage == "cut short":
        os.truncate(checkpoint, 1000)
    else:
        torch.save({"format": 99} if damage == "newer" else {"format": 3, "x": Trap(tmp_path / "ran")}, checkpoint)
    with pytest.raises(TcplError, match="Upgrade tcpl-plugin" if damage == "newer" else "is damaged"):
        train(checkpoint.parent, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored[:-100], "is damaged"),
        (lambda stored: b"", "is damaged"),
        (lambda stored: stored.replace(rb"\"format\":4", rb"\"format\":9"), "has format 9"),
    ],
)
def test_a_model_file_that_cannot_be_read_gets_a_clear_error(trained, tmp_path, damage, message):
    (tmp_path / "model.safetensors").write_bytes(damage((trained("linear") / "model.safetensors").read_bytes()))
    with pytest.raises(TcplError, match=message):
        load(tmp_path)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mapped files")
def test_an_open_run_maps_none_of_its_files_which_windows_could_then_not_replace(train):
    run = StoredRun(train(), "cpu")
    features = read_source_features(run.folder.source_features)
    assert features is not None
    assert str(run.folder.path) not in Path("/proc/self/maps").read_text()


def test_resuming_a_finished_run_without_its_checkpoint_says_so(train):
    run = train()
    (run / "checkpoint.pt").unlink()
    with pytest.raises(TcplError, match="is finished, and has no checkpoint"):
        train(run, resume=True)
