"""Sizes of arrays, and the refusal of work that cannot fit."""

import math
from typing import Any

import jax
import numpy as np
import psutil


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_memory(needed: float, what: str, cure: str) -> None:
    """Refuse, before anything is allocated, work that needs more bytes than are free."""
    if needed < 2**26:  # not worth a system call
        return
    free = psutil.virtual_memory().available
    if device := jax.local_devices()[0].memory_stats():
        free = min(free, device["bytes_limit"] - device["bytes_in_use"])
    if needed > free:
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {cure}"
        )


def require_matrix_room(n1: int, n2: int, bytes_per_pair: float) -> None:
    require_memory(
        n1 * n2 * bytes_per_pair,
        f"A {n1:,} x {n2:,} kernel matrix",
        "Compute it in blocks of rows, as kernel(x1[i : i + 1000], x2), and store or reduce each.",
    )


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array aligned to 64 bytes, which JAX on a CPU adopts without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)
