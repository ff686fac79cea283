"""A user's table as text, from the row that names its columns down."""

import glob
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

lazy import duckdb
lazy import python_calamine

from nnkernels.memory import require_memory

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
HEADER_WITHIN = 50  # rows
BYTES_PER_BYTE = 30  # Python's strings, beside the file's size


class Table(NamedTuple):
    """`columns` maps each name to its cells, without the spaces around them."""

    path: Path
    columns: dict[str, tuple[str, ...]]

    def find(self, name: str) -> str:
        """The column's own spelling."""
        for own in self.columns:
            if simplified(own) == simplified(name):
                return own
        raise ValueError(f"{self.path} has no column {name!r}. It has {listed(self.columns)}.")

    def where(self, name: str, row: int) -> str:
        return f"{self.path}, row {row + 1} below the header, column {name!r}"


def simplified(name: str) -> str:
    """Without what people vary in typing the same name."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def listed(names: Collection[str], most: int = 12) -> str:
    return ", ".join(map(repr, [*names][:most])) + ", ..." * (len(names) > most)


def read_table(path: Path, wanted: Collection[str]) -> Table:
    """The header is the first row that names most of `wanted`. Rows with no value are left out."""
    require_memory(BYTES_PER_BYTE * path.stat().st_size, f"Reading {path}", "Save it as .npz.")
    cells = (tuple(map(_text, row)) for row in _rows(path))
    if not (rows := [row for row in cells if any(row)]):
        raise ValueError(f"{path} is empty.")
    keys = set(map(simplified, wanted))
    matches = [len(keys.intersection(map(simplified, row))) for row in rows[:HEADER_WITHIN]]
    if not max(matches):
        raise ValueError(
            f"No row of {path} names a column {listed(wanted, 3)}. It starts with "
            f"{listed(rows[0])}. Check the names, and that all rows have one separator."
        )
    header, *body = rows[matches.index(max(matches)) :]
    if not body:
        raise ValueError(f"{path} has no rows below its header.")
    columns: dict[str, tuple[str, ...]] = {}
    taken: set[str] = set()
    for number, (name, *own) in enumerate(zip(header, *body, strict=True), start=1):
        if not name and any(own):
            raise ValueError(
                f"{path}, row {[*map(bool, own)].index(True) + 1} below the header, has a value in "
                f"column {number}, which has no name. Name or delete it, or mend that row."
            )
        if simplified(name) in taken:
            raise ValueError(f"{path} has two columns named {name!r}.")
        if name:
            columns[name] = tuple(own)
            taken.add(simplified(name))
    return Table(path, columns)


def _rows(path: Path) -> list[Any]:
    if (suffix := path.suffix.lower()) == ".xlsx":
        return _sheet(path)
    # DuckDB would otherwise read all files that a name like data[1].csv matches as a pattern.
    name = glob.escape(str(path.absolute()))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        try:
            if suffix == ".parquet":
                table = database.read_parquet(name, hive_partitioning=False)
                return [table.columns, *table.select("COLUMNS(*)::VARCHAR").fetchall()]
            options: dict[str, Any] = {"null_padding": True, "parallel": False, "comment": ""}
            return database.read_csv(
                name,
                header=False,
                all_varchar=True,
                sample_size=-1,
                hive_partitioning=False,
                **options,
            ).fetchall()
        except duckdb.Error as error:
            cause = " ".join(str(error).split("\n\n")[0].split())[:300]
            raise ValueError(
                f"Cannot read {path} as a table in UTF-8 with one kind of line end: {cause}"
            ) from None


def _sheet(path: Path) -> list[Any]:
    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise ValueError(f"Cannot read {path} as a workbook: {error}") from None
    if len(filled := [name for name, rows in sheets.items() if rows]) > 1:
        raise ValueError(f"{path} has the sheets {listed(filled)}. Save the table's sheet alone.")
    return sheets[filled[0]] if filled else []


def _text(cell: Any) -> str:
    """A workbook has only floats, so the label 3 comes as 3.0."""
    text = "" if cell is None else unicodedata.normalize("NFC", str(cell)).strip()
    return text.removesuffix(".0") if isinstance(cell, float) else text
