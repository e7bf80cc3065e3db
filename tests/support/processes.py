"""Running the command in a process of its own, without waiting for torch to be imported each time."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tcpl_plugin.runs.train", "tcpl_plugin.cli.tllib", "torch._dynamo"])


def _child(arguments, output, prepare):
    from tcpl_plugin.cli import main

    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.chdir(output.parent)
    if prepare:
        prepare()
    sys.exit(main(list(map(str, arguments))))


def run_apart(*arguments, output, prepare=None):
    """The exit status, negative for a signal, and all that was printed. `prepare` runs first, in that process."""
    process = _CONTEXT.Process(target=_child, args=(arguments, output, prepare))
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode, output.read_text(errors="replace")
