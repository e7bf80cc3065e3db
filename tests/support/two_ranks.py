"""Started by torchrun from test_ranks.py: trains through the command, and saves what each rank ends with."""

import functools
import os
import signal
import sys
from pathlib import Path

import torch
from synthetic import TINY, flags

from tcpl_plugin.cli import main
from tcpl_plugin.runs import train as training
from tcpl_plugin.training.training import Callback

source, target, out, backend = sys.argv[1:]
rank, run_to_end, names = int(os.environ["RANK"]), training.run_to_end, []


class StopOneRank(Callback):
    def on_step(self, training):
        if training.steps_done == 5 and rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def watch(trainer, *others):
    training = trainer.training
    training.callbacks += [StopOneRank()] * (names[-1] == "stopped")
    run_to_end(trainer, *others)
    state = training.method.state_dict() | training.store.state_dict()
    state = {key: value.clone() for key, value in state.items()}
    seen = {"images": training.batch().known["images"].tolist()}
    torch.save({"state": state, **seen}, Path(out, f"{names[-1]}-{rank}.pt"))


def train(name, *more, **changes):
    names.append(name)
    settings = flags(TINY | {"steps": 12, "alignment": "cdan"} | changes)
    return main(["train", "--source", source, "--target", target, "--out", f"{out}/{name}", *settings, *more])


training.run_to_end = watch
torch.distributed.init_process_group("gloo")
assert train("prototype", head="prototype", backbone="test_convnext", image_size=32) == 0  # its last norm is unused
# Only the first rank writes the report, which groups the unknown images.
assert train("examples", "--labels", f"{out}/unknown.csv", unknown=True, report=True) == 0
assert train("memory", head="memory") == 0
assert train("stopped", head="memory") == 128 + signal.SIGTERM
assert train("stopped", "--resume", head="memory") == 0
# Layers over DDP's first bucket of 1 MB make it split the graph, inside the adversary.
torch.compile = functools.partial(torch.compile, backend=backend)
wide = {f"{name}.hidden": 1024 for name in ("dann", "cdan", "mdd")} | {"linear.width": 512, "steps": 3}
for recipe in ("dann", "mdd", "idc") if backend == "inductor" else ("idc",):
    torch.compiler.reset()
    compiled = "--recipe", recipe, "--freeze-backbone", "--compile", "on"
    assert train(recipe, *compiled, alignment=recipe.replace("idc", "dann"), **wide) == 0
torch.distributed.destroy_process_group()
