"""Runs a job under `jit`, `grad` or `vmap`, as loops that JAX can transform.

Tiles are checkpointed, so a gradient recomputes each in turn and stores none.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, count_rows, require_finite, take_rows
from nnkernels.limit.jobs import Job, require_room
from nnkernels.loops import even_size, padded_blocks


@functools.partial(jax.jit, static_argnames="side")
def pairwise(job: Job, x1: Inputs, x2: Inputs | None, side: int) -> Any:
    symmetric = x2 is None
    x2 = x1 if symmetric else x2
    if max(count_rows(x1), count_rows(x2)) <= side:
        first = job.prepare(x1)
        result = job.pair(first, first if symmetric else job.prepare(x2))
    else:
        result = _tiled(job, x1, x2, side, symmetric)
    if symmetric:
        own = diagonal(job, x1, side) if job.distinct_diagonal else None
        result = from_triangle(job, result, own)
    return require_finite(result, job.not_finite)


def _tiled(job: Job, x1: Inputs, x2: Inputs, side: int, symmetric: bool) -> Any:
    n1, n2 = count_rows(x1), count_rows(x2)
    row_side, column_side = even_size(n1, side), even_size(n2, side)
    prepare = jax.checkpoint(lambda x: job.prepare(x))
    prepared_row = jax.eval_shape(prepare, take_rows(x1, slice(row_side)))
    prepared_column = jax.eval_shape(prepare, take_rows(x2, slice(column_side)))
    tile_shapes = jax.eval_shape(lambda *both: job.pair(*both), prepared_row, prepared_column)
    require_room(tile_shapes, n1, n2)
    panel_tiles = even_size(math.ceil(n2 / column_side), job.tiles_per_panel(prepared_column))

    def one_tile(first: Any, second: Any, wanted: jax.Array) -> Any:
        zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), tile_shapes)
        return jax.lax.cond(wanted, lambda: job.pair(first, second), lambda: zeros)

    def one_panel(panel: Inputs, panel_start: jax.Array) -> Any:
        columns = _map(lambda x, _: prepare(x), _split(panel, column_side), column_side)

        def one_row(x: Inputs, row_start: jax.Array) -> Any:
            first = prepare(x)

            def at_column(second: Any, start: jax.Array) -> Any:
                start += panel_start
                return one_tile(first, second, (start < n2) & (start >= row_start * symmetric))

            return _join(_map(at_column, columns, column_side), axis=1)

        return _join(_map(one_row, _split(x1, row_side), row_side), axis=0)

    panel_side = panel_tiles * column_side
    padded = _join(_map(one_panel, _split(x2, panel_side), panel_side), axis=1)
    return jax.tree.map(lambda matrix: matrix[:n1, :n2], padded)


@functools.partial(jax.jit, static_argnames="side")
def diagonal(job: Job, x: Inputs, side: int) -> Any:
    n = count_rows(x)
    if n <= side:
        result = job.diagonal(x)
    else:
        side = even_size(n, side)
        padded = _join(_map(lambda tile, _: job.diagonal(tile), _split(x, side), side), axis=0)
        result = take_rows(padded, slice(n))
    return require_finite(result, job.not_finite)


def _split(x: Inputs, size: int) -> Inputs:
    """Stacked parts of `size` rows, the last one padded with copies of the last row."""
    return take_rows(x, padded_blocks(count_rows(x), size)[0])


def _map(fn: Callable[[Any, jax.Array], Any], parts: Any, size: int) -> Any:
    """Stacked results of `fn(part, index of its first row)`."""
    starts = size * jnp.arange(count_rows(parts))
    return jax.lax.map(jax.checkpoint(lambda both: fn(*both), prevent_cse=False), (parts, starts))


def _join(stacked: Any, axis: int) -> Any:
    """Concatenate stacked results along one of their own axes."""
    return jax.tree.map(
        lambda a: jax.lax.collapse(jnp.moveaxis(a, 0, axis), axis, axis + 2), stacked
    )


@jax.jit
def from_triangle(job: Job, upper: Any, own: Any) -> Any:
    """Whole matrices from their upper triangles and, unless `own` is None, their diagonals."""
    whole = jax.tree.map(lambda a: jnp.where(_above_diagonal(a) >= 0, a, job.mirror(a)), upper)
    return whole if own is None else jax.tree.map(_with_diagonal, whole, own)


def _with_diagonal(matrix: jax.Array, own: jax.Array) -> jax.Array:
    return jnp.where(_above_diagonal(matrix) == 0, own[:, None], matrix)


def _above_diagonal(matrix: jax.Array) -> jax.Array:
    row, column = (jax.lax.broadcasted_iota(int, matrix.shape, axis) for axis in (0, 1))
    return column - row
