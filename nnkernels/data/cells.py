"""A user's table as text, from the row that names its columns down."""

import glob
import re
import tempfile
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

lazy import duckdb
lazy import python_calamine

from nnkernels.memory import require_memory

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
HEADER_WITHIN = 50  # rows
UNNAMED = "Unnamed: 0"  # a first column without a name, as pandas and R write their row names
INVISIBLE = re.compile("[\0\u200b\ufeff]")
BYTES_PER_BYTE = 30  # Python's strings, beside the file's size


class Table(NamedTuple):
    """`columns` maps each name to its cells, without the spaces around them."""

    path: Path
    columns: dict[str, tuple[str, ...]]

    @property
    def is_typed(self) -> bool:
        """Whether the file holds numbers as such, so that no person has spelled them."""
        return self.path.suffix.lower() in (".parquet", ".xlsx")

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
    header, *body = _from_header(path, wanted)
    if not body:
        raise ValueError(f"{path} has no rows below its header.")

    columns: dict[str, tuple[str, ...]] = {}
    taken: set[str] = set()
    for number, (name, *own) in enumerate(zip(header, *body, strict=True), start=1):
        if number == 1 and not name and len(set(own)) == len(own) and all(own):
            name = UNNAMED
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


def _from_header(path: Path, wanted: Collection[str]) -> list[tuple[str, ...]]:
    """Of the one sheet that has the header."""
    keys, sheets, starts = set(map(simplified, wanted)), {}, {}
    for name, given in _sheets(path).items():
        if rows := [row for own in given if any(row := tuple(map(_text, own)))]:
            matches = [len(keys.intersection(map(simplified, r))) for r in rows[:HEADER_WITHIN]]
            sheets[name], starts[name] = rows, (max(matches), matches.index(max(matches)))
    if not sheets:
        raise ValueError(f"{path} is empty.")
    if not (most := max(starts.values())[0]):
        raise ValueError(
            f"No row of {path} names a column {listed(wanted, 3)}. It starts with "
            f"{listed(next(iter(sheets.values()))[0])}. Check the names, and that all rows have "
            "one separator."
        )
    first, *others = named = [name for name in sheets if starts[name][0] == most]
    if others:
        raise ValueError(
            f"The sheets {listed(named)} of {path} all name {listed(wanted, 3)}. Save the one that "
            "you mean as a file of its own."
        )
    return sheets[first][starts[first][1] :]


def _sheets(path: Path) -> dict[str, list[Any]]:
    """A file that is no workbook has one."""
    try:
        if path.suffix.lower() == ".xlsx":
            book = python_calamine.CalamineWorkbook.from_path(path)
            return {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python()
                for name in book.sheet_names
            }
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            return {"": (_parquet if path.suffix.lower() == ".parquet" else _csv)(database, path)}
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not in UTF-8. Save it as CSV UTF-8, or as .xlsx.") from None
    except (duckdb.Error, python_calamine.CalamineError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise ValueError(f"Cannot read {path} as a table: {cause}") from None


def _parquet(database: Any, path: Path) -> list[Any]:
    # DuckDB would otherwise read all files that a name like data[1] matches as a pattern.
    table = database.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)
    return [table.columns, *table.select("COLUMNS(*)::VARCHAR").fetchall()]


def _csv(database: Any, path: Path) -> list[Any]:
    """By way of a copy, since DuckDB takes only one kind of line end in a file."""
    options = {"null_padding": True, "parallel": False, "comment": "", "hive_partitioning": False}
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "table.csv")).write_bytes(path.read_text("utf-8-sig").encode())
        table = database.read_csv(copy, header=False, all_varchar=True, sample_size=-1, **options)
        return table.fetchall()


def _text(cell: Any) -> str:
    """A workbook has only floats, so the label 3 comes as 3.0."""
    text = "" if cell is None else unicodedata.normalize("NFC", INVISIBLE.sub("", str(cell)))
    text = " ".join(text.split())
    return text.removesuffix(".0") if isinstance(cell, float) else text
