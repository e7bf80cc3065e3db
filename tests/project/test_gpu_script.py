"""benchmarks/gpu.sh at toy size on a CPU, so that the first minute on a GPU is not spent on a typo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import write_domain

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.sh"


def rehearse(office31, out, *stages):
    environment = os.environ | {"REHEARSAL": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", SCRIPT, office31, out, *stages]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def office31(folder, *names):
    for seed, name in enumerate(names):
        write_domain(folder / name, seed=seed)
    return folder


@pytest.mark.slow
def test_every_stage_writes_its_table(tmp_path):
    ended = rehearse(office31(tmp_path / "office 31", "amazon", "webcam", "dslr"), tmp_path / "out")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    written = {file.stem: file.read_text() for file in (tmp_path / "out").glob("*.md")}
    assert len(written) == 17
    assert "passed" in written.pop("tests")
    assert "index.html" in written.pop("photos")
    assert [name for name, text in written.items() if "| ---" not in text] == []


@pytest.mark.slow
def test_a_failed_stage_does_not_stop_the_next(tmp_path):
    ended = rehearse(office31(tmp_path / "data", "amazon", "webcam"), tmp_path / "out", "amazon-dslr", "amazon-webcam")
    assert (ended.returncode, ended.stderr) == (1, "Failed or out of time: amazon-dslr\n")
    assert "| tcpl |" in (tmp_path / "out" / "amazon-webcam.md").read_text()


def test_a_mistyped_stage_is_named(tmp_path):
    assert "There is no stage 'sped'. These are: tests speed " in rehearse(tmp_path, tmp_path, "sped").stderr
