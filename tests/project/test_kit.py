"""benchmarks/kit.py keeps to its limits, and a call that is stopped keeps its figures."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcpl_plugin import main

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kit.py"
kit = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("kit", SCRIPT))
spec.loader.exec_module(kit)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kit is for Linux")


@pytest.fixture
def packed(tmp_path, source, monkeypatch):
    monkeypatch.setattr(kit, "KIT", folder := tmp_path / "a kit")
    shutil.copytree(source, tmp_path / "office31" / "amazon")
    shutil.make_archive(folder / "office31", "tar", tmp_path, "office31")
    (folder / "weights").write_bytes(kit.deflate(b"the weights!"))
    return folder


@given(st.binary())
def test_weights_come_back_whole(half):
    assert kit.inflate(kit.deflate(half + half[::-1])) == half + half[::-1]


def test_a_call_returns_at_most_eight_files():
    for groups in kit.calls([], toy=False).values():
        names = [name for stages in groups for name in stages]
        assert len({*names, "summary"}) == len(names) + 1 <= 8


def test_every_training_has_settings_that_exist(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commands = [command for groups in kit.calls([], toy=False).values() for s in groups for command in s.values()]
    trainings = re.findall(r"tcpl_plugin (train .*?)&&", "\n".join(commands))
    assert len(trainings) == 8
    for training in trainings:
        assert main(shlex.split(training)) == 1
        assert "office31/amazon" in capsys.readouterr().err  # which is looked for once the settings are accepted


def test_a_stage_that_fails_or_runs_out_of_time_keeps_its_figures_and_stops_no_other(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "SECONDS_FOR_TIMING", 60)
    first = {"slow": "echo 12.5; sleep 600", "broken": "echo 7; exit 3"}
    second = {"last": f"cat {kit.WEIGHTS}; ls office31/amazon/mug"}
    out = tmp_path / "out"
    assert not kit.run([first, second], out, toy=True, seconds=62)
    figures = {file.stem: file.read_text().splitlines() for file in out.iterdir()}
    outcomes = {line.partition(" after")[0] for line in figures.pop("summary")}
    assert outcomes == {"slow: out of time", "broken: failed with status 3", "last: done"}
    expected = {"slow": ["12.5"], "broken": ["7"], "last": ["the weights!2-0.png", "2-1.png"]}
    assert {name: lines[1:] for name, lines in figures.items()} == expected


def test_a_call_that_is_stopped_keeps_its_figures_and_ends_its_stages(packed, tmp_path):
    stage = "sleep 600 & echo $!; wait"
    program = f"import kit; kit.KIT = kit.Path({str(packed)!r}); "
    program += f"kit.calls = lambda *_, **__: {{'first': [{{'slow': {stage!r}}}]}}; kit.main()"
    command, file = [sys.executable, "-c", program, "run", "first", "--toy", "--out", tmp_path], tmp_path / "slow.txt"
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(SCRIPT.parent)}) as call:
        while call.poll() is None and not (file.exists() and file.read_text().count("\n") == 2):
            time.sleep(0.05)
        call.terminate()
    assert call.returncode == 143
    command_line = Path("/proc", file.read_text().splitlines()[1], "cmdline")
    for _ in range(100):
        if not command_line.exists() or not command_line.read_bytes():
            return
        time.sleep(0.05)
    pytest.fail("The stage's child is still running.")
