"""The command line's entry point."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

lazy from nnkernels.cli import demo

app = App(name="nnkernels", help="A laboratory for infinitely wide neural networks.")


type Method = Literal["NNGP", "NTK", "GP", "ensemble", "deep-kernel", "neural-process", "retrieval"]
USUAL: tuple[Method, ...] = ("NNGP", "NTK", "GP", "ensemble", "retrieval")


@app.command
def compare(
    *,
    out: Path = Path("nnkernels-compare"),
    quick: bool = False,
    methods: Annotated[tuple[Method, ...], Parameter(consume_multiple=True, negative=())] = USUAL,
) -> None:
    """Set infinite networks beside finite ones and other methods, on handwritten digits.

    Parameters
    ----------
    out
        The folder for summary.json, width-limit.png and methods.png.
    quick
        Use less data and narrower networks.
    methods
        Those to compare.
    """
    demo.run(out, quick, methods)


def main() -> None:
    try:
        app()
    except (OSError, MemoryError) as error:
        sys.exit(f"nnkernels: {error}")
