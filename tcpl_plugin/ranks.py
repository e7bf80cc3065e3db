"""The processes that `torchrun` starts for one run. Outside `together`, a process is alone and all this is a no-op."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, distributed, nn

_rank, _count = 0, 1


def rank() -> int:
    return _rank


def count() -> int:
    return _count


def turn(step: int) -> int:
    """A number for this rank's part of a step that no other rank or step has."""
    return step * _count + _rank


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def together(device: torch.device) -> Iterator[None]:
    global _rank, _count
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts_group:
        # Host tensors go through gloo on a GPU too, so that agreeing on a flag never waits for the device.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if distributed.is_initialized():
        _rank, _count = distributed.get_rank(), distributed.get_world_size()
    try:
        yield
    finally:
        _rank, _count = 0, 1
        if starts_group:
            distributed.destroy_process_group()


def replicated(module: nn.Module) -> nn.Module:
    """The module with its gradients averaged over the ranks. Buffers are left to `share_buffers`: a bank is large."""
    if _count == 1:
        return module
    # A static graph lets a backbone have parameters that its feature maps do not depend on.
    return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, static_graph=True)


def share_buffers(module: nn.Module) -> None:
    """Give every rank the first one's buffers, such as its batch norm statistics."""
    if _count > 1:
        for buffer in module.buffers():
            distributed.broadcast(buffer, 0)


def gathered(rows: Tensor) -> Tensor:
    """The rows of every rank, in the order of the ranks and without a gradient."""
    if _count == 1:
        return rows
    everyone = rows.new_empty(_count * len(rows), *rows.shape[1:])
    distributed.all_gather_into_tensor(everyone, rows.detach().contiguous())
    return everyone


def highest(number: int) -> int:
    return number if _count == 1 else int(gathered(torch.tensor([number])).max())


def shared_out(
    batches: Iterable[Tensor], work: Callable[[Tensor], Sequence[Tensor]]
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Yield each batch with `work(batch)`, whose tensors have a row for each index. The ranks share the work."""
    remaining = iter(batches)
    while group := list(islice(remaining, _count)):
        results = work(group[min(_rank, len(group) - 1)])
        if _count == 1:
            yield group[0], results
            continue
        longest = max(map(len, group))
        padded = [result[torch.arange(longest, device=result.device) % len(result)] for result in results]
        for turn, *parts in zip(group, *(gathered(result).split(longest) for result in padded), strict=False):
            yield turn, [part[: len(turn)] for part in parts]
