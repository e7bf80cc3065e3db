"""The processes that `torchrun` starts for one run. Outside `process_group` all this is a no-op."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, distributed, nn

from tcpl_plugin.utils.features import gathered_in_step

_rank, _count = 0, 1


def rank() -> int:
    return _rank


def count() -> int:
    return _count


def rank_step(step: int) -> int:
    """A number for this rank's part of a step that no other rank or step has."""
    return step * _count + _rank


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def cores() -> int:
    """This process's share of the machine's. torchrun sets torch's own thread count to 1, so that says nothing."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    global _rank, _count
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts_group:
        # CPU tensors go through gloo on a GPU too, so that agreeing on a flag never waits for the device.
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if distributed.is_initialized():
        _rank, _count = distributed.get_rank(), distributed.get_world_size()
    try:
        yield
    finally:
        _rank, _count = 0, 1
        if starts_group:
            distributed.destroy_process_group()


@contextmanager
def rank_zero_only() -> Iterator[None]:
    """For work that only the first rank does."""
    global _count
    count, _count = _count, 1
    try:
        yield
    finally:
        _count = count


def replicated(module: nn.Module) -> nn.Module:
    """The module with its gradients averaged over the ranks. Buffers are left to `share_buffers`: a bank is large."""
    if _count == 1:
        return module
    parallel = nn.parallel.DistributedDataParallel
    renamed = "forward_sync_buffers" in inspect.signature(parallel).parameters  # in torch 2.13
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    # A static graph lets a backbone have parameters that its feature maps do not depend on.
    return parallel(module, static_graph=True, **options)


def share_buffers(module: nn.Module) -> None:
    """Give every rank the first one's buffers, such as its batch norm statistics."""
    if _count > 1:
        for buffer in module.buffers():
            distributed.broadcast(buffer, 0)


def gathered(rows: Tensor) -> Tensor:
    """The rows of every rank, in the order of the ranks and without a gradient."""
    return rows if _count == 1 else gathered_in_step(rows)


def from_rank_zero(values: Tensor) -> Tensor:
    """The first rank's, since another machine may have rounded otherwise."""
    if _count > 1:
        values = values.contiguous()
        distributed.broadcast(values, 0)
    return values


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
        for batch, *parts in zip(group, *(gathered(result).split(longest) for result in padded), strict=False):
            yield batch, [part[: len(batch)] for part in parts]
