"""A user's .npy and .npz files, as inputs and targets."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnkernels.data.cells import listed, simplified, spellings
from nnkernels.data.columns import is_missing

ARRAYS = (".npy", ".npz")


def from_arrays(paths: Sequence[Path], target: str, impute: bool) -> tuple[list, Any, str]:
    """The inputs of each file, the targets, and words for the inputs."""
    train, *tests = map(_read, paths)
    if paths[0].suffix.lower() == ".npy":
        table = train["x"]
        if table.ndim != 2 or target not in map(str, range(-table.shape[1], table.shape[1])):
            raise ValueError(
                f"{paths[0]} must be a matrix, and --target the number of a column, from 0, or -1 "
                f"for the last. Its shape is {table.shape}. Save images and labels as .npz."
            )
        y, sets = table[:, int(target)], [table, *(_inputs(t, paths[1], "") for t in tests)]
        sets = [np.delete(x, int(target), 1) if x.shape[1:] == table.shape[1:] else x for x in sets]
    else:
        if not (named := [target] if target in train else spellings(train)[simplified(target)]):
            raise ValueError(f"{paths[0]} has no array {target!r}. It has {listed(train)}.")
        y = train[named[0]]
        sets = [_inputs(*both, target) for both in zip([train, *tests], paths, strict=True)]
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.shape != (len(sets[0]),):
        raise ValueError(f"{paths[0]} has {len(sets[0])} rows, but its target has shape {y.shape}.")
    if sets[-1].shape[1:] != sets[0].shape[1:]:
        shapes = " and ".join(str(x.shape[1:]) for x in sets)
        raise ValueError(f"The examples in the two files must have one shape, not {shapes}.")
    fill = _medians(_floats(sets[0], paths[0], np.nan), paths[0]) if impute else None
    sets = [_floats(x, path, fill) for x, path in zip(sets, paths, strict=True)]
    y = _labels(y, paths[0]) if y.dtype.kind in "bSU" else _floats(y, paths[0], None)
    return sets, y, f"examples of shape {sets[0].shape[1:]}"


def _read(path: Path) -> dict[str, np.ndarray]:
    """The array of a .npy file is named x."""
    try:
        found = np.load(path, allow_pickle=False)
        return {"x": found} if isinstance(found, np.ndarray) else dict(found)
    except ValueError, EOFError, zipfile.BadZipFile:
        raise ValueError(f"{path} is damaged, or holds Python objects and not arrays.") from None


def _inputs(arrays: dict[str, np.ndarray], path: Path, target: str) -> np.ndarray:
    others = [name for name in arrays if simplified(name) != simplified(target)]
    others = [name for name in others if simplified(name) == "x"] or others
    if len(others) != 1 or not (x := arrays[others[0]]).size or not x.ndim:
        raise ValueError(
            f"{path} must hold the inputs in an array named x. It has {listed(arrays)}."
        )
    return x[:, None] if x.ndim == 1 else x


def _labels(y: np.ndarray, path: Path) -> np.ndarray:
    labels = np.strings.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(str)
    for row, label in enumerate(labels.tolist()):
        if is_missing(label):
            raise ValueError(f"{path} has no label in row {row}: {label!r}.")
    return labels


def _medians(x: np.ndarray, path: Path) -> np.ndarray:
    if len(empty := np.argwhere(np.isnan(x).all(0))):
        raise ValueError(f"{path} has NaN in every row at {empty[0].tolist()}, so no median.")
    return np.nanmedian(x, 0)


def _floats(values: np.ndarray, path: Path, fill: Any) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold real numbers, not {values.dtype}.")
    values = values.astype(float)
    if len(bad := np.argwhere(np.isinf(values) if fill is not None else ~np.isfinite(values))):
        place = tuple(bad[0].tolist())
        raise ValueError(f"{path} holds {values[place]} at {place}. --impute fills in NaN inputs.")
    return values if fill is None else np.where(np.isnan(values), fill, values)
