"""A user's own files, as inputs and targets."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkernels.data import columns, notation
from nnkernels.data.arrays import ARRAYS, from_arrays
from nnkernels.data.cells import Table, listed, read_table
from nnkernels.data.notation import Notation
from nnkernels.data.sheets import SUFFIXES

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
    sheet
        The sheet of a workbook, if several have the columns. Two names are for the training rows
        and the test rows.
    """

    task: Literal["regression", "classification"] | None = None
    impute: bool = False
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    sheet: tuple[str, ...] = ()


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
    if not kinds.pop():
        (x, *rest), y, features = _from_tables(paths, target, how)
    elif how.ignore or how.categorical:
        raise ValueError("--ignore and --categorical are for tables, and not for arrays.")
    else:
        (x, *rest), y, features = from_arrays(paths, target, how.impute)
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
    sheets = how.sheet or (None,)
    train = read_table(paths[0], [target], sheets[0])
    target = train.find(target)
    ignored, declared = ({*map(train.find, own)} for own in (how.ignore, how.categorical))
    if target in ignored:
        raise ValueError(f"{target!r} is the target, so it cannot be ignored.")
    columns.refuse_totals(train, declared)
    others = [name for name in train.columns if name not in {target, *ignored}]
    row_names = [n for n in others if n not in declared and columns.names_rows(train, n)]
    if not (names := [name for name in others if name not in row_names]):
        raise ValueError(f"{train.path} has no column but the target to learn from.")

    tables = [train, *(read_table(path, names, sheets[-1]) for path in paths[1:])]
    for test in tables[1:]:
        columns.refuse_totals(test, [*map(test.find, names), *declared])
    notations = _notations(tables, [n for n in names if n not in declared], target, how.decimal)
    features = [columns.Feature.of(train, name, notations[0], name in declared) for name in names]
    sets, filled = [], Counter[str]()
    for table, own in zip(tables, notations, strict=True):
        encoded = {feature.name: feature.encode(table, own, how.impute) for feature in features}
        sets.append(np.hstack([values for values, _ in encoded.values()]))
        filled += Counter({name: count for name, (_, count) in encoded.items()})
    y = _target_column(train, target, notations[0], target in declared)
    return sets, y, _described(features, row_names, filled, sum(t.empty_rows for t in tables))


def _notations(
    tables: list[Table], names: list[str], target: str, decimal: str | None
) -> list[Notation]:
    """The one that each file shows. Failing that, the other file's, or the decimal point."""
    if decimal:
        return [Notation(decimal, ".,")] * len(tables)
    cells = [{name: table.columns[table.find(name)] for name in names} for table in tables]
    cells[0][target] = tables[0].columns[target]
    shown = [notation.shown_by(*column for column in own.values()) for own in cells]
    other = next(filter(None, shown), None)
    joined = [[*own.get(name, ()) for own in cells] for name in cells[0]]

    def presumed(table: Table, own: dict[str, tuple[str, ...]]) -> Notation:
        mark = other.mark if other else "."
        doubtful = any(map(notation.may_be_thousands, own.values() if other else joined))
        european = table.separator == ";" and mark == "."
        return Notation(mark, "" if doubtful or european else mark)

    return [own or presumed(tables[i], cells[i]) for i, own in enumerate(shown)]


def _target_column(train: Table, name: str, own: Notation, categorical: bool) -> np.ndarray:
    columns.require_present(train, name, categorical, "Every training row needs a target.")
    if not categorical and columns.holds_numbers(train.columns[name]):
        cure = "Mend it or, if these are labels, name the column after --categorical."
        return columns.numbers(train, name, own, cure)
    columns.categories(train, name, categorical)
    return np.array(train.columns[name])


def _described(
    features: list[columns.Feature], row_names: list[str], filled: Counter, empty: int
) -> str:
    groups: dict[str, Collection[str]] = {
        "numeric": [feature.name for feature in features if feature.kinds is None],
        "categorical": [f"{own.name}: {len(own.kinds)} kinds" for own in features if own.kinds],
    }
    kinds = (f"{len(own)} {kind} ({listed(own)})" for kind, own in groups.items() if own)
    text = f"features: {' and '.join(kinds)}"
    text += f"; left out as row names: {listed(row_names)}" * bool(row_names)
    text += f"; empty rows left out: {empty:,}" * bool(empty)
    return text + f"; filled in {filled.total():,} cells of {listed(filled)}" * bool(filled)
