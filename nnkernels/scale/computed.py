"""A kernel's matrix, whose tiles are computed whenever they are asked for."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from nnkernels.checks import (
    Inputs,
    as_count,
    as_input_pair,
    count_rows,
    is_traced,
    row_blocks,
    take_rows,
)
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.scale.tiled import Place, Task, TiledMatrix
from nnkernels.scale.workers import workers_of

SHORTEST_SIDE, LONGEST_SIDE = 128, 2048
TILE_ENTRIES = 2**30  # pairs of positions: under a minute's work for two cores
LEAST_TILES = 4  # along the longer side, so that several workers have some
CORNER = 8


class ComputedMatrix(TiledMatrix):
    def __init__(
        self, kernel: Kernel, x1: Inputs, x2: Inputs | None, client: Any, side: int | None = None
    ):
        self.kernel, self.workers = as_kernel(kernel), workers_of(client)
        self.x1, self.x2 = jax.device_get(as_input_pair(x1, x2))
        self.symmetric = x2 is None
        self.shape = count_rows(self.x1), count_rows(self.x1 if self.symmetric else self.x2)
        self.side = self._usual_side() if side is None else as_count(side, "tile")

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._first.dtype

    @functools.cached_property
    def _first(self) -> np.ndarray:
        return self.corner(CORNER, CORNER)

    def corner(self, rows: int, columns: int) -> np.ndarray:
        """The first entries, computed here."""
        sets = take_rows(self.x1, slice(rows)), take_rows(self.x2, slice(columns))
        return np.asarray(self.kernel(*sets))

    def map(self, task: Task, places: Iterable[Place]) -> Iterator[tuple[Place, Any]]:
        kernel, rows, columns = self._shared

        def call(place: Place) -> Any:
            i, j = place
            second = None if self.symmetric and i == j else columns[j]
            return place, functools.partial(_on_tile, task(place)), (kernel, rows[i], second)

        return self.workers.run(map(call, places))

    @functools.cached_property
    def _shared(self) -> tuple[Any, list[Any], list[Any]]:
        def blocks(x: Inputs) -> list[Any]:
            return [*map(self.workers.share, row_blocks(x, self.side))]

        rows = blocks(self.x1)
        return self.workers.share(self.kernel), rows, rows if self.symmetric else blocks(self.x2)

    def _usual_side(self) -> int:
        """A power of two, by the cost of a network's entry."""
        parts = jax.tree.leaves(self.kernel, is_leaf=lambda node: hasattr(node, "net"))
        networks = (part for part in parts if isinstance(part, TiledKernel))
        entries = max(
            (net.job(take_rows(self.x1, slice(1))).held_entries for net in networks), default=1
        )
        side = min(math.isqrt(TILE_ENTRIES // entries), max(self.shape) // LEAST_TILES)
        return 2 ** (min(max(side, SHORTEST_SIDE), LONGEST_SIDE).bit_length() - 1)


def _on_tile(fn: Callable, kernel: Kernel, rows: Inputs, columns: Inputs | None) -> Any:
    return fn(np.asarray(kernel(rows, columns)))


class SharedOut(Kernel):
    """The same kernel, computed by all devices or by a cluster."""

    kernel: Kernel
    client: Any = eqx.field(static=True)

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        if is_traced(self, x1, x2):
            return self.kernel(x1, x2)
        return jax.device_put(ComputedMatrix(self.kernel, x1, x2, self.client)[:])

    def diag(self, x: Inputs) -> jax.Array:
        return self.kernel.diag(x)
