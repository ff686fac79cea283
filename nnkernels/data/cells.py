"""A user's table as text, from the row that names its columns down."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnkernels.data.notation import NUMBER, WHOLE, Number
from nnkernels.data.sheets import HEADER_WITHIN, Sheet, read_sheets
from nnkernels.memory import require_memory

UNNAMED = "the first column"  # if it has no name, as pandas and R write their row names
TIDIED = str.maketrans({"\u200b": None, "\ufeff": None, "\N{MINUS SIGN}": "-"})
BYTES_PER_BYTE = 30  # Python's strings, beside the file's size


class Table(NamedTuple):
    """`columns` maps each name to its cells, and `rows` gives those their numbers in the file."""

    path: Path
    columns: dict[str, tuple[str, ...]]
    rows: list[int]
    separator: str

    @property
    def empty_rows(self) -> int:
        """Those that were left out from between the others."""
        return self.rows[-1] - self.rows[0] + 1 - len(self.rows)

    def find(
        self, names: Collection[str], strict: Collection[str] = (), cure: str = ""
    ) -> list[str]:
        """The columns' own spellings. A name that is among the `strict` ones must be exact."""
        alike = spellings(self.columns)
        found = []
        for name in names:
            fitting = [name] if name in self.columns else alike[simplified(name)]
            if not fitting or (name in strict and fitting != [name]):
                raise ValueError(
                    f"{self.path} has no column {name!r}. It has {listed(self.columns)}.{cure}"
                )
            if len(fitting) > 1:
                raise ValueError(f"In {self.path}, {name!r} may be any of {listed(fitting)}.")
            found += fitting
        return found

    def where(self, name: str, row: int) -> str:
        return f"{self.path}, row {self.rows[row]}, column {name!r}"


def simplified(name: str) -> str:
    """Without what people vary in typing the same name. NumPy puts # before a header."""
    name = "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return name.removeprefix("#") or name


def spellings(names: Iterable[str]) -> defaultdict[str, list[str]]:
    """The names, by what they are once `simplified`."""
    found = defaultdict(list)
    for name in names:
        found[simplified(name)].append(name)
    return found


def listed(names: Collection[str], most: int = 12) -> str:
    return ", ".join(map(repr, [*names][:most])) + ", ..." * (len(names) > most)


def read_table(path: Path, wanted: Collection[str], sheet: str | None, encoding: str) -> Table:
    """The header is the first row that names most of `wanted`. Rows with no value are left out."""
    require_memory(BYTES_PER_BYTE * path.stat().st_size, f"Reading {path}", "Save it as .npz.")
    found = _from_header(path, wanted, sheet, encoding)
    header, *rest = ([*map(_tidied, row)] for row in found.rows)
    body = {number: row for number, row in enumerate(rest, found.first_row + 1) if any(row)}
    if not body:
        raise ValueError(f"{path} has no rows below its header.")

    if found.separator == " ":
        header = _between_spaces(path, header, body)
    if len(header) > 1 and all(len(row) == 1 for row in body.values()):
        raise ValueError(f"The rows of {path} lack its header's separator, {found.separator!r}.")
    header[0] = _first_name(path, header, [*body.values()])

    table = Table(path, {}, [*body], found.separator)
    columns = itertools.zip_longest(header, *body.values(), fillvalue="")
    for number, (name, *own) in enumerate(columns, start=1):
        if not name and any(own):
            raise ValueError(
                f"{path}, row {table.rows[[*map(bool, own)].index(True)]}, has a value in column "
                f"{number}, which has no name. Name or delete it, or mend that row."
            )
        if name in table.columns:
            raise ValueError(f"{path} has two columns named {name!r}.")
        if name:
            table.columns[name] = tuple(own)
    return table


def _between_spaces(path: Path, header: list[str], body: dict[int, list[str]]) -> list[str]:
    """The names, without NumPy's #. Every row must be full, since a gap would shift its cells."""
    names = [*filter(None, header[header[0] == "#" :])]
    for number, row in body.items():
        if (width := sum(map(bool, row))) != len(names):
            raise ValueError(
                f"{path}, row {number}, has {width} values, but the header seems to be "
                f"{listed(names)}. Mend that, or save the table with commas or tabs."
            )
    return names


def _first_name(path: Path, header: list[str], rows: list[list[str]]) -> str:
    """pandas and R write row names under no name."""
    cells = [row[0] for row in rows]
    distinct, whole = len(set(cells)) == len(cells), all(map(WHOLE.fullmatch, cells))
    if distinct and whole and all(len(row) > len(header) for row in rows):
        raise ValueError(
            f"Every row of {path} has more cells than its header. If they start with row names, "
            "as from R's write.table, give the header a first cell too."
        )
    return header[0] or (UNNAMED if all(cells) and (distinct or whole) else "")


def _from_header(path: Path, wanted: Collection[str], chosen: str | None, encoding: str) -> Sheet:
    """The one sheet that has the header, without the rows above that."""
    keys = set(map(simplified, wanted))

    def as_header(row: Sequence[Any]) -> tuple[int, bool]:
        """A title may be the target's name too, but stands alone."""
        names = [simplified(text) for text in map(_tidied, row) if text]
        return len(keys.intersection(names)), len(names) > 1

    sheets = read_sheets(path, encoding, as_header)
    sheets = {name: own for name, own in sheets.items() if any(map(any, own.rows))}
    if not sheets:
        raise ValueError(f"{path} is empty.")
    if chosen is not None and path.suffix.lower() == ".xlsx":
        if not (named := spellings(sheets)[simplified(chosen)]):
            raise ValueError(f"{path} has no sheet {chosen!r}. It has {listed(sheets)}.")
        sheets = {name: sheets[name] for name in named}
    scores = {n: [*map(as_header, own.rows[:HEADER_WITHIN])] for n, own in sheets.items()}
    best = max(map(max, scores.values()))
    name, *others = fitting = [name for name in sheets if best in scores[name]]
    sheet, top = sheets[name], scores[name].index(best)
    if not best[0]:
        seeming = [*map(_tidied, sheet.rows[top])]
        if all(NUMBER["."].fullmatch(cell) for cell in seeming):
            raise ValueError(f"{path} has no header. Name its columns, or save it as .npy.")
        raise ValueError(
            f"No row of {path} names a column {listed(wanted, 3)}. Its header seems to be "
            f"{listed(seeming)}."
        )
    if others:
        raise ValueError(
            f"The sheets {listed(fitting)} of {path} all name {listed(wanted, 3)}. Choose one "
            "with --sheet."
        )
    return sheet._replace(rows=sheet.rows[top:], first_row=sheet.first_row + top)


def _tidied(cell: Any) -> str:
    if isinstance(cell, float | Number):  # a workbook has only floats, so the label 3 comes as 3.0
        return Number(str(cell).removesuffix(".0"))
    if not (text := "" if cell is None else str(cell)).isascii():
        text = unicodedata.normalize("NFC", text.translate(TIDIED))
    return " ".join(text.split())
