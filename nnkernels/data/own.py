"""A user's own files, as inputs and targets."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkernels.data import columns
from nnkernels.data.cells import SUFFIXES, Table, listed, read_table, simplified

ARRAYS = (".npy", ".npz")
MOST_NUMBERED_CLASSES, LEAST_ROWS_A_CLASS = 20, 5


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read the files.

    Parameters
    ----------
    task
        By default text, and up to 20 whole numbers that repeat, are classes.
    impute
        Fill in a missing number with the training rows' median. A category that is missing or
        new counts as none of the known ones.
    ignore
        Columns to leave out, such as names and dates.
    categorical
        Columns whose values are categories, even if they look like numbers.
    decimal
        The decimal mark. By default it is the point, unless a file shows that it is the comma.
    """

    task: Literal["regression", "classification"] | None = None
    impute: bool = False
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None


class Examples(NamedTuple):
    """`y` holds floats or, if there are `classes`, their numbers. `features` says what x is."""

    x: np.ndarray
    y: np.ndarray
    classes: list[str] | None
    x_test: np.ndarray | None
    features: str

    def __str__(self) -> str:
        tested = "" if self.x_test is None else f" to train on and {len(self.x_test):,} to predict"
        task = "regression"
        if self.classes is not None:
            task = f"classification into {len(self.classes)} classes ({listed(self.classes)})"
        return f"{len(self.y):,} rows{tested}; {self.features}; {task}."


def read_examples(train: Path, test: Path | None, target: str, how: Reading) -> Examples:
    paths = [train] if test is None else [train, test]
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        if path.suffix.lower() not in SUFFIXES + ARRAYS:
            raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES + ARRAYS)}.")
    if len(kinds := {path.suffix.lower() in ARRAYS for path in paths}) > 1:
        raise ValueError(f"{train} and {test} must both be tables, or both be arrays.")
    (x, *rest), y, features = (_from_arrays if kinds.pop() else _from_tables)(paths, target, how)
    return Examples(x, *_targets(y, how.task), rest[0] if rest else None, features)


def _targets(y: np.ndarray, task: str | None) -> tuple[np.ndarray, list[str] | None]:
    classes, labels = np.unique(y, return_inverse=True)
    if y.dtype.kind == "f":
        few = len(classes) <= min(MOST_NUMBERED_CLASSES, len(y) / LEAST_ROWS_A_CLASS)
        numbered = y.ndim == 1 and few and not (y % 1).any()
        if task == "regression" or not (task or numbered):
            return y, None
    elif task == "regression":
        raise ValueError(f"A regression needs numbers, but the target holds {str(classes[0])!r}.")
    if not 2 <= len(classes) <= columns.MOST_CATEGORIES:
        limits = f"from 2 to {columns.MOST_CATEGORIES:,}"
        raise ValueError(f"There must be {limits} classes, but the target has {len(classes):,}.")
    return labels, [str(c).removesuffix(".0" * (y.dtype.kind == "f")) for c in classes]


def _from_tables(paths: Sequence[Path], target: str, how: Reading) -> tuple[list, Any, str]:
    train = read_table(paths[0], [target])
    target = train.find(target)
    ignored, declared = ({*map(train.find, own)} for own in (how.ignore, how.categorical))
    if not (names := [name for name in train.columns if name not in {target, *ignored}]):
        raise ValueError(f"{train.path} has no column but the target to learn from.")

    def mark_of(table: Table, own: Sequence[str]) -> str:
        numeric = [table.find(name) for name in own if name not in declared]
        return how.decimal or columns.decimal_mark(table, numeric)

    mark = mark_of(train, [*names, target])
    features = [columns.Feature.of(train, name, mark, name in declared) for name in names]
    tests = [read_table(path, names) for path in paths[1:]]
    marks = [mark, *(_test_mark(test, names, mark_of(test, names), mark) for test in tests)]
    sets = [
        np.hstack([feature.encode(table, own, how.impute) for feature in features])
        for table, own in zip([train, *tests], marks, strict=True)
    ]
    columns.require_present(train, target, "Every training row needs a target.")
    cells = train.columns[target]
    if target not in declared and columns.holds_numbers(cells):
        y = columns.numbers(train, target, mark)
    else:
        columns.categories(train, target, target in declared)
        y = np.array(cells)
    kinds = [feature.name for feature in features if feature.kinds is not None]
    counted = f"{len(names) - len(kinds)} numeric features"
    return sets, y, counted + f" and {len(kinds)} categorical ({listed(kinds)})" * bool(kinds)


def _test_mark(test: Table, names: Sequence[str], own: str, training: str) -> str:
    """After decimal commas in training, 1.234 alone could be a thousand and more."""
    cells = set().union(*(test.columns[test.find(name)] for name in names))
    points = [c for c in cells if "." in c and columns.NUMBER["."].fullmatch(c)]
    shows_points = not all(columns.GROUPED.fullmatch(c.replace(".", ",")) for c in points)
    return own if own == "," or shows_points else training


def _from_arrays(paths: Sequence[Path], target: str, how: Reading) -> tuple[list, Any, str]:
    if how.ignore or how.categorical:
        raise ValueError("--ignore and --categorical are for tables, and not for arrays.")
    train, *tests = map(read_arrays, paths)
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
        if simplified(target) not in train:
            raise ValueError(f"{paths[0]} has no array {target!r}. It has {listed(train)}.")
        y = train[simplified(target)]
        sets = [_inputs(*both, target) for both in zip([train, *tests], paths, strict=True)]
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.shape != (len(sets[0]),):
        raise ValueError(f"{paths[0]} has {len(sets[0])} rows, but its target has shape {y.shape}.")
    if sets[-1].shape[1:] != sets[0].shape[1:]:
        shapes = " and ".join(str(x.shape[1:]) for x in sets)
        raise ValueError(f"The examples in the two files must have one shape, not {shapes}.")
    fill = np.nanmedian(_floats(sets[0], paths[0], np.nan), 0) if how.impute else None
    sets = [_floats(x, path, fill) for x, path in zip(sets, paths, strict=True)]
    y = y.astype(str) if y.dtype.kind in "bSU" else _floats(y, paths[0], None)
    return sets, y, f"examples of shape {sets[0].shape[1:]}"


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By their simplified names. That of a .npy file is x."""
    try:
        found = np.load(path, allow_pickle=False)
        return (
            {"x": found}
            if isinstance(found, np.ndarray)
            else {simplified(k): found[k] for k in found}
        )
    except ValueError, EOFError, zipfile.BadZipFile:
        raise ValueError(f"{path} is damaged, or holds Python objects and not arrays.") from None


def _inputs(arrays: dict[str, np.ndarray], path: Path, target: str) -> np.ndarray:
    others = (
        ["x"]
        if "x" in arrays.keys() - {simplified(target)}
        else [*arrays.keys() - {simplified(target)}]
    )
    if len(others) != 1 or not (x := arrays[others[0]]).size or not x.ndim:
        raise ValueError(
            f"{path} must hold the inputs in an array named x. It has {listed(arrays)}."
        )
    return x[:, None] if x.ndim == 1 else x


def _floats(values: np.ndarray, path: Path, fill: Any) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{path} must hold real numbers, not {values.dtype}.")
    values = values.astype(float)
    if len(bad := np.argwhere(np.isinf(values) if fill is not None else ~np.isfinite(values))):
        place = tuple(bad[0].tolist())
        raise ValueError(f"{path} holds {values[place]} at {place}. --impute fills in NaN inputs.")
    return values if fill is None else np.where(np.isnan(values), fill, values)
