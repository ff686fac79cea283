"""The command line's entry point."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

import nnkernels as nk
from nnkernels.data.own import Reading
lazy from nnkernels.cli import demo, own_data
lazy from nnkernels.cli.arguments import NETWORK_KERNELS, inputs, network, tunable_kernel

app = App(name="nnkernels", help="A laboratory for infinitely wide neural networks.")


type Method = Literal["NNGP", "NTK", "GP", "ensemble", "deep-kernel", "neural-process", "retrieval"]
USUAL: tuple[Method, ...] = ("NNGP", "NTK", "GP", "ensemble", "retrieval")


ReadingOptions = Annotated[Reading, Parameter(name="*", consume_multiple=True, negative=())]
AS_FOUND = Reading()


@app.command
def predict(
    train: Path,
    test: Path,
    /,
    *,
    target: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: Path,
    kernel: Literal["nngp", "ntk", "rbf", "matern"] = "nngp",
    net: str = "mlp",
    depth: int | None = None,
    exact: bool = False,
    how: ReadingOptions = AS_FOUND,
) -> None:
    """Tune an infinite network on one file, and predict the rows of another.

    Parameters
    ----------
    train
        A table (.csv, .tsv, .parquet, .xlsx) or arrays (.npy, .npz) with the target.
    test
        The rows to predict. A table's columns are matched by name.
    target
        The column to predict. For .npz it is an array's name, and for .npy a column's number.
    out
        The CSV file to write, with a row for each test row.
    kernel
        One of the network's two kernels, or a classical one.
    net
        The network, as in `gram`.
    depth
        Its depth, as in `gram`.
    exact
        Solve exactly above 10,000 rows too, which takes longer.
    """
    own_data.predict(train, test, target, out, how, tunable_kernel(kernel, net, depth), exact)


@app.command
def compare(
    data: str | None = None,
    /,
    *,
    target: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    out: Path = Path("nnkernels-compare"),
    quick: bool = False,
    methods: Annotated[tuple[Method, ...], Parameter(consume_multiple=True, negative=())] = USUAL,
    how: ReadingOptions = AS_FOUND,
) -> None:
    """Set infinite networks beside finite ones and other methods.

    Parameters
    ----------
    data
        A file as in `predict`, or a built-in set such as concrete. Without it, a demonstration
        runs on handwritten digits.
    target
        The file's column to predict.
    out
        The folder for summary.json and the figures.
    quick
        Use two folds in place of five or, in the demonstration, less data and narrower networks.
    methods
        Those to compare.
    """
    if data is not None:
        own_data.compare(data, target, out, how, methods, 2 if quick else 5)
    elif target is not None or how != AS_FOUND:
        raise ValueError("Name the file to read, as in: nnkernels compare FILE --target COLUMN")
    else:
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
    function = NETWORK_KERNELS[kernel](network(net, depth), dtype=dtype)
    matrix = nk.gram(function, inputs(x), against and inputs(against), out=out, client=scheduler)
    print(f"{out} holds the {matrix.shape[0]:,} x {matrix.shape[1]:,} {kernel.upper()} matrix.")


def main() -> None:
    try:
        app()
    except (OSError, MemoryError, ValueError, ArithmeticError, ModuleNotFoundError) as error:
        sys.exit(f"nnkernels: {' '.join(str(error).splitlines())}")
