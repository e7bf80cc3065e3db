"""The demo: the first thing that a user runs, and the only tests on real images."""

import functools
import re
import shlex

import pytest
from synthetic import read_json

from tcpl_plugin.data import digits
from tcpl_plugin.runs import demo


def accuracies(ended):
    return map(float, re.findall(r"([\d.]+)%", ended.out))


def test_a_short_demo_learns_and_the_command_that_it_suggests_explains(tcpl, tmp_path, monkeypatch):
    monkeypatch.setattr(digits, "PRINTS_OF_EACH", 2)
    few = digits.load_digits()
    few.update(images=few.images[:300], target=few.target[:300])
    monkeypatch.setattr(digits, "load_digits", lambda: few)
    monkeypatch.setattr(demo, "train", functools.partial(demo.train, steps=100))
    ended = tcpl("demo", "--out", tmp_path / "my demo", "--device", "cpu")
    assert min(accuracies(ended)) > 25  # chance is 10
    assert f"Report: {tmp_path / 'my demo' / 'report' / 'index.html'}" in ended.out
    assert len(read_json(tmp_path / "my demo" / "why" / "explanations.json")) == 30

    assert tcpl(*shlex.split(ended.out.partition("Next: tcpl ")[2])).status == 0
    assert len(read_json(tmp_path / "my demo" / "threes" / "explanations.json")) == 29


@pytest.mark.slow
def test_the_whole_demo_adapts(tcpl, tmp_path):
    ended = tcpl("demo", "--out", tmp_path, "--device", "cpu")
    plain, ours = accuracies(ended)
    assert ours > max(75, plain)
    assert "warning" not in ended.err
