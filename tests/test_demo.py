"""The demo, whole: the first thing that a user runs, and the one test on real images."""

import re
import shlex

from synthetic import read_json


def test_it_adapts_and_the_command_that_it_suggests_explains(tcpl, tmp_path):
    ended = tcpl("demo", "--out", tmp_path / "my demo", "--device", "cpu")
    source_only, adapted = map(float, re.findall(r"([\d.]+)%", ended.out))
    # Well under the documented figure, since other processors round differently and training drifts apart.
    assert adapted > max(70, source_only)
    assert "warning" not in ended.err
    assert f"Report: {tmp_path / 'my demo' / 'report' / 'index.html'}" in ended.out

    assert tcpl(*shlex.split(ended.out.partition("Next: tcpl ")[2])).status == 0
    assert len(read_json(tmp_path / "my demo" / "threes" / "explanations.json")) == 183
