"""Fills a stored matrix, from wherever an earlier run has stopped."""

import random
import shutil
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec

from nnkernels.checks import Inputs
from nnkernels.kernels.base import Kernel
from nnkernels.progress import threaded_map, track
from nnkernels.scale.computed import ComputedMatrix
from nnkernels.scale.record import conflict, record_of
from nnkernels.scale.stored import RESUME, StoredMatrix, TileFiles
from nnkernels.scale.tiled import Place

LOCK = "nnkernels.lock"
LONGEST_SIDE = 16_384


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
    matrix = ComputedMatrix(kernel, x1, x2, client, tile)
    if matrix.side > LONGEST_SIDE:
        raise ValueError(f"tile can be at most {LONGEST_SIDE:,}, not {tile:,}.")
    files = _opened(Path(out), matrix)
    matrix.side, places = files.side, files.places
    intact = threaded_map(lambda place: files.read(place) is not None, places)
    checked = zip(places, track(intact, len(places), "Checking tiles"), strict=True)
    wanted = [place for place, done in checked if not done]
    _require_disk(files, wanted)
    random.Random().shuffle(wanted)  # so that two writers seldom choose the same tile
    still_wanted = (place for place in wanted if files.read(place) is None)
    computed = matrix.map(lambda _: np.asarray, still_wanted)
    for place, values in track(computed, len(wanted), "Storing tiles"):
        try:
            files.array.blocks[place] = values
        except OSError as error:
            message = f"Cannot write to {out}: {error.strerror}. Finished tiles are kept. {RESUME}"
            raise OSError(error.errno, message) from error
    return StoredMatrix(out)


def _opened(path: Path, matrix: ComputedMatrix) -> TileFiles:
    """The folder, made or enlarged for this matrix."""
    record = record_of(matrix)
    if not _is_vacant(path):
        TileFiles(path)  # refuses what is not ours, before the lock would be put in it
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / LOCK):
        if _is_vacant(path):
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
        files = TileFiles(path, writable=True)
        if reason := conflict(files.record, matrix):
            raise FileExistsError(
                f"{path} holds the matrix of {reason}. Choose another folder, or delete this one."
            )
        # No new tile is written until both are done, so a crash between them does no harm.
        if files.shape != matrix.shape:
            files.array.resize(matrix.shape)
        if files.record["inputs"] != record["inputs"]:
            files.array.update_attributes(record)
        return TileFiles(path, writable=True)


def _is_vacant(path: Path) -> bool:
    """Nothing is there, or only what a run has left that was killed at its very start."""
    if not path.is_dir():
        return not path.exists()
    return all(own.name == LOCK or own.match("zarr.*.partial") for own in path.iterdir())


def _require_disk(files: TileFiles, wanted: list[Place]) -> None:
    new = sum(not files.has_file(place) for place in wanted)
    needed, free = new * files.side**2 * files.dtype.itemsize, shutil.disk_usage(files.path).free
    if needed > free:
        raise OSError(
            f"{files.path} needs {needed / 1e9:,.3g} GB more, but its disk has "
            f"{free / 1e9:,.3g} GB free. Finished tiles are kept."
        )
