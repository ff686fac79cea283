"""Every built-in method of `nk.compare`, with its defaults, on two image sets and four tables.

The sets are cut into five folds. MNIST instead gives disjoint training sets of 1,000 images, each
of which is tested on its own part of the test set.
"""

from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "sets": ["digits", "mnist", "boston", "concrete", "energy", "wine"],
    "methods": list(nk.methods.BY_NAME),
    "splits": 5,
    "rows": None,
}
QUICK = {"sets": ["digits"], "methods": ["GP", "retrieval"], "splits": 2, "rows": 300}
MNIST_ROWS = 1000
TITLES = {"mnist": "MNIST 1k"}


def compute(
    *, seed: int, sets: list[str], methods: list[str], splits: int, rows: Any
) -> dict[str, Any]:
    results = {}
    for name in sets:
        x, y, folds = load(name, splits, seed)
        comparison = nk.compare(x[:rows], y[:rows], methods, splits=folds, seed=seed)
        print(name, comparison, sep="\n", flush=True)
        results[name] = vars(comparison)
    return results


def load(name: str, splits: int, seed: int) -> tuple[np.ndarray, np.ndarray, Any]:
    if name not in ("digits", "mnist"):
        return *nk.data.uci(name), splits
    data = nk.data.digits(1000, seed) if name == "digits" else nk.data.mnist()
    x, y = np.r_[data.x_train, data.x_test], np.r_[data.y_train, data.y_test]
    if name == "digits":
        return x, y, splits
    train = np.arange(splits * MNIST_ROWS).reshape(splits, -1)
    tests = [np.arange(len(data.y_train) + first, len(y), splits) for first in range(splits)]
    return x, y, list(zip(train, tests, strict=True))


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results = summary["results"]
    fig, panels = nk.plots.figure(4, len(results))
    for row, (name, stored) in enumerate(results.items()):
        comparison, own = nk.Comparison(**stored), panels[4 * row :]
        for ax, score in zip(own, comparison.titles, strict=False):
            comparison.draw(ax, score, TITLES.get(name, name.capitalize()) if ax is own[0] else "")
    nk.plots.save(fig, out / "leaderboard.png")


if __name__ == "__main__":
    runner.main("leaderboard", compute, draw, SETTINGS, QUICK)
