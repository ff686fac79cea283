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
from nnkernels.kernels.network import NetworkKernel
from nnkernels.scale.tiled import Place, Task, TiledMatrix
from nnkernels.scale.workers import workers_of

SHORTEST_SIDE, LONGEST_SIDE = 128, 2048
TILE_ENTRIES = 2**30  # pairs of positions: under a minute's work for two cores
# Along the longer side: several workers must have some, and a list of all must fit in memory.
LEAST_TILES, MOST_TILES = 4, 4096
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
        if self.side > LONGEST_SIDE:
            raise ValueError(f"tile can be at most {LONGEST_SIDE:,}, not {side:,}.")
        if max(self.shape) > MOST_TILES * self.side:
            raise ValueError(
                f"{max(self.shape):,} rows are more than the {MOST_TILES:,} tiles of {self.side:,} "
                "that a matrix can have along a side."
            )

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.corner.dtype

    @functools.cached_property
    def corner(self) -> np.ndarray:
        """The first entries, computed here."""
        sets = take_rows((self.x1, self.x2), slice(CORNER))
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
        """A power of two, by the cost of the networks that see the inputs themselves."""

        def is_leaf(node: Any) -> bool:
            return isinstance(node, NetworkKernel) or hasattr(node, "module")

        parts, row = jax.tree.leaves(self.kernel, is_leaf), take_rows(self.x1, slice(1))
        costs = (part.job(row).held_entries for part in parts if isinstance(part, NetworkKernel))
        side = min(
            math.isqrt(TILE_ENTRIES // max(costs, default=1)), max(self.shape) // LEAST_TILES
        )
        side = max(side, SHORTEST_SIDE, 2 * max(self.shape) // MOST_TILES)
        return 2 ** (min(side, LONGEST_SIDE).bit_length() - 1)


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
