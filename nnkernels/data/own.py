"""A user's own files, as inputs and targets."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnkernels.data import columns
from nnkernels.data.arrays import ARRAYS, from_arrays
from nnkernels.data.cells import Table, listed, read_table, simplified, spellings
from nnkernels.data.notation import Notation, notations
from nnkernels.data.sheets import SUFFIXES

MOST_NUMBERED_CLASSES, LEAST_ROWS_A_CLASS = 20, 5
UNUSED = " Add it, or name it after --ignore."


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
    id
        Columns that name the rows. They are left out too, and `predict` copies them from the test
        file to its output.
    categorical
        Columns whose values are categories, even if they look like numbers.
    decimal
        The decimal mark, if a text file does not show whether 1.840 is below two or near 2,000.
    encoding
        One for each file, such as cp1252 or utf-16. By default UTF-8.
    sheet
        The sheet of a workbook, if several have the columns. Two names are for the training rows
        and the test rows.
    """

    task: Literal["regression", "classification"] | None = None
    impute: bool = False
    ignore: tuple[str, ...] = ()
    id: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    encoding: tuple[str, ...] = ()
    sheet: tuple[str, ...] = ()


class Examples(NamedTuple):
    """`y` holds floats or, if there are `classes`, their numbers. `features` says what x is.

    `ids` has the columns that name the test rows.
    """

    x: np.ndarray
    y: np.ndarray
    classes: list[str] | None
    x_test: np.ndarray | None
    features: str
    ids: Mapping[str, Sequence[str]] = frozendict()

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
    ids: Mapping[str, Sequence[str]] = {}
    if not kinds.pop():
        (x, *rest), y, features, ids = _from_tables(paths, target, how)
    elif how.ignore or how.id or how.categorical:
        raise ValueError("--ignore, --id and --categorical are for tables, and not for arrays.")
    else:
        (x, *rest), y, features = from_arrays(paths, target, how.impute)
    return Examples(x, *_targets(y, how.task), rest[0] if rest else None, features, ids)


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


def _from_tables(paths: Sequence[Path], target: str, how: Reading) -> tuple[list, Any, str, dict]:
    sheets, encodings = how.sheet or (None,), how.encoding or ("UTF-8",) * len(paths)
    if len(encodings) != len(paths):  # a wrong one would garble a file without any error
        raise ValueError(f"--encoding needs one name for each of {listed([*map(str, paths)])}.")
    train = read_table(paths[0], [target], sheets[0], encodings[0])
    [target], declared = train.find([target]), train.find(how.categorical)
    columns.refuse_totals(train, declared)
    names, row_names = _feature_names(train, target, declared, how)

    tables, spelled = [train], [dict(zip(names, names, strict=True))]
    # If training has both T and t, one of them must not stand in for the other.
    strict = {*own for own in spellings(train.columns).values() if len(own) > 1}
    for path in paths[1:]:
        tables.append(test := read_table(path, names, sheets[-1], encodings[-1]))
        spelled.append(dict(zip(names, test.find(names, strict, UNUSED), strict=True)))
        columns.refuse_totals(test, [*spelled[-1].values(), *declared])
    ids = {name: tables[-1].columns[name] for name in tables[-1].find(how.id, strict)}
    _refuse_twins(train, tables[-1], how.id)

    cells = [
        {name: table.columns[own[name]] for name in names if name not in declared}
        for table, own in zip(tables, spelled, strict=True)
    ]
    cells[0][target] = train.columns[target]
    if how.decimal:
        marks = [Notation(how.decimal, ".,")] * len(tables)
    else:
        marks = notations(cells, [table.separator for table in tables])

    def feature(name: str) -> columns.Feature:
        own = map(columns.Column, tables, [own[name] for own in spelled], marks, strict=True)
        return columns.feature([*own], name in declared, how.impute)

    features = [*map(feature, names)]
    sets = [*map(np.hstack, zip(*(own.values for own in features), strict=True))]
    y = _target_column(train, target, marks[0], target in declared)
    empty = sum(table.empty_rows for table in tables)
    return sets, y, _described(features, row_names, train.find(how.ignore), empty), ids


def _feature_names(
    train: Table, target: str, declared: Collection[str], how: Reading
) -> tuple[list[str], list[str]]:
    """The columns to learn from, and those that only name the rows."""
    ignored, known = train.find(how.ignore), spellings(train.columns)
    named = train.find([name for name in how.id if known[simplified(name)]])  # it may lack them
    if target in ignored + named:
        raise ValueError(f"{target!r} is the target, so it cannot be left out.")
    others = [name for name in train.columns if name not in {target, *ignored, *named}]
    named += [name for name in others if name not in declared and columns.names_rows(train, name)]
    if not (names := [name for name in others if name not in named]):
        raise ValueError(f"{train.path} has no column but the target to learn from.")
    return names, named


def _refuse_twins(train: Table, test: Table, ids: Collection[str]) -> None:
    """The test file's identifier n would pass for the feature N, which both files have."""
    for name in ids:
        twins = spellings(test.columns)[simplified(name)]
        if name not in train.columns and len(twins) > 1:
            raise ValueError(f"{test.path} has the columns {listed(twins)}. Rename {name!r}.")


def _target_column(train: Table, name: str, own: Notation, categorical: bool) -> np.ndarray:
    columns.require_present(train, name, categorical, "Every training row needs a target.")
    if not categorical and columns.holds_numbers(train.columns[name]):
        cure = "Mend it or, if these are labels, name the column after --categorical."
        return columns.numbers(train, name, own, cure)
    columns.categories(train, name, categorical)
    return np.array(train.columns[name])


def _described(
    features: list[columns.Feature], row_names: list[str], ignored: list[str], empty: int
) -> str:
    groups: dict[str, Collection[str]] = {
        "numeric": [feature.name for feature in features if feature.kinds is None],
        "categorical": [f"{own.name}: {len(own.kinds)} kinds" for own in features if own.kinds],
    }
    kinds = (f"{len(own)} {kind} ({listed(own)})" for kind, own in groups.items() if own)
    text = f"features: {' and '.join(kinds)}"
    text += f"; left out as row names: {listed(row_names)}" * bool(row_names)
    text += f"; ignored: {listed(ignored)}" * bool(ignored)
    text += f"; empty rows left out: {empty:,}" * bool(empty)
    filled = {own.name: own.filled for own in features if own.filled}
    return text + f"; filled in {sum(filled.values()):,} cells of {listed(filled)}" * bool(filled)
