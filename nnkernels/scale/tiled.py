"""What can be done with a matrix that comes one square tile at a time."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnkernels.checks import as_rows
from nnkernels.memory import require_memory
from nnkernels.progress import track

type Place = tuple[int, int]  # a tile's row and column
type Task = Callable[[Place], Callable[[np.ndarray], Any]]


class TiledMatrix(abc.ABC):
    """If it is `symmetric`, only the tiles on and above the diagonal exist."""

    shape: tuple[int, int]
    side: int
    symmetric: bool
    dtype: np.dtype

    @abc.abstractmethod
    def map(self, task: Task, places: Iterable[Place]) -> Iterator[tuple[Place, Any]]:
        """Each place with `task(place)(tile)`, in any order. That function may run elsewhere."""

    @property
    def places(self) -> list[Place]:
        rows, columns = (math.ceil(size / self.side) for size in self.shape)
        return [(i, j) for i in range(rows) for j in range(i * self.symmetric, columns)]

    def span(self, index: int) -> slice:
        return slice(index * self.side, (index + 1) * self.side)

    def tiles(self, places: Sequence[Place]) -> Iterator[tuple[Place, np.ndarray]]:
        return track(self.map(lambda _: np.asarray, places), len(places), "Matrix tiles")

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        """A block, by whole numbers or by slices without a step."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2:
            raise IndexError(f"A matrix takes two indices, not {len(keys)}.")
        keys = (*keys, slice(None), slice(None))[:2]
        rows, columns = (_as_range(*both) for both in zip(keys, self.shape, strict=True))
        require_memory(
            len(rows) * len(columns) * self.dtype.itemsize,
            f"A block of {len(rows):,} x {len(columns):,}",
            "Read fewer rows at a time, or multiply by the matrix with @.",
        )
        block = np.empty((len(rows), len(columns)), self.dtype)
        reached = (
            range(r.start // self.side, math.ceil(r.stop / self.side)) for r in (rows, columns)
        )
        places = {
            (j, i) if self.symmetric and j < i else (i, j) for i, j in itertools.product(*reached)
        }
        for (i, j), tile in self.tiles(sorted(places)):
            _paste(block, (i * self.side - rows.start, j * self.side - columns.start), tile)
            if self.symmetric and i != j:
                _paste(block, (j * self.side - rows.start, i * self.side - columns.start), tile.T)
        return block[*(slice(None) if isinstance(own, slice) else 0 for own in keys)]

    def __matmul__(self, vectors: ArrayLike) -> np.ndarray:
        """The product, from one pass over the tiles."""
        right = as_rows(vectors, "The right factor")
        if len(right) != self.shape[1] or right.ndim > 2:
            raise ValueError(f"A matrix of shape {self.shape} cannot multiply {right.shape}.")

        def task(place: Place) -> Callable[[np.ndarray], Any]:
            i, j = place
            left = right[self.span(i)] if self.symmetric and i != j else None
            return functools.partial(_products, right[self.span(j)], left)

        total = np.zeros((len(self), *right.shape[1:]), np.result_type(self.dtype, right))
        places = self.places
        for (i, j), (own, mirrored) in track(self.map(task, places), len(places), "Product"):
            total[self.span(i)] += own
            if mirrored is not None:
                total[self.span(j)] += mirrored
        return total

    def upper_panels(self, height: int, dtype: np.dtype) -> list[np.ndarray]:
        """Bands of about `height` rows, each from the diagonal to the last column."""
        n, height = len(self), self.side * max(1, height // self.side)
        panels = [np.zeros((min(height, n - top), n - top), dtype) for top in range(0, n, height)]
        for (i, j), tile in self.tiles(self.places):
            number, row = divmod(i * self.side, height)
            _paste(panels[number], (row, j * self.side - number * height), tile)
        return panels


def _products(right: np.ndarray, left: np.ndarray | None, tile: np.ndarray) -> tuple:
    return tile @ right, None if left is None else tile.T @ left


def _as_range(key: Any, size: int) -> range:
    if isinstance(key, int | np.integer):
        return range(first := range(size)[key], first + 1)
    if isinstance(key, slice) and key.step in (None, 1):
        return range(size)[key]
    raise TypeError(f"Index with whole numbers or with slices without a step, not {key!r}.")


def _paste(block: np.ndarray, corner: tuple[int, int], tile: np.ndarray) -> None:
    """The tile may reach beyond the block, or miss it."""
    part = tile[max(-corner[0], 0) :, max(-corner[1], 0) :]
    room = block[max(corner[0], 0) :, max(corner[1], 0) :][: part.shape[0], : part.shape[1]]
    room[...] = part[: room.shape[0], : room.shape[1]]
