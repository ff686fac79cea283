"""The command line's entry point."""

import sys
from pathlib import Path

from cyclopts import App

lazy from nnkernels.cli import width_limit

app = App(name="nnkernels", help="A laboratory for infinitely wide neural networks.")


@app.command
def compare(*, out: Path = Path("nnkernels-compare"), quick: bool = False) -> None:
    """Watch finite networks approach their infinite-width limit, on handwritten digits.

    Parameters
    ----------
    out
        The folder for summary.json and width-limit.png.
    quick
        Use less data and narrower networks.
    """
    width_limit.run(out, quick)


def main() -> None:
    try:
        app()
    except (OSError, MemoryError) as error:
        sys.exit(f"nnkernels: {error}")
