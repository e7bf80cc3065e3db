"""Choosing a device and the precision to compute in."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGEST_KEPT_BLOCK = 2**30
"""In bytes. The largest activations of a usual batch are smaller."""
MOST_COMPILED_STEPS = 256
"""All methods share one `forward`, and by default torch stops compiling a function after 8 variants of it."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_cudnn: Any = torch.backends.cudnn
# torch's fp32_precision flags, as (backend, operation). A flag that is "none" inherits from one before it.
_FP32_FLAGS = [("generic", "all")]
_FP32_FLAGS += [(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")]


def choose_device(name: str) -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{ranks.local_rank()}"
    try:
        return torch.empty(0, device="cpu" if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TcplError(f"The device '{name}' is not available here. Use --device auto, cpu, mps or cuda:N.") from error


def cpu_has_bf16() -> bool:
    """Without these instructions, bf16 is emulated and slower than fp32. ATEN_CPU_CAPABILITY=avx2 hides them."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return torch.cpu._is_avx512_bf16_supported()


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    """What "auto" stands for on this device."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    return DTYPES[choose_precision(precision, device)]


def prepare_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type == "cpu":
        keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc returns each large block to the system, so that every batch pays for its page faults again.

    This lasts as long as the process. Thresholds that the user has set are left alone.
    """
    is_tuned = bool({"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys())
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK):  # an old glibc refuses, and the other alone would do harm
        mallopt(_M_TRIM_THRESHOLD, LARGEST_KEPT_BLOCK)


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU has free."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return torch.cuda.mem_get_info(device)[0]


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
    fault = _compiler_fault(device)
    if fault:
        logger.warning("%s Training goes on without it, more slowly.", fault)
    return fault is None


def compiled(module: nn.Module, device: torch.device) -> nn.Module:
    """As CUDA graphs in a single process; a step with several ranks holds collectives, which are left uncaptured.

    Run its forward and backward pass within `compiling`.
    """
    fault = _compiler_fault(device)
    if fault:
        raise TcplError(f"{fault} Use --compile off.")
    mode = "reduce-overhead" if device.type == "cuda" and ranks.count() == 1 else "default"
    return torch.compile(module, mode=mode, dynamic=False)  # type: ignore[return-value]


@contextmanager
def compiling() -> Iterator[None]:
    """One step of a `compiled` module."""
    torch.compiler.cudagraph_mark_step_begin()
    with (
        torch._dynamo.config.patch(recompile_limit=MOST_COMPILED_STEPS),
        # Our backward pass runs outside autocast. Left alone, torch traces it inside, and the heads' in bf16.
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Convolutions and products in fp32 keep all their bits, whatever torch's flags say. The flags are put back.

    torch has two sets of flags, and reading an older one raises while it disagrees with the newer ones. Parts of torch
    do read them, so both sets are changed.
    """
    newer = {}
    for flag in _FP32_FLAGS:  # each is cleared once it is read, so that the next shows its own value
        newer[flag] = torch._C._get_fp32_precision_getter(*flag)
        torch._C._set_fp32_precision_setter(*flag, "none")
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allows_tf32 = _cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the cleared flags
        cudnn_allows_tf32 = True
    _set_fp32_flags("highest", False, dict.fromkeys(_FP32_FLAGS, "ieee"))
    try:
        yield
    finally:
        _set_fp32_flags(matmul_precision, cudnn_allows_tf32, newer)


def _set_fp32_flags(matmul_precision: str, cudnn_allows_tf32: bool, newer: dict[tuple[str, str], str]) -> None:
    """The older flags go first, since setting them changes the newer ones."""
    torch.set_float32_matmul_precision(matmul_precision)
    _cudnn.allow_tf32 = cudnn_allows_tf32
    for flag, value in newer.items():
        torch._C._set_fp32_precision_setter(*flag, value)


@contextmanager
def cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Whether cuDNN picks its kernels by timing them."""
    before = _cudnn.benchmark
    _cudnn.benchmark = enabled
    try:
        yield
    finally:
        _cudnn.benchmark = before


@contextmanager
def repeatable() -> Iterator[None]:
    """Two processes round alike."""
    with cudnn_benchmark(False), without_tf32():
        yield


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, enabled=False) if dtype == torch.float32 else torch.autocast(device.type, dtype)
