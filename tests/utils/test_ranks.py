"""Two processes under torchrun, on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from synthetic import differing, read_json, write_domain, write_labels

from tcpl_plugin import load


@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)])
def test_two_ranks_share_the_work_and_end_with_one_state(source, tmp_path, backend):
    target = write_domain(tmp_path / "dusk", seed=1, counts=25)
    write_labels(tmp_path / "unknown.csv", [(image, "(unknown)") for image in sorted(target.glob("mug/*"))[:20]])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, Path(__file__).parents[1] / "support" / "two_ranks.py", source, target, tmp_path, backend]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "FutureWarning" not in ended.stderr
    for recipe in ("dann", "mdd", "idc") if backend == "inductor" else ("idc",):
        first, second = (torch.load(tmp_path / f"{recipe}-{rank}.pt")["state"] for rank in range(2))
        assert differing(first, second) == []
        assert [int(value) for name, value in first.items() if name.endswith("reversal.steps")] == [3]
    assert read_json(tmp_path / "examples" / "metrics.json")["unknown_share"] > 0
    for head in ("examples", "prototype", "memory"):
        first, second = (torch.load(tmp_path / f"{head}-{rank}.pt") for rank in range(2))
        assert differing(first["state"], second["state"]) == []
        assert first["state"]["accepted"].any()
        assert first["images"] != second["images"]
        assert len(load(tmp_path / head).explain(target / "mug")) == 25
    assert differing(tmp_path / "stopped", tmp_path / "memory") == []
