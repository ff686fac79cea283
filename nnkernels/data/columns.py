"""Turns a table's text into numbers and categories, or says which cell prevents that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnkernels.data.cells import Table, simplified

MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null"])
NUMBER = {mark: re.compile(rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?") for mark in ".,"}
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # a thousand and more, or a decimal comma
NUMBERLIKE = re.compile(r"(?:[A-Z]{3} )?\W*\d")  # also amounts, dates and numbers with units
MOST_CATEGORIES = 1000
FEW_CATEGORIES = 20  # more are names, unless they repeat


def decimal_mark(table: Table, names: Sequence[str]) -> str:
    """The comma, if some cell shows that and none has a decimal point."""
    cells = set().union(*(table.columns[name] for name in names))
    commas, points = ([c for c in cells if m in c and NUMBER[m].fullmatch(c)] for m in ",.")
    return "," if not points and not all(map(GROUPED.fullmatch, commas)) else "."


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of the values look like numbers. The others are then faults."""
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(bool(NUMBERLIKE.match(cell)) for cell in present) >= len(present)


def require_present(table: Table, name: str, cure: str) -> None:
    for row, cell in enumerate(table.columns[name]):
        if is_missing(cell):
            raise ValueError(
                f"{table.where(name, row)}, has no value{f': {cell!r}' * bool(cell)}. {cure}"
            )


def numbers(table: Table, name: str, mark: str) -> np.ndarray:
    """With NaN for what is missing."""
    cells, values = table.columns[name], {}
    for cell in dict.fromkeys(cells):
        value = float(cell.replace(mark, ".")) if NUMBER[mark].fullmatch(cell) else np.nan
        if not np.isfinite(value) and not is_missing(cell):
            raise ValueError(
                f"{table.where(name, cells.index(cell))}, holds {cell!r}, which is not a number "
                f"with the decimal mark {mark!r}. Mend it, or name the column after --categorical "
                "or --ignore. --decimal sets the mark."
            )
        values[cell] = value
    return np.array([values[cell] for cell in cells])


def categories(table: Table, name: str, declared: bool) -> list[str]:
    """Those of the training rows. Doubtful ones are refused, unless they are `declared`."""
    cells = table.columns[name]
    found = sorted(cell for cell in set(cells) if not is_missing(cell))
    are_names = len(found) > max(FEW_CATEGORIES, len(cells) / 2) and not declared
    if are_names or len(found) > MOST_CATEGORIES:
        raise ValueError(
            f"{table.path}, column {name!r}, has {len(found):,} different texts in {len(cells):,} "
            "rows, which are too many for categories. Name it after --ignore."
        )
    spellings: dict[str, str] = {}
    for cell in () if declared else found:
        if (other := spellings.setdefault(simplified(cell).rstrip("."), cell)) != cell:
            raise ValueError(
                f"{table.where(name, cells.index(cell))}, holds {cell!r}, and another row "
                f"{other!r}. Spell them alike, or name the column after --categorical."
            )
    return found


@dataclass(frozen=True)
class Feature:
    """A column as the training rows define it: numbers with their median, or categories."""

    name: str
    kinds: list[str] | None
    median: float = np.nan

    @classmethod
    def of(cls, table: Table, name: str, mark: str, categorical: bool) -> Feature:
        cells = table.columns[name]
        if all(map(is_missing, cells)):
            raise ValueError(f"{table.path}, column {name!r}, is empty. Name it after --ignore.")
        if categorical or not holds_numbers(cells):
            return cls(name, categories(table, name, categorical))
        return cls(name, None, float(np.nanmedian(numbers(table, name, mark))))

    def encode(self, table: Table, mark: str, impute: bool) -> np.ndarray:
        """A column for a number, and one for each category."""
        name = table.find(self.name)
        if not impute:
            require_present(table, name, "Fill it in, or pass --impute.")
        if self.kinds is None:
            return np.nan_to_num(numbers(table, name, mark), nan=self.median)[:, None]
        places = {kind: place for place, kind in enumerate(self.kinds)}
        codes = np.array([places.get(cell, -1) for cell in table.columns[name]])
        if not impute and codes[row := int(codes.argmin())] < 0:
            raise ValueError(
                f"{table.where(name, row)}, holds {table.columns[name][row]!r}, which no training "
                "row has. Mend it, or pass --impute."
            )
        return (codes[:, None] == np.arange(len(places))).astype(float)
