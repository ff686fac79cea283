"""The cells of a text file, a workbook or a Parquet file, as they stand."""

import csv
import glob
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

lazy import duckdb
lazy import python_calamine

from nnkernels.data.notation import Number

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
SEPARATORS = "\t;|,"  # in a tie the comma comes last, since numbers may hold it
HEADER_WITHIN = 50  # rows


class Sheet(NamedTuple):
    rows: list[Any]
    first_row: int = 1  # its number, as the user's own programs show it
    separator: str = ""


def read_sheets(
    path: Path, encoding: str, as_header: Callable[[list[str]], Any]
) -> dict[str, Sheet]:
    """By their names. `as_header` scores a row, and the best header decides the separator."""
    match path.suffix.lower():
        case ".xlsx":
            return _workbook(path)
        case ".parquet":
            return {"": _parquet(path)}
        case suffix:
            separators = SEPARATORS + " " * (suffix == ".txt")
            return {"": _delimited(path, _decoded(path, encoding), separators, as_header)}


def _decoded(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
        if "\0" in text:  # as UTF-16 has, when read as anything else
            raise UnicodeError
    except UnicodeError:
        raise ValueError(
            f"{path} is not text in {encoding}. Save it as CSV UTF-8, or name each file's "
            "encoding, as in --encoding utf-8 cp1252."
        ) from None
    except LookupError:
        raise ValueError(f"There is no text encoding {encoding!r}.") from None
    return text


def _delimited(
    path: Path, text: str, separators: str, as_header: Callable[[list[str]], Any]
) -> Sheet:
    """DuckDB's reader would take decimal commas for separators, and apostrophes for quotes."""

    def rows(text: str, separator: str, strict: bool = False) -> list[list[str]]:
        options: Any = {"delimiter": separator, "skipinitialspace": True, "strict": strict}
        return [*csv.reader(io.StringIO(text), **options)]

    start = "\n".join(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN])

    def best_header(separator: str) -> Any:
        try:
            return max(map(as_header, [[], *rows(start, separator)]))
        except csv.Error:  # a wide table's whole row is too long for one cell
            return as_header([])

    separator = max(separators, key=best_header)
    try:
        found = rows(text, separator, strict=True)
    except csv.Error as error:
        raise ValueError(f"{path} has a stray quotation mark: {error}.") from None
    edges = separator, "\n"
    for number, row in enumerate(found, start=1):
        if any("\n" in cell and cell.startswith(edges) and cell.endswith(edges) for cell in row):
            raise ValueError(f"{path}, row {number}, has a quotation mark that swallows rows.")
    return Sheet(found, separator=separator)


def _workbook(path: Path) -> dict[str, Sheet]:
    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        sheets = (book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names)
        return {own.name: Sheet(own.to_python(), 1 + (own.start or [0])[0]) for own in sheets}
    except python_calamine.CalamineError as error:
        raise ValueError(f"Cannot read {path} as a workbook: {error}") from None


def _parquet(path: Path) -> Sheet:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        try:  # DuckDB would read all files that a name like data[1] matches as a pattern
            table = database.read_parquet(
                glob.escape(str(path.absolute())), hive_partitioning=False
            )
            rows = table.select("COLUMNS(*)::VARCHAR").fetchall()
        except duckdb.Error as error:
            raise ValueError(f"Cannot read {path} as Parquet: {error}") from None
        kinds = [Number if own.id in ("float", "double", "decimal") else str for own in table.types]
        body = [[c and kind(c) for c, kind in zip(row, kinds, strict=True)] for row in rows]
        return Sheet([table.columns, *body], first_row=0)
