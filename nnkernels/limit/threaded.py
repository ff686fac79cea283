"""Runs a job on concrete inputs: one compiled call a tile, one host thread a core."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nnkernels.checks import Inputs, any_not_finite, count_rows, error_if, take_rows
from nnkernels.limit.jobs import Job, require_room
from nnkernels.loops import padded_blocks
from nnkernels.memory import aligned_empty, size_in_bytes, temporary_bytes
from nnkernels.progress import CORES, ONE_THREAD, threaded_map, track

THIN = 8  # few inputs get tiles this many times thinner


class Rows:
    """Inputs cut into tiles of one size. The last is padded, so one compilation serves any n."""

    def __init__(self, x: Inputs, side: int) -> None:
        self.x, self.count = x, count_rows(x)
        thin = math.ceil(side / THIN)
        self.side = thin if self.count <= thin else side
        self.starts = range(0, self.count, self.side)
        self.blocks, _ = padded_blocks(self.count, self.side)

    def tile(self, start: int) -> Inputs:
        return take_rows(self.x, self.blocks[start // self.side])

    def span(self, start: int) -> slice:
        return slice(start, min(start + self.side, self.count))


class Compiled:
    """A pytree's method, compiled for arguments like `examples`, at the least cost per call."""

    def __init__(self, job: Any, method: str, *examples: Any) -> None:
        leaves, structure = jax.tree.flatten((job, examples))
        types = tuple(jax.typeof(leaf) for leaf in leaves)
        self._call, self.result, self.working_bytes = _compile(method, structure, types)
        self._job_leaves = jax.device_put(jax.tree.leaves(job))

    def __call__(self, *args: Any) -> Any:
        return jax.block_until_ready(self._call(*self._job_leaves, *jax.tree.leaves(args)))


@functools.lru_cache(maxsize=256)
def _compile(method: str, structure: Any, types: tuple[Any, ...]) -> tuple[Callable, Any, int]:
    def call(*leaves: Any) -> Any:
        job, args = jax.tree.unflatten(structure, leaves)
        return getattr(job, method)(*args)

    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    lowered = jax.jit(call).lower(*shapes)
    compiled = lowered.compile(ONE_THREAD)
    return compiled, lowered.out_info, temporary_bytes(compiled) + size_in_bytes(lowered.out_info)


def pairwise(job: Job, x1: Inputs, x2: Inputs | None, side: int, mirrored: bool) -> Any:
    symmetric = x2 is None
    rows, columns = Rows(x1, side), Rows(x1 if symmetric else x2, side)
    prepare_row, prepare_column = (Compiled(job, "prepare", r.tile(0)) for r in (rows, columns))
    both = prepare_row.result, prepare_column.result
    result, pair = job.on_host(lambda method: Compiled(job, method, *both))
    require_room(result, rows.count, columns.count)
    shapes, structure = jax.tree.flatten(result)
    matrices = [aligned_empty((rows.count, columns.count, *s.shape[2:]), s.dtype) for s in shapes]

    workers = CORES if rows.count * columns.count >= job.least_threaded else 1

    def prepared(source: Rows, prepare: Compiled, starts: range) -> dict[int, Any]:
        tiles = threaded_map(lambda start: prepare(source.tile(start)), starts, workers)
        return dict(zip(starts, tiles, strict=True))

    def tasks() -> Iterator[tuple[int, int, Any, Any]]:
        for row_panel in _panels(job, rows.starts, prepare_row):
            left = prepared(rows, prepare_row, row_panel)
            starts = columns.starts[row_panel[0] // rows.side :] if symmetric else columns.starts
            for column_panel in _panels(job, starts, prepare_column):
                reuse = symmetric and column_panel == row_panel
                right = left if reuse else prepared(columns, prepare_column, column_panel)
                for i in row_panel:
                    yield from ((i, j, left[i], right[j]) for j in right if j >= i or not symmetric)

    def fill(task: tuple[int, int, Any, Any]) -> None:
        i, j, first, second = task
        where = rows.span(i), columns.span(j)
        tiles = pair(first, second, matrices[0][where].shape[:2])
        for matrix, tile in zip(matrices, jax.tree.leaves(tiles), strict=True):
            block = _store(job, matrix[where], tile)
            other = job.mirror(block) if symmetric and mirrored else 0
            if symmetric and i == j:
                below = np.tri(len(block), k=-1, dtype=bool)
                np.copyto(block, other, where=below[..., *[None] * (block.ndim - 2)])
            elif symmetric:
                matrix[where[::-1]] = other

    count = len(rows.starts)
    total = count * (count + 1) // 2 if symmetric else count * len(columns.starts)
    for _ in track(threaded_map(fill, tasks(), workers), total, "Kernel tiles"):
        pass
    if symmetric and job.distinct_diagonal:
        for matrix, own in zip(matrices, jax.tree.leaves(diagonal(job, x1, side)), strict=True):
            matrix[np.diag_indices(rows.count)] = own
    return jax.tree.unflatten(structure, matrices)


def diagonal(job: Job, x: Inputs, side: int) -> Any:
    rows = Rows(x, side)
    own = Compiled(job, "diagonal", rows.tile(0))
    shapes, structure = jax.tree.flatten(own.result)
    vectors = [aligned_empty((rows.count, *shape.shape[1:]), shape.dtype) for shape in shapes]

    def fill(start: int) -> None:
        for vector, tile in zip(vectors, jax.tree.leaves(own(rows.tile(start))), strict=True):
            _store(job, vector[rows.span(start)], tile)

    for _ in track(threaded_map(fill, rows.starts), len(rows.starts), "Kernel diagonal"):
        pass
    return jax.tree.unflatten(structure, jax.device_put(vectors))


def _panels(job: Job, starts: range, prepare: Compiled) -> list[range]:
    size = job.tiles_per_panel(prepare.result)
    return [starts[i : i + size] for i in range(0, len(starts), size)]


def _store(job: Job, block: np.ndarray, tile: jax.Array) -> np.ndarray:
    """Fill `block` from a tile, less its padding."""
    values = np.asarray(tile)[tuple(map(slice, block.shape))]
    block[...] = error_if(values, any_not_finite(values), job.not_finite, OverflowError)
    return block
