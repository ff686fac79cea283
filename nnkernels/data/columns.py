"""Turns a table's text into numbers and categories, or says which cell prevents that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from nnkernels.data.cells import UNNAMED, Table, listed, simplified
from nnkernels.data.notation import NUMBER, Notation

MISSING = frozenset(["", "?", "-", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null"])
# Also amounts, dates and numbers with units.
NUMBERLIKE = re.compile(r"(?:[A-Z]{3} |[A-Z]{1,2}\$)?\W*\d")
ROW_NAMES = frozenset(["id", "index", "row", "#"])
WRITTEN_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|level_0")  # by pandas
IDENTIFIER = re.compile(r".*([ _.-](?i:id)|[a-z]I[Dd])")  # sample_id, PassengerId
TOTALS = re.compile(r"(grand)?totals?|sum|summe|somme|gesamt|mean|median|average")
LAST_ROWS = 4  # where totals stand
MOST_CATEGORIES = 1000
FEW_CATEGORIES = 20  # more are names, unless they repeat
FEW_UNKNOWN = 5  # test rows
NO_NUMBER = (
    "Mend it, or empty it if it marks a gap. If the column holds dates, units or codes, name it "
    "after --ignore or --categorical."
)


class Column(NamedTuple):
    table: Table
    name: str
    notation: Notation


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
    cells = table.columns[name]
    if len(set(cells)) < len(cells):
        return False
    if IDENTIFIER.fullmatch(name):  # but Pipe ID, with fractions, is a pipe's inner diameter
        return not any(Notation(mark, mark).read(cell) % 1 > 0 for cell in cells for mark in NUMBER)
    return simplified(name) in ROW_NAMES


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
            "rows, which are too many for categories. Name it after --ignore or --id."
        )
    seen: dict[str, str] = {}
    for cell in () if declared else found:
        if (other := seen.setdefault(_spelling(cell), cell)) != cell:
            raise ValueError(
                f"{table.where(name, cells.index(cell))}, holds {cell!r}, and another row "
                f"{other!r}. Spell them alike, or name the column after --categorical."
            )
    return found


def _spelling(cell: str) -> str:
    """pandas writes the code 3 as 3.0, once a column has a gap."""
    return simplified(cell).removesuffix(".0").rstrip(".")


class Feature(NamedTuple):
    """A column as numbers: one for a quantity, or one for each of its `kinds`."""

    name: str
    kinds: list[str] | None
    values: list[np.ndarray]  # for each table
    filled: int  # cells


def feature(columns: Sequence[Column], declared: bool, impute: bool) -> Feature:
    """From the same column of each table. The first has the training rows, which define it."""
    table, name, _ = columns[0]
    if all(is_missing(cell, declared) for cell in table.columns[name]):
        raise ValueError(
            f"{table.path}, column {name!r}, is empty, or holds formulas that were never "
            "computed. Fill it in, or name it after --ignore."
        )
    for own in () if impute else columns:
        require_present(own.table, own.name, declared, "Fill it in, or pass --impute.")
    if not declared and holds_numbers(table.columns[name]):
        sets = [numbers(*own, NO_NUMBER) for own in columns]
        values = [np.nan_to_num(own, nan=np.nanmedian(sets[0]))[:, None] for own in sets]
        return Feature(name, None, values, int(np.isnan(np.concatenate(sets)).sum()))
    kinds = categories(table, name, declared)
    sets = [_codes(own.table, own.name, kinds, declared, impute) for own in columns]
    values = [(codes[:, None] == np.arange(len(kinds))).astype(float) for codes in sets]
    return Feature(name, kinds, values, int(np.sum(np.concatenate(sets) < 0)))


def _codes(table: Table, name: str, kinds: list[str], declared: bool, impute: bool) -> np.ndarray:
    """Each cell's place among `kinds`, in any spelling that fits only one, or else -1."""
    cells, counts = table.columns[name], Counter(map(_spelling, kinds))
    exact = {kind: place for place, kind in enumerate(kinds)}
    loose = {_spelling(k): place for k, place in exact.items() if counts[_spelling(k)] == 1}
    places = {cell: loose.get(_spelling(cell), -1) for cell in set(cells) - set(exact)} | exact
    codes = np.array([places[cell] for cell in cells])
    new = [cell for cell in cells if places[cell] < 0 and not is_missing(cell, declared)]
    if len(new) > max(FEW_UNKNOWN if codes.max() >= 0 else 1, len(cells) / 2):
        raise ValueError(
            f"{table.path}, column {name!r}, mostly holds texts that no training row has, such as "
            f"{new[0]!r}, where training has {listed(kinds, 3)}. Spell them alike or, if they are "
            "dates or names, name the column after --ignore."
        )
    if codes[row := int(codes.argmin())] < 0 and not impute:
        raise ValueError(
            f"{table.where(name, row)}, holds {cells[row]!r}, which no training row has. "
            "Mend it, or pass --impute."
        )
    return codes
