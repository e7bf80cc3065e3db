"""Choosing a device and the precision to compute in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_cudnn: Any = torch.backends.cudnn


def choose_device(name: str) -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{ranks.local_rank()}"
    try:
        return torch.empty(0, device="cpu" if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TcplError(f"The device '{name}' is not available here. Use --device auto, cpu, mps or cuda:N.") from error


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def prepare_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _cudnn.benchmark = True


def _compiler_fault(device: torch.device) -> str | None:
    """Compiling needs Triton, a recent GPU, a C compiler and Python's headers; a trial finds out about them all."""
    try:
        torch.compile(lambda numbers: numbers.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        return f"torch.compile does not work here ({str(error).splitlines()[0]})."
    return None


def can_compile_for(device: torch.device) -> bool:
    """Whether this is a GPU, and one that code can be generated for."""
    if device.type != "cuda":
        return False
    if fault := _compiler_fault(device):
        logger.warning("%s Training goes on without it, more slowly.", fault)
    return fault is None


def compiled(module: nn.Module, device: torch.device) -> nn.Module:
    """As CUDA graphs in a single process; a step with several ranks holds collectives, which are left uncaptured."""
    if fault := _compiler_fault(device):
        raise TcplError(f"{fault} Use --compile off.")
    # Our backward pass runs outside autocast. Left alone, torch traces it inside, and the heads' in bf16.
    torch._functorch.config.backward_pass_autocast = "off"
    mode = "reduce-overhead" if device.type == "cuda" and ranks.count() == 1 else "default"
    return torch.compile(module, mode=mode, dynamic=False)  # type: ignore[return-value]


@contextmanager
def without_tf32() -> Iterator[None]:
    """On Ampere and later, cuDNN's fp32 convolutions otherwise keep ten bits of each number.

    Reading `allow_tf32` raises while it disagrees with `fp32_precision`. So we never read it, and we keep the two in
    agreement for the parts of torch that do.
    """
    before = _cudnn.conv.fp32_precision, _cudnn.rnn.fp32_precision
    _set_cudnn_precision("ieee", "ieee")
    try:
        yield
    finally:
        _set_cudnn_precision(*before)


def _set_cudnn_precision(conv: str, rnn: str) -> None:
    _cudnn.allow_tf32 = conv == "tf32"
    _cudnn.conv.fp32_precision, _cudnn.rnn.fp32_precision = conv, rnn


@contextmanager
def repeatable() -> Iterator[None]:
    """cuDNN otherwise picks its kernels by timing them, so that two processes may round differently."""
    timed, _cudnn.benchmark = _cudnn.benchmark, False
    try:
        with without_tf32():
            yield
    finally:
        _cudnn.benchmark = timed


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, enabled=False) if dtype == torch.float32 else torch.autocast(device.type, dtype)
