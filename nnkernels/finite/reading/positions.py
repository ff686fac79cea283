"""JAX operations that move or sum positions, as native layers. Shapes include the examples."""

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

import nnkernels as nk
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape

TOUCHES_OTHERS = "it acts across the examples or the channels."


def _reshape(before: Shape, after: Shape, dimensions: Any = None, **_: Any) -> nk.Layer:
    if after[:1] != before[:1] or math.prod(after) != math.prod(before) or dimensions is not None:
        raise ArchitectureError("it repeats or reorders entries, or moves them between examples.")
    if len(after) <= 2:
        return nk.Flatten() if len(before) > 2 else nk.Identity()
    if after == before:
        return nk.Identity()
    if after[-1] != before[-1]:
        raise ArchitectureError("it moves channels into positions.")
    old, new = string.ascii_lowercase[: len(before) - 2], string.ascii_uppercase[: len(after) - 2]
    same = np.eye(math.prod(before[1:-1])).reshape(*before[1:-1], *after[1:-1])
    return nk.Contract(f"{old},{old}{new}->{new}", same)


def _sum(before: Shape, after: Shape, axes: tuple[int, ...], **_: Any) -> nk.Layer:
    if {0, len(before) - 1} & set(axes):
        raise ArchitectureError(TOUCHES_OTHERS)
    if len(after) == 2:
        return nk.GlobalSumPool()
    letters = string.ascii_lowercase[: len(before) - 2]
    summed = "".join(letters[axis - 1] for axis in axes)
    kept = "".join(letter for letter in letters if letter not in summed)
    return nk.Contract(f"{letters},{summed}->{kept}", np.ones([before[axis] for axis in axes]))


def _pool(kind: Any) -> Callable[..., nk.Layer]:
    def read(before: Shape, after: Shape, **params: Any) -> nk.Layer:
        size, strides = params["window_dimensions"], params["window_strides"]
        dilations = *params["base_dilation"], *params["window_dilation"]
        if {size[0], size[-1], strides[0], strides[-1], *dilations} != {1}:
            raise ArchitectureError("it is dilated, or pools examples or channels.")
        return kind(size[1:-1], strides=strides[1:-1], padding=params["padding"][1:-1])

    return read


def _slice(before: Shape, after: Shape, **params: Any) -> nk.Layer:
    if (before[0], before[-1]) != (after[0], after[-1]):
        raise ArchitectureError(TOUCHES_OTHERS)
    steps = params["strides"] or [1] * len(before)
    spans = map(slice, params["start_indices"], params["limit_indices"], steps, strict=True)
    return nk.Slice(tuple(spans)[1:-1])


READERS: dict[str, Callable[..., nk.Layer]] = {
    "broadcast_in_dim": _reshape,
    "reduce_sum": _sum,
    "reduce_window_max": _pool(nk.MaxPool),
    "reduce_window_sum": _pool(nk.SumPool),
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda before, after, **_: _reshape(before, after),
}
