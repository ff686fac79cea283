"""What the benchmarks' commands share: the choice of parts, and Markdown tables."""

import sys
from collections.abc import Iterable, Sequence

type Row = tuple[str, ...]


def chosen(names: Sequence[str], choices: Sequence[str]) -> Sequence[str]:
    """Those named on the command line, or else all."""
    if unknown := set(names) - set(choices):
        sys.exit(f"Unknown: {'; '.join(unknown)}. Choose from {'; '.join(choices)}.")
    return names or choices


def duration(seconds: float) -> str:
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((pair for pair in units if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"


def judged(text: str, met: bool) -> str:
    return text if met else f"{text} (missed)"


def print_table(header: Row, rows: Iterable[Row]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
