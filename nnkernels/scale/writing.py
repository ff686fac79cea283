"""Fills a stored matrix, from wherever an earlier run has stopped."""

import random
import shutil
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec

from nnkernels.checks import Inputs, is_traced
from nnkernels.kernels.base import Kernel
from nnkernels.progress import threaded_map, track
from nnkernels.scale.computed import ComputedMatrix
from nnkernels.scale.record import Record, conflict, grown, has_held, record_of
from nnkernels.scale.stored import RESUME, StoredMatrix, TileFiles
from nnkernels.scale.tiled import Place, TiledMatrix

LOCK = "nnkernels.lock"


def gram(
    kernel: Kernel,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    out: str | Path,
    client: Any = None,
    tile: int | None = None,
) -> StoredMatrix:
    """Store `kernel(x1, x2)` in the folder `out`, or finish what is there.

    A folder with another kernel's matrix, or other inputs', is refused and left as it is. Rows may
    have been added at the end of either set.

    Args:
        client: a Dask client, or its scheduler's address. By default this machine's devices work.
        tile: the rows along a tile's side, in a new folder. By default it suits the kernel's cost.
    """
    if is_traced(kernel, x1, x2):
        raise ValueError("A matrix cannot be stored under jit, grad or vmap.")
    matrix = ComputedMatrix(kernel, x1, x2, client, tile)
    files = _opened(Path(out).expanduser(), matrix)
    matrix.side, places = files.side, files.places
    intact = threaded_map(lambda place: files.read(place) is not None, places)
    checked = zip(places, track(intact, len(places), "Checking tiles"), strict=True)
    wanted = [place for place, done in checked if not done]
    random.Random().shuffle(wanted)  # so that two writers seldom choose the same tile
    still_wanted = (place for place in wanted if files.read(place) is None)
    computed = matrix.map(lambda _: np.asarray, still_wanted)
    for place, values in track(computed, len(wanted), "Storing tiles"):
        try:
            files.write(place, values)
        except OSError as error:
            message = f"Cannot write to {out}: {error.strerror}. Finished tiles are kept. {RESUME}"
            raise OSError(error.errno, message) from error
    return StoredMatrix(out, matrix.shape)


def _opened(path: Path, matrix: ComputedMatrix) -> TileFiles:
    """The folder, made or enlarged for this matrix."""
    record = record_of(matrix)
    # A refusal must leave nothing behind, and a finished matrix may be read-only: so no lock yet.
    if not _is_vacant(path) and has_held((files := _checked(path, record, matrix)).record, record):
        return files
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / LOCK):
        if _is_vacant(path):
            _require_disk(path, matrix, matrix.places)
            zarr.create_array(
                path,
                shape=matrix.shape,
                chunks=(matrix.side, matrix.side),
                dtype=matrix.dtype,
                fill_value=np.nan,
                serializer=BytesCodec(endian="little"),
                compressors=[Crc32cCodec()],
                attributes=record,
                zarr_format=3,
            )
        files = _checked(path, record, matrix)
        if not has_held(files.record, record):
            # No new tile is written until both are done, so a crash between them does no harm.
            files.array.resize(matrix.shape)
            files.array.update_attributes(grown(files.record, record))
        return TileFiles(path, matrix.shape, "r+")


def _checked(path: Path, record: Record, matrix: ComputedMatrix) -> TileFiles:
    files = TileFiles(path, matrix.shape, "r+")
    if reason := conflict(files.record, record, matrix):
        raise FileExistsError(
            f"{path} holds the matrix of {reason}. Choose another folder, or delete this one."
        )
    _require_disk(path, files, [place for place in files.places if not files.has_file(place)])
    return files


def _is_vacant(path: Path) -> bool:
    """Nothing is there, or only what a run has left that was killed at its very start."""
    if not path.is_dir():
        return not path.exists()
    return all(own.name == LOCK or own.match("zarr.*.partial") for own in path.iterdir())


def _require_disk(path: Path, matrix: TiledMatrix, new: list[Place]) -> None:
    needed, free = len(new) * matrix.side**2 * matrix.dtype.itemsize, shutil.disk_usage(path).free
    if needed > free:
        raise OSError(
            f"{path} needs {needed / 1e9:,.2f} GB more, but its disk has {free / 1e9:,.2f} GB free."
        )
