"""Running the command in a process of its own, without waiting for torch to be imported each time."""

import multiprocessing
import os
import signal
import socket
import sys

from torch.optim.optimizer import register_optimizer_step_post_hook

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


def side_by_side(work, count, *arguments):
    """Call `work(rank, *arguments)` in `count` processes, all of which must succeed."""
    processes = [_CONTEXT.Process(target=work, args=(rank, *arguments)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count


def kill_at(step):
    """Have this process killed once any optimizer has taken that many steps."""
    steps = iter(range(1, step))
    register_optimizer_step_post_hook(lambda *_: next(steps, None) or os.kill(os.getpid(), signal.SIGKILL))


def offline(also=None):
    def refuse(*_):
        raise AssertionError("the script tried to download something")

    socket.getaddrinfo = refuse
    if also:
        also()
