"""Loops that run in Python on concrete values, with progress, and in JAX under a trace."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import count_rows, take_rows
from nnkernels.progress import track


def even_size(n: int, largest: int) -> int:
    """The part size, at most `largest`, that cuts n into the fewest parts with least padding."""
    return math.ceil(n / math.ceil(n / largest))


def shared_size(n: int) -> int:
    """The power of two to pad a few rows to, so that few sizes are compiled."""
    return max(32, 2 ** (n - 1).bit_length())


def padded_blocks(n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers shaped (blocks, size), padded with the last row, and which of them are real."""
    rows = np.arange(math.ceil(n / size) * size).reshape(-1, size)
    return np.minimum(rows, n - 1), rows < n


def fold[T](step: Callable[[T, Any], T], state: T, parts: Any, traced: bool, description: str) -> T:
    """`state` after a step for each row of `parts`. A gradient recomputes the steps in turn."""
    count = count_rows(parts)
    if traced and count > 1:
        body = jax.checkpoint(lambda state, part: (step(state, part), None), prevent_cse=False)
        return jax.lax.scan(body, state, parts)[0]
    for index in track(range(count), count, description):
        state = step(state, take_rows(parts, index))
    return state


def repeat[T](
    step: Callable[[T], T],
    state: T,
    unfinished: Callable[[T], Any],
    most: int,
    traced: bool,
    description: str,
) -> T:
    """`state` after at most `most` steps, taken while it is `unfinished`."""
    if traced:
        return jax.lax.while_loop(
            lambda both: (both[0] < most) & unfinished(both[1]),
            lambda both: (both[0] + 1, step(both[1])),
            (jnp.int32(0), state),
        )[1]
    for _ in track(range(most), most, description):
        if not unfinished(state):
            break
        state = step(state)
    return state
