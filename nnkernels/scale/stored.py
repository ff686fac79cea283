"""Reads a kernel matrix from a Zarr array."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from nnkernels.progress import threaded_map
from nnkernels.scale.record import FORMAT, VERSION, Record
from nnkernels.scale.tiled import Place, Task, TiledMatrix

RESUME = "Run the same `gram` again, which computes only what is missing or damaged."


class IncompleteMatrix(ValueError):
    """A stored matrix lacks a tile, or has a damaged one."""


class TileFiles(TiledMatrix):
    """A stored matrix in any state."""

    def __init__(self, path: str | Path, writable: bool = False):
        self.path = Path(path)
        if not self.path.exists():
            raise FileNotFoundError(f"There is no stored matrix at {path}.")
        try:
            self.array = zarr.open_array(self.path, mode="r+" if writable else "r", zarr_format=3)
            self.record: Record = dict(self.array.attrs)
            if self.record["format"] != FORMAT:
                raise KeyError("format")
        except (ValueError, KeyError, TypeError, FileNotFoundError, NotADirectoryError) as error:
            raise ValueError(
                f"{path} is not a matrix that nnkernels has stored, or its zarr.json is damaged."
            ) from error
        if self.record["version"] != VERSION:
            raise ValueError(
                f"{path} has format version {self.record['version']}, but this nnkernels reads "
                f"version {VERSION}. Upgrade nnkernels."
            )
        self.shape, self.side = (self.array.shape[0], self.array.shape[1]), self.array.chunks[0]
        self.symmetric, self.dtype = self.record["symmetric"], np.dtype(self.array.dtype)

    def has_file(self, place: Place) -> bool:
        return self.path.joinpath("c", *map(str, place)).exists()

    def read(self, place: Place) -> np.ndarray | None:
        """The tile, unless it is missing or damaged, or was written before rows were added."""
        if not self.has_file(place):
            return None
        try:
            tile = np.asarray(self.array.blocks[place])
        except ValueError:  # the checksum
            return None
        return tile if np.isfinite(tile).all() else None

    def map(self, task: Task, places: Iterable[Place]) -> Iterator[tuple[Place, Any]]:
        def run(place: Place) -> tuple[Place, Any]:
            if (tile := self.read(place)) is None:
                raise IncompleteMatrix(
                    f"Tile {place} of {self.path} is missing or damaged. {RESUME}"
                )
            return place, task(place)(tile)

        return threaded_map(run, places)


class StoredMatrix(TileFiles):
    """A finished matrix on disk. Slice it, multiply by it with `@`, or give it to `np.asarray`.

    Each tile is checked as it is read. `record` says where the matrix came from.
    """

    def __init__(self, path: str | Path):
        super().__init__(path)
        places = self.places
        if missing := len(places) - sum(map(self.has_file, places)):
            raise IncompleteMatrix(
                f"{path} lacks {missing:,} of its {len(places):,} tiles. {RESUME}"
            )

    def __repr__(self) -> str:
        return f"StoredMatrix({str(self.path)!r}, shape={self.shape}, dtype={self.dtype})"
