"""The command line's entry point."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

import nnkernels as nk
lazy from nnkernels.cli import demo
lazy from nnkernels.cli.gram import inputs, network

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


@app.command
def gram(
    x: Path,
    /,
    *,
    out: Path,
    net: str = "mlp",
    depth: int | None = None,
    kernel: Literal["nngp", "ntk"] = "nngp",
    dtype: Literal["float32", "float64"] = "float64",
    against: Path | None = None,
    scheduler: str | None = None,
) -> None:
    """Store a network's kernel matrix, or finish one that was interrupted.

    Parameters
    ----------
    x
        A .npy file with a row for each example. Images are (n, height, width, channels).
    out
        The folder for the matrix, a Zarr array.
    net
        mlp, cnn, cnn-pooled, resnet, myrtle5, myrtle7, myrtle10, or FILE.py:NAME for a network
        that a Python file defines.
    depth
        The hidden layers of mlp and cnn, or the blocks in each group of resnet. By default 3.
    kernel
        Which of the network's two kernels.
    dtype
        The precision.
    against
        A second .npy file, for the columns. By default they are x too.
    scheduler
        The address of a Dask scheduler, whose workers then compute the tiles.
    """
    function = {"nngp": nk.NNGP, "ntk": nk.NTK}[kernel](network(net, depth), dtype=dtype)
    matrix = nk.gram(function, inputs(x), against and inputs(against), out=out, client=scheduler)
    print(f"{out} holds the {matrix.shape[0]:,} x {matrix.shape[1]:,} {kernel.upper()} matrix.")


def main() -> None:
    try:
        app()
    except (OSError, MemoryError, ValueError, ArithmeticError, ModuleNotFoundError) as error:
        sys.exit(f"nnkernels: {error}")
