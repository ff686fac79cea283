"""Runs a job on concrete inputs: one compiled call a tile, one host thread a core."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    any_not_finite,
    count_rows,
    error_if,
    plain_errors,
    require_finite,
    take_rows,
)
from nnkernels.limit.jobs import Job, require_room
from nnkernels.limit.traced import from_triangle
from nnkernels.loops import padded_blocks
from nnkernels.memory import aligned_empty, size_in_bytes, temporary_bytes
from nnkernels.progress import CORES, ONE_THREAD, in_background, threaded_map, track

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
    """A pytree's method, compiled for arguments like `examples`, at the least cost per call.

    XLA compiles it in the background, while the caller traces the next one.
    """

    def __init__(self, job: Any, method: str, *examples: Any) -> None:
        leaves, structure = jax.tree.flatten((job, examples))
        types = tuple(jax.typeof(leaf) for leaf in leaves)
        self._compiled, self.result = _compile(method, structure, types, jax.default_device.value)
        self._job_leaves = jax.device_put(jax.tree.leaves(job))

    @property
    def working_bytes(self) -> int:
        return temporary_bytes(self._compiled.result()) + size_in_bytes(self.result)

    def __call__(self, *args: Any) -> Any:
        call = self._compiled.result()
        with plain_errors():
            return jax.block_until_ready(call(*self._job_leaves, *jax.tree.leaves(args)))


@functools.lru_cache(maxsize=256)
def _compile(
    method: str, structure: Any, types: tuple[Any, ...], device: Any
) -> tuple[Future, Any]:
    def call(*leaves: Any) -> Any:
        job, args = jax.tree.unflatten(structure, leaves)
        return getattr(job, method)(*args)

    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    lowered = jax.jit(call).lower(*shapes)
    return in_background(lambda: lowered.compile(ONE_THREAD)), lowered.out_info


class Grid:
    """The tiles of a job's matrix. With `x2=None`, those on and above the diagonal."""

    def __init__(self, job: Job, x1: Inputs, x2: Inputs | None, side: int) -> None:
        self.job, self.symmetric = job, x2 is None
        self.rows, self.columns = Rows(x1, side), Rows(x1 if x2 is None else x2, side)
        self._prepare = [Compiled(job, "prepare", r.tile(0)) for r in (self.rows, self.columns)]
        both = [prepare.result for prepare in self._prepare]
        self.result, self._pair = job.compile_pair(lambda method: Compiled(job, method, *both))
        require_room(self.result, self.rows.count, self.columns.count)

    def compute(self, store: Callable[[slice, slice, Any], None], workers: int) -> None:
        """Call `store` with each tile's rows, its columns and its padded results."""

        def run(task: tuple[int, int, Any, Any]) -> None:
            i, j, first, second = task
            where = self.rows.span(i), self.columns.span(j)
            store(*where, self._pair(first, second, tuple(s.stop - s.start for s in where)))

        count = len(self.rows.starts)
        total = count * (count + 1) // 2 if self.symmetric else count * len(self.columns.starts)
        for _ in track(threaded_map(run, self._tasks(workers), workers), total, "Kernel tiles"):
            pass

    def _tasks(self, workers: int) -> Iterator[tuple[int, int, Any, Any]]:
        rows, columns, symmetric = self.rows, self.columns, self.symmetric
        prepare_row, prepare_column = self._prepare

        def prepared(source: Rows, prepare: Compiled, starts: range) -> dict[int, Any]:
            tiles = threaded_map(lambda start: prepare(source.tile(start)), starts, workers)
            return dict(zip(starts, tiles, strict=True))

        for row_panel in _panels(self.job, rows.starts, prepare_row):
            left = prepared(rows, prepare_row, row_panel)
            starts = columns.starts[row_panel[0] // rows.side :] if symmetric else columns.starts
            for column_panel in _panels(self.job, starts, prepare_column):
                reuse = symmetric and column_panel == row_panel
                right = left if reuse else prepared(columns, prepare_column, column_panel)
                for i in row_panel:
                    yield from ((i, j, left[i], right[j]) for j in right if j >= i or not symmetric)


def on_host(job: Job, x1: Inputs, x2: Inputs | None, side: int, mirrored: bool) -> Any:
    """The results for all pairs, in NumPy arrays."""
    grid = Grid(job, x1, x2, side)
    if grid.symmetric and job.distinct_diagonal:
        Compiled(job, "diagonal", grid.rows.tile(0))  # starts compiling what is needed last
    size = grid.rows.count, grid.columns.count
    shapes, structure = jax.tree.flatten(grid.result)
    matrices = [aligned_empty((*size, *s.shape[2:]), s.dtype) for s in shapes]

    def store(rows: slice, columns: slice, tiles: Any) -> None:
        for matrix, tile in zip(matrices, jax.tree.leaves(tiles), strict=True):
            block = _store(job, matrix[rows, columns], tile)
            other = job.mirror(block) if grid.symmetric and mirrored else 0
            if grid.symmetric and rows == columns:
                below = np.tri(len(block), k=-1, dtype=bool)
                np.copyto(block, other, where=below[..., *[None] * (block.ndim - 2)])
            elif grid.symmetric:
                matrix[columns, rows] = other

    grid.compute(store, CORES if math.prod(size) >= job.least_threaded else 1)
    if grid.symmetric and job.distinct_diagonal:
        for matrix, own in zip(matrices, jax.tree.leaves(diagonal(job, x1, side)), strict=True):
            matrix[np.diag_indices(size[0])] = own
    return jax.tree.unflatten(structure, matrices)


def on_device(job: Job, x1: Inputs, x2: Inputs | None, side: int) -> Any:
    """The same in an accelerator's memory, since a trip to the host can cost more than a tile."""
    grid = Grid(job, x1, x2, side)
    size = grid.rows.count, grid.columns.count
    matrices = jax.tree.map(lambda s: jnp.zeros((*size, *s.shape[2:]), s.dtype), grid.result)

    def store(rows: slice, columns: slice, tiles: Any) -> None:
        nonlocal matrices
        counts = rows.stop - rows.start, columns.stop - columns.start
        matrices = _paste(matrices, tiles, (rows.start, columns.start), counts)

    grid.compute(store, workers=1)
    if grid.symmetric:
        own = diagonal(job, x1, side) if job.distinct_diagonal else None
        matrices = from_triangle(job, matrices, own)
    return error_if(matrices, jax.jit(any_not_finite)(matrices), job.not_finite, OverflowError)


@functools.partial(jax.jit, static_argnames="counts", donate_argnames="matrices")
def _paste(matrices: Any, tiles: Any, corner: tuple[int, int], counts: tuple[int, int]) -> Any:
    def paste(matrix: jax.Array, tile: jax.Array) -> jax.Array:
        start = (*corner, *[0] * (matrix.ndim - 2))
        return jax.lax.dynamic_update_slice(matrix, tile[: counts[0], : counts[1]], start)

    return jax.tree.map(paste, matrices, tiles)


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
    block[...] = require_finite(values, job.not_finite)
    return block
