"""How a table writes its numbers. 1.840 is below two in London, and near two thousand in Berlin."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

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


class Notation(NamedTuple):
    """The decimal `mark`, and the marks whose meaning is `settled` even in a cell like 1.840."""

    mark: str
    settled: str

    def is_in_doubt(self, cell: str) -> bool:
        found = AMBIGUOUS.fullmatch(cell)
        return found is not None and found[1] not in self.settled

    def read(self, cell: str) -> float:
        """NaN unless it is surely a number."""
        if not NUMBER[self.mark].fullmatch(cell) or self.is_in_doubt(cell):
            return math.nan
        return float(re.sub(f"[{GROUP_MARKS[self.mark]}]", "", cell).replace(self.mark, "."))


def shown_by(cells: Iterable[str]) -> Notation | None:
    """The decimal mark of most of the cells that can be read in only one way, if there are any."""
    readings = ([mark for mark, form in NUMBER.items() if form.fullmatch(c)] for c in set(cells))
    votes = Counter(marks[0] for marks in readings if len(marks) == 1)
    return Notation(mark := max(NUMBER, key=votes.__getitem__), mark) if votes else None


def presumed(columns: Iterable[Collection[str]]) -> Notation:
    """If no cell shows the mark it is the point, unless a column has both 980 and 1.840."""
    mixed = any(
        any(map(WHOLE.fullmatch, cells)) and any(map(AMBIGUOUS.fullmatch, cells))
        for cells in columns
    )
    return Notation(".", "" if mixed else ".")
