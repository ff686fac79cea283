"""Reads a kernel matrix from a Zarr array."""

import operator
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
    """A stored matrix in any state or, given a `shape`, its part from before rows were added."""

    def __init__(self, path: str | Path, shape: tuple[int, int] | None = None, mode: Any = "r"):
        self.path = Path(path).expanduser().absolute()
        if not self.path.exists():
            raise FileNotFoundError(f"There is no stored matrix at {path}.")
        try:
            self.array = zarr.open_array(self.path, mode=mode, zarr_format=3)
            self.record: Record = dict(self.array.attrs)
            version = {FORMAT: self.record["version"]}[self.record["format"]]
        except (
            ValueError,
            KeyError,
            TypeError,
            FileNotFoundError,
            NotADirectoryError,
            FileExistsError,
        ) as error:
            raise ValueError(
                f"{path} is not a matrix that nnkernels has stored, or its zarr.json is damaged."
            ) from error
        if version != VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this nnkernels reads version {VERSION}. "
                "Upgrade nnkernels."
            )
        inputs = self.record["inputs"]
        self.shape = shape or (inputs[0]["rows"], inputs[-1]["rows"])
        self.side = self.array.chunks[0]
        self.symmetric, self.dtype = self.record["symmetric"], np.dtype(self.array.dtype)

    def region(self, place: Place) -> tuple[slice, ...]:
        each = zip(map(self.span, place), self.shape, strict=True)
        return tuple(slice(span.start, min(span.stop, size)) for span, size in each)

    def file(self, place: Place) -> Path:
        return self.path.joinpath("c", *map(str, place))

    def has_file(self, place: Place) -> bool:
        return self.file(place).exists()

    def read(self, place: Place) -> np.ndarray | None:
        """The tile, unless it is missing or damaged, or was written before rows were added."""
        if not self.has_file(place):
            return None
        try:
            tile = np.asarray(self.array[self.region(place)])
        except ValueError:  # the checksum
            return None
        return tile if np.isfinite(tile).all() else None

    def write(self, place: Place, tile: np.ndarray) -> None:
        try:
            self.array[self.region(place)] = tile
        except ValueError:  # to write a part, Zarr reads the rest, which is damaged
            self.file(place).unlink(missing_ok=True)
            self.array[self.region(place)] = tile

    def map(self, task: Task, places: Iterable[Place]) -> Iterator[tuple[Place, Any]]:
        def run(place: Place) -> tuple[Place, Any]:
            if (tile := self.read(place)) is None:
                raise IncompleteMatrix(
                    f"Tile {place} of {self.path} is missing or damaged. {RESUME}"
                )
            return place, task(place)(tile)

        if TileFiles(self.path).record["id"] != self.record["id"]:
            raise ValueError(
                f"{self.path} has been replaced by another matrix since it was opened."
            )
        return threaded_map(run, places)


class StoredMatrix(TileFiles):
    """A finished matrix on disk. Slice it, multiply by it with `@`, or give it to `np.asarray`.

    Each tile is checked as it is read. `record` says where the matrix came from. `shape` keeps
    to its first rows and columns.
    """

    def __init__(self, path: str | Path, shape: tuple[int, int] | None = None):
        super().__init__(path, shape)
        if any(map(operator.gt, self.shape, self.array.shape, strict=True)):
            raise ValueError(
                f"{path} has shape {self.array.shape}, which is less than {self.shape}."
            )
        if self.symmetric and self.shape[0] != self.shape[1]:
            raise ValueError(f"{path} is symmetric, so shape must be square, not {shape}.")
        places = self.places
        if missing := len(places) - sum(map(self.has_file, places)):
            raise IncompleteMatrix(
                f"{path} lacks {missing:,} of its {len(places):,} tiles. {RESUME}"
            )

    def __repr__(self) -> str:
        return f"StoredMatrix({str(self.path)!r}, shape={self.shape}, dtype={self.dtype})"
