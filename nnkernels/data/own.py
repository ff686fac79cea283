"""A user's own files, as inputs and targets."""

import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkernels.data import columns, notation
from nnkernels.data.cells import SUFFIXES, Table, listed, read_table, simplified
from nnkernels.data.notation import Notation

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
        The decimal mark, if a text file does not show whether 1.840 is below two or near 2,000.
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
    if target in ignored:
        raise ValueError(f"{target!r} is the target, so it cannot be ignored.")
    columns.refuse_totals(train, declared)
    others = [name for name in train.columns if name not in {target, *ignored}]
    row_names = [n for n in others if n not in declared and columns.names_rows(train, n)]
    if not (names := [name for name in others if name not in row_names]):
        raise ValueError(f"{train.path} has no column but the target to learn from.")

    tables = [train, *(read_table(path, names) for path in paths[1:])]
    notations = _notations(tables, [n for n in names if n not in declared], target, how.decimal)
    features = [columns.Feature.of(train, name, notations[0], name in declared) for name in names]
    sets, filled = [], Counter[str]()
    for table, own in zip(tables, notations, strict=True):
        encoded = {feature.name: feature.encode(table, own, how.impute) for feature in features}
        sets.append(np.hstack([values for values, _ in encoded.values()]))
        filled += Counter({name: count for name, (_, count) in encoded.items()})
    y = _target_column(train, target, notations[0], target in declared)
    return sets, y, _described(features, row_names, filled)


def _notations(
    tables: list[Table], names: list[str], target: str, decimal: str | None
) -> list[Notation]:
    """Each file's own or, if it shows none, the other's."""
    cells = [{name: table.columns[table.find(name)] for name in names} for table in tables]
    cells[0][target] = tables[0].columns[target]
    shown = [notation.shown_by(*column for column in own.values()) for own in cells]
    joined = ({*own.get(name, ()) for own in cells} for name in cells[0])
    usual = next(filter(None, shown), None) or notation.presumed(joined)

    def of(table: Table, own: Notation | None) -> Notation:
        if table.is_typed:
            return own or Notation(".", ".")
        return Notation(decimal, ".,") if decimal else own or usual

    return [*map(of, tables, shown, strict=True)]


def _target_column(train: Table, name: str, own: Notation, categorical: bool) -> np.ndarray:
    columns.require_present(train, name, "Every training row needs a target.")
    if not categorical and columns.holds_numbers(train.columns[name]):
        cure = "Mend it or, if these are labels, name the column after --categorical."
        return columns.numbers(train, name, own, cure)
    columns.categories(train, name, categorical)
    return np.array(train.columns[name])


def _described(features: list[columns.Feature], row_names: list[str], filled: Counter) -> str:
    groups: dict[str, Collection[str]] = {
        "numeric": [feature.name for feature in features if feature.kinds is None],
        "categorical": [feature.name for feature in features if feature.kinds is not None],
    }
    kinds = (f"{len(own)} {kind} ({listed(own)})" for kind, own in groups.items() if own)
    text = f"features: {' and '.join(kinds)}"
    text += f"; left out as row names: {listed(row_names)}" * bool(row_names)
    return text + f"; filled in {filled.total():,} cells of {listed(filled)}" * bool(filled)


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
