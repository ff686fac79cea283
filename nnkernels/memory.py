"""Sizes of arrays, and the refusal of work that cannot fit."""

import math
from typing import Any

import jax
import numpy as np
import psutil

from nnkernels.progress import CORES

SMALL_BYTES = 2**26  # not worth a system call


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def temporary_bytes(compiled: Any) -> int:
    """What a compiled function needs beside its arguments and results, if the device says."""
    return getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)


def require_memory(needed: float, what: str, cure: str) -> None:
    """Refuse, before any allocation, what cannot fit in the memory that is free now."""
    if needed > SMALL_BYTES and needed > (free := free_bytes()):
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {cure}"
        )


def affordable_workers(needed: float, what: str, cure: str) -> int:
    """How many tasks of this size can run at once, in half of the free memory. At least one."""
    require_memory(needed, what, cure)
    return CORES if needed <= SMALL_BYTES else int(np.clip(free_bytes() / (2 * needed), 1, CORES))


def free_host_bytes() -> int:
    return psutil.virtual_memory().available


def free_bytes() -> int:
    free = free_host_bytes()
    if device := jax.local_devices()[0].memory_stats():
        return min(free, device["bytes_limit"] - device["bytes_in_use"])
    return free


def require_matrix_room(n1: int, n2: int, bytes_per_pair: float) -> None:
    require_memory(
        n1 * n2 * bytes_per_pair,
        f"A {n1:,} x {n2:,} kernel matrix",
        "Store it with nk.gram, or compute it in blocks of rows, as kernel(x1[i : i + 1000], x2).",
    )


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array aligned to 64 bytes, which JAX on a CPU adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)
