"""Turns a table's text into numbers and categories, or says which cell prevents that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from nnkernels.data.cells import UNNAMED, Table, simplified
from nnkernels.data.notation import NUMBER, Notation

MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null"])
NUMBERLIKE = re.compile(
    r"(?:[A-Z]{3} |[A-Z]{1,2}\$)?\W*\d"
)  # also amounts, dates and numbers with units
ROW_NAMES = frozenset(["id", "index", "row", "#"])
WRITTEN_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")  # by pandas
TOTALS = re.compile(r"(grand)?totals?|sum|summe|somme|gesamt|mean|median|average")
LAST_ROWS = 4  # where totals stand
MOST_CATEGORIES = 1000
FEW_CATEGORIES = 20  # more are names, unless they repeat
FEW_UNKNOWN = 5  # test rows
NO_NUMBER = (
    "Mend it or, if the column holds dates, units or codes, name it after --ignore or "
    "--categorical."
)


def is_missing(cell: str, declared: bool = False) -> bool:
    """In a column that is `declared` categorical, Na is sodium."""
    return not cell if declared else cell.casefold() in MISSING


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether half of the values, or of the distinct ones, look so. The others are then faults."""
    present = [cell for cell in cells if not is_missing(cell)]
    return any(
        2 * sum(bool(NUMBERLIKE.match(cell)) for cell in own) >= len(own)
        for own in (present, set(present))
    )


def require_present(table: Table, name: str, declared: bool, cure: str) -> None:
    for row, cell in enumerate(table.columns[name]):
        if is_missing(cell, declared):
            raise ValueError(
                f"{table.where(name, row)}, has no value{f': {cell!r}' * bool(cell)}. {cure}"
            )


def names_rows(table: Table, name: str) -> bool:
    if name == UNNAMED or WRITTEN_INDEX.fullmatch(name):
        return True
    return simplified(name) in ROW_NAMES and len(set(table.columns[name])) == len(table.rows)


def refuse_totals(table: Table, exempt: Collection[str]) -> None:
    """A row of sums would pass for an outlier."""
    for name, cells in table.columns.items():
        for cell in () if name in exempt else cells[-LAST_ROWS:]:
            if TOTALS.fullmatch(simplified(cell).rstrip(":")) and cells.count(cell) == 1:
                raise ValueError(
                    f"{table.where(name, cells.index(cell))}, holds {cell!r}. Delete that row if "
                    "it sums up the others, or else name the column after --categorical."
                )


def numbers(table: Table, name: str, notation: Notation, cure: str) -> np.ndarray:
    """With NaN for what is missing."""
    cells = table.columns[name]
    values = {cell: notation.read(cell) for cell in dict.fromkeys(cells)}
    for cell, value in values.items():
        if math.isfinite(value) or is_missing(cell):
            continue
        place = f"{table.where(name, cells.index(cell))}, holds {cell!r}"
        if notation.is_in_doubt(cell):
            raise ValueError(
                f"{place}, whose mark may separate decimals or thousands. Name the decimal mark "
                "with the option --decimal."
            )
        if any(form.fullmatch(cell) for mark, form in NUMBER.items() if mark != notation.mark):
            raise ValueError(f"{place}, but the decimal mark is {notation.mark!r}. Mend it.")
        raise ValueError(f"{place}, which is not a plain number. {cure}")
    return np.array([values[cell] for cell in cells])


def categories(table: Table, name: str, declared: bool) -> list[str]:
    """Those of the training rows. Doubtful ones are refused, unless they are `declared`."""
    cells = table.columns[name]
    found = sorted(cell for cell in set(cells) if not is_missing(cell, declared))
    are_names = len(found) > max(FEW_CATEGORIES, len(cells) / 2) and not declared
    if are_names or len(found) > MOST_CATEGORIES:
        raise ValueError(
            f"{table.path}, column {name!r}, has {len(found):,} different texts in {len(cells):,} "
            "rows, which are too many for categories. Name it after --ignore."
        )
    spellings: dict[str, str] = {}
    for cell in () if declared else found:
        if (other := spellings.setdefault(_spelling(cell), cell)) != cell:
            raise ValueError(
                f"{table.where(name, cells.index(cell))}, holds {cell!r}, and another row "
                f"{other!r}. Spell them alike, or name the column after --categorical."
            )
    return found


def _spelling(cell: str) -> str:
    """pandas writes the code 3 as 3.0, once a column has a gap."""
    return simplified(cell).removesuffix(".0").rstrip(".")


@dataclass(frozen=True)
class Feature:
    """A column as the training rows define it: numbers with their median, or categories."""

    name: str
    kinds: list[str] | None
    declared: bool = False
    median: float = np.nan

    @classmethod
    def of(cls, table: Table, name: str, notation: Notation, declared: bool) -> Feature:
        cells = table.columns[name]
        if all(is_missing(cell, declared) for cell in cells):
            raise ValueError(
                f"{table.path}, column {name!r}, is empty, or holds formulas that were never "
                "computed. Fill it in, or name it after --ignore."
            )
        if declared or not holds_numbers(cells):
            return cls(name, categories(table, name, declared), declared)
        return cls(
            name, None, median=float(np.nanmedian(numbers(table, name, notation, NO_NUMBER)))
        )

    def encode(self, table: Table, notation: Notation, impute: bool) -> tuple[np.ndarray, int]:
        """A column for a number, or one for each category; and how many cells were filled in."""
        name = table.find(self.name)
        if not impute:
            require_present(table, name, self.declared, "Fill it in, or pass --impute.")
        if self.kinds is None:
            values = numbers(table, name, notation, NO_NUMBER)
            return np.nan_to_num(values, nan=self.median)[:, None], int(np.isnan(values).sum())
        codes = _codes(table, name, self.kinds, impute)
        return (codes[:, None] == np.arange(len(self.kinds))).astype(float), int(sum(codes < 0))


def _codes(table: Table, name: str, kinds: list[str], impute: bool) -> np.ndarray:
    """Each cell's place among `kinds`, in any spelling that fits only one, or else -1."""
    cells, spellings = table.columns[name], Counter(map(_spelling, kinds))
    exact = {kind: place for place, kind in enumerate(kinds)}
    loose = {_spelling(k): place for k, place in exact.items() if spellings[_spelling(k)] == 1}
    codes = np.array([exact.get(cell, loose.get(_spelling(cell), -1)) for cell in cells])
    new = [row for row in np.flatnonzero(codes < 0).tolist() if not is_missing(cells[row])]
    if len(new) > max(FEW_UNKNOWN if codes.max() >= 0 else 1, len(cells) / 2):
        raise ValueError(
            f"{table.path}, column {name!r}, mostly holds texts that no training row has, such as "
            f"{cells[new[0]]!r}. If they are dates or names, name the column after --ignore."
        )
    if codes[row := int(codes.argmin())] < 0 and not impute:
        raise ValueError(
            f"{table.where(name, row)}, holds {cells[row]!r}, which no training row has. "
            "Mend it, or pass --impute."
        )
    return codes
