"""`nnkernels predict` and `nnkernels compare FILE`: a researcher's own data."""

import csv
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

import nnkernels as nk
from nnkernels.atomic import replacing
from nnkernels.data.cells import simplified
from nnkernels.data.notation import NUMBER
from nnkernels.data.own import Examples, Reading, read_examples
from nnkernels.data.tables import DKL, UCI
from nnkernels.estimates import channel_mean_and_scale, mean_and_scale
from nnkernels.plots.style import drawable

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
RESULTS = ("mean", "std", "label")
BUILT_IN = (*UCI, *DKL, "digits")


def predict(
    train: Path, test: Path, target: str, out: Path, how: Reading, kernel: nk.Kernel, exact: bool
) -> None:
    if out.exists() and any(path.exists() and out.samefile(path) for path in (train, test)):
        raise ValueError(f"--out is the input {out}. Choose another file.")
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise ValueError(f"--out must be a file that ends in .csv, not {out}.")
    if clashes := [name for name in how.id if simplified(name) in RESULTS]:
        raise ValueError(f"The output has a column {clashes[0]!r} of its own. Rename yours.")
    with replacing(out) as draft:
        print(f"Read {(data := read_examples(train, test, target, how))}", flush=True)
        ids = [[*map(_as_text, [name, *cells])] for name, cells in data.ids.items()]
        rows = zip(_predictions(data, kernel, exact), *ids, strict=True)
        with draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([*names, *found] for found, *names in rows)
    print(f"Wrote {out}.")


def _predictions(data: Examples, kernel: nk.Kernel, exact: bool) -> Iterable[Sequence[Any]]:
    centre, scale = channel_mean_and_scale(data.x)
    x, x_test = ((own - centre) / scale for own in (data.x, data.x_test))
    centre, scale = mean_and_scale(data.y)
    y = data.y if data.classes else (data.y - centre) / scale
    with warnings.catch_warnings(action="ignore", category=nk.NotConverged):
        posterior = nk.methods.tuned_posterior(x, y, 0, kernel, exact)
    gp = posterior.prior
    solver = posterior.solution.method or f"VFE with {nk.methods.INDUCING:,} inducing points"
    stopped = "" if gp.fit_result.converged else ", which stopped before it converged"
    tuned = min(len(y), nk.methods.FITTED_ROWS)
    print(
        f"Tuned {type(kernel).__name__} on {tuned:,} rows{stopped}. Solver: {solver}.", flush=True
    )
    found = nk.methods.gp_predictions(posterior, y, x_test)
    if data.classes is None:
        mean, var = map(np.asarray, found)
        return [("mean", "std"), *zip(centre + scale * mean, scale * np.sqrt(var), strict=True)]
    labels = [*map(_as_text, data.classes)]
    header = ("label", *(f"p({name})" for name in data.classes))
    return [header, *((labels[chances.argmax()], *chances) for chances in found)]


def _as_text(label: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * (label.startswith(FORMULA_STARTS) and not NUMBER["."].fullmatch(label)) + label


def compare(
    source: str, target: str | None, out: Path, how: Reading, methods: Sequence[str], splits: int
) -> None:
    data = _examples(source, target, how)
    print(f"Read {data}", flush=True)
    y = data.y if data.classes is None else np.array(data.classes)[data.y]

    def compute(methods: Sequence[str], splits: int, **_: Any) -> dict[str, Any]:
        return {"comparison": vars(nk.compare(data.x, y, methods, splits=splits))}

    settings = {"data": source, "target": target, "methods": methods, "splits": splits}
    summary = nk.summaries.record(compute, settings | vars(how), out)
    comparison = nk.Comparison(**summary["results"]["comparison"])
    nk.plots.save(comparison.plot(drawable(Path(source).name)), out / "methods.png")
    Console(markup=False, highlight=False).print(comparison.table())
    print(f"Wrote summary.json and methods.png to {out}.")


def _examples(source: str, target: str | None, how: Reading) -> Examples:
    if (name := source.lower()) not in BUILT_IN:
        if not Path(source).exists():
            raise FileNotFoundError(f"{source} is no file, nor one of {', '.join(BUILT_IN)}.")
        if target is None:
            raise ValueError("Name the column to predict with --target.")
        return read_examples(Path(source), None, target, how)
    if target is not None or how != Reading():
        raise ValueError(f"{name} is built in, and takes no options for reading a file.")
    if name == "digits":
        x, y, x_test, y_test = nk.data.digits()
        classes = [*map(str, range(10))]
        return Examples(np.r_[x, x_test], np.r_[y, y_test], classes, None, "images of 8 x 8")
    x, y = (nk.data.uci(name) if name in UCI else nk.data.uci_dkl(name))[:2]
    return Examples(x, y, None, None, f"{x.shape[1]} numeric features")
