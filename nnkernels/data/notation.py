"""How a table writes its numbers. 1.840 is below two in London, and near two thousand in Berlin."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

type Cells = Sequence[str]

GROUP_MARKS = {".": ", '’", ",": ". '’"}  # that may stand between thousands, by the decimal mark
NUMBER = {
    mark: re.compile(
        rf"[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?P<between>[{groups}])\d{{3}}((?P=between)\d{{3}})*([{mark}]\d*)?)",
        re.ASCII,
    )
    for mark, groups in GROUP_MARKS.items()
}
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
WHOLE = re.compile(r"[-+]?\d+", re.ASCII)


class Number(str):
    """A cell that its file holds as a number, so that no notation applies."""


class Notation(NamedTuple):
    """The decimal `mark`, and the marks whose meaning is `settled` even in a cell like 1.840."""

    mark: str
    settled: str

    def is_in_doubt(self, cell: str) -> bool:
        found = _ambiguous(cell)
        return found is not None and found[1] not in self.settled

    def read(self, cell: str) -> float:
        """NaN unless it is surely a number."""
        if isinstance(cell, Number):
            return float(cell)
        if not (found := NUMBER[self.mark].fullmatch(cell)) or self.is_in_doubt(cell):
            return math.nan
        return float(cell.replace(found["between"] or "", "").replace(self.mark, "."))


def notations(files: Sequence[Mapping[str, Cells]], separators: Sequence[str]) -> list[Notation]:
    """For each file's columns: the one that they show, or another file's, or the decimal point."""
    shown = [_shown_by(*column for column in file.values()) for file in files]
    agreed = next(filter(None, shown), None)

    def presumed(file: Mapping[str, Cells], separator: str) -> Notation:
        mark, evidence = (agreed, [file]) if agreed else (".", files)
        columns = ([*own.get(name, ()) for own in evidence] for name in files[0])
        # Semicolons go with decimal commas, so a point among them may well separate thousands.
        doubtful = (separator, mark) == (";", ".") or any(map(_may_be_thousands, columns))
        return Notation(mark, "" if doubtful else mark)

    return [
        Notation(mark, mark) if mark else presumed(file, separator)
        for mark, file, separator in zip(shown, files, separators, strict=True)
    ]


def _shown_by(cells: Iterable[str]) -> str | None:
    """The decimal mark of most of the cells that can be read in only one way, if there are any."""
    spelled = {cell for cell in cells if not isinstance(cell, Number)}
    readings = ([mark for mark, form in NUMBER.items() if form.fullmatch(c)] for c in spelled)
    votes = Counter(marks[0] for marks in readings if len(marks) == 1)
    return max(NUMBER, key=votes.__getitem__) if votes else None


def _may_be_thousands(cells: Cells) -> bool:
    """As 1.840 may be beside 980."""
    return any(map(WHOLE.fullmatch, cells)) and any(map(_ambiguous, cells))


def _ambiguous(cell: str) -> re.Match | None:
    return None if isinstance(cell, Number) else AMBIGUOUS.fullmatch(cell)
