"""Test error peaks where random features just fit the data, then settles on the kernel's.

A ridge removes the peak: Belkin et al. 2019, arXiv:1812.11118. The kernel's own learning curve
follows from its spectrum: Canatar et al. 2021, arXiv:2006.13198. Both on digits.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import stats

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "n_train": 200,
    "widths": [10, 25, 50, 100, 150, 180, 200, 220, 270, 400, 800, 2000, 8000, 32_000],
    "ridges": [1e-10, 0.1],  # at exactly 0, the GP cannot tell the least eigenvalues from rounding
    "sizes": [10, 20, 50, 100, 200, 400, 800],
    "repeats": 10,
}
QUICK = {"n_train": 50, "widths": [52, 2000], "sizes": [50], "repeats": 4}


def compute(
    *,
    seed: int,
    n_train: int,
    widths: list[int],
    ridges: list[float],
    sizes: list[int],
    repeats: int,
) -> dict[str, Any]:
    data = nk.data.digits(n_train, seed)
    x = nk.data.standardise_images(np.concatenate(data[::2]) - data.x_train.mean(0))
    y = nk.data.one_hot(np.concatenate(data[1::2]))
    net, rng = nk.architectures.mlp(1), np.random.default_rng(seed)

    def error(kernel: nk.Kernel, ridge: float, rows: np.ndarray, size: int) -> float:
        train, test = np.split(rows, [size])
        mean = nk.GP(kernel, ridge).condition(x[train], y[train]).mean(x[test])
        return float(np.mean((mean - y[test]) ** 2))

    def against_width(ridge: float) -> dict[str, Any]:
        rows, keys = np.arange(len(y)), jax.random.split(jax.random.key(seed), repeats)
        errors = [
            [
                error(nk.MonteCarloNNGP(net, width=w, draws=1, key=k), ridge, rows, n_train)
                for k in keys
            ]
            for w in nk.track(widths, len(widths), "Widths")
        ]
        return {**summarise(errors), "limit": error(nk.NNGP(net), ridge, rows, n_train)}

    def against_size(ridge: float) -> dict[str, Any]:
        orders = [rng.permutation(len(y)) for _ in range(repeats)]
        errors = [[error(nk.NNGP(net), ridge, rows, size) for rows in orders] for size in sizes]
        return {**summarise(errors), "predicted": spectrum.learning_curve(sizes, ridge)}

    spectrum = nk.KernelSpectrum(nk.NNGP(net), x, y)
    return {
        "widths": [against_width(ridge) for ridge in ridges],
        "sizes": against_size(ridges[-1]),
        "alignment": nk.alignment(nk.NNGP(net), x, y),
    }


def summarise(errors: list[list[float]]) -> dict[str, Any]:
    """Geometric means, since at the peak the error has no mean."""
    centre = stats.gmean(errors, 1)
    return {"error": centre, "stderr": centre * stats.sem(np.log(errors), 1)}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    widths, sizes, curve = settings["widths"], settings["sizes"], results["sizes"]
    fig, (descent, learning) = nk.plots.figure(2)
    for series, (ridge, row) in enumerate(zip(settings["ridges"], results["widths"], strict=True)):
        nk.plots.points(
            descent,
            widths,
            row["error"],
            row["stderr"],
            name=f"ridge {ridge:g}",
            series=series,
            joined=True,
        )
        nk.plots.theory(descent, widths, [row["limit"]] * len(widths), name="", series=-1)
    nk.plots.theory(descent, [], [], name="infinite width", series=-1)
    nk.plots.label(
        descent, "Width", "Squared test error", f"Random features, {settings['n_train']} rows"
    )

    nk.plots.points(learning, sizes, curve["error"], curve["stderr"], name="measured", series=1)
    nk.plots.theory(learning, sizes, curve["predicted"], name="from the spectrum", series=-1)
    for ax, ticks in ((descent, None), (learning, sizes)):
        nk.plots.log_axis(ax, "x", ticks)
        nk.plots.log_axis(ax, "y")
    title = f"Infinite width, ridge {settings['ridges'][-1]:g}"
    nk.plots.label(learning, "Training rows", "Squared test error", title)
    nk.plots.save(fig, out / "descent.png")


if __name__ == "__main__":
    runner.main("double_descent", compute, draw, SETTINGS, QUICK)
