"""`nnkernels compare`: infinite networks beside finite ones and other methods, on digits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from sklearn.model_selection import StratifiedShuffleSplit

import nnkernels as nk
from nnkernels.cli import width_limit

SETTINGS = width_limit.SETTINGS | {"splits": 3}
QUICK = width_limit.QUICK | {"splits": 2}


def run(out: Path, quick: bool, methods: Sequence[str]) -> None:
    settings = (SETTINGS | QUICK if quick else SETTINGS) | {"methods": methods}
    summary = nk.summaries.record(compute, settings, out)
    comparison = nk.Comparison(**summary["results"]["comparison"])
    width_limit.draw(summary, out)
    nk.plots.save(comparison.plot("Digits"), out / "methods.png")
    console = Console(markup=False, highlight=False)
    console.print(width_limit.table(summary))
    slopes = ", ".join(f"{k} {v:.2f}" for k, v in summary["results"]["slopes"].items())
    console.print(f"Slopes against width, where theory gives -0.5: {slopes}.")
    console.print("\nEach method, tuned on as many training digits:", comparison.table())
    console.print(f"Wrote summary.json, width-limit.png and methods.png to {out}.", soft_wrap=True)


def compute(*, methods: Sequence[str], splits: int, **settings: Any) -> dict[str, Any]:
    n_train, seed = settings["n_train"], settings["seed"]
    data = nk.data.digits(n_train, seed)
    splitter = StratifiedShuffleSplit(splits, train_size=n_train, random_state=seed)
    x, y = np.r_[data.x_train, data.x_test], np.r_[data.y_train, data.y_test]
    comparison = nk.compare(x, y, methods, splits=splitter, seed=seed)
    return width_limit.compute(**settings) | {"comparison": vars(comparison)}
