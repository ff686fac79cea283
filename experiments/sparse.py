"""Accuracy against time for each solver, on 41,157 protein structures.

One fit by SVI sets the hyperparameters for all, which favours the inducing-point methods. A time is
that of conditioning and predicting the mean, with any compilation. SVI's also counts moving its
points. KISS takes at most three features, so it gets those with the shortest length-scales.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "rows": None,
    "steps": 1000,
    "tuned_with": 256,
    "budgets": {
        "Cholesky": [1000, 4000, 16000],
        "CG": [4000, 16000, 41157],
        "VFE": [64, 256, 1024, 2048],
        "FITC": [64, 256, 1024, 2048],
        "SVI": [64, 256],
        "KISS": [6, 10, 16],
    },
}
QUICK = {"rows": 1000, "steps": 400, "tuned_with": 32, "budgets": {"Cholesky": [900], "VFE": [32]}}
BUDGETS = {"Cholesky": "rows", "CG": "rows", "KISS": "nodes an axis, on 3 features"}
CG_TOLERANCE = 1e-3


def compute(
    *, seed: int, rows: Any, steps: int, tuned_with: int, budgets: dict[str, list[int]]
) -> dict[str, Any]:
    x, y = nk.data.uci("protein")
    order = np.random.default_rng(seed).permutation(len(y))[:rows]
    train, test = np.split(order, [round(0.9 * len(order))])
    x, y_std = (x - x[train].mean(0)) / x[train].std(0), y[train].std()
    y = (y - y[train].mean()) / y_std
    start = nk.GP(nk.Matern(1.5, np.ones(x.shape[1])), 0.1, solver=nk.SVI(tuned_with))
    tuned: Any = start.fit(x[train], y[train], steps=steps, seed=seed)
    scales = tuned.kernel.lengthscale

    def run(name: str, budget: int) -> dict[str, float]:
        kernel, used, columns = tuned.kernel, train, np.arange(len(scales))
        if name in ("Cholesky", "CG"):
            solver = nk.ConjugateGradients(CG_TOLERANCE, rank=1000) if name == "CG" else None
            used = train[:budget]
        else:
            solver = getattr(nk, name)(budget)
        if name == "KISS":
            columns = np.argsort(scales)[:3]
            kernel = nk.Matern(kernel.nu, scales[columns], kernel.variance)
        gp, data = nk.GP(kernel, tuned.noise_var, solver=solver), (x[used][:, columns], y[used])
        started = time.perf_counter()
        if name == "SVI":
            gp = gp.fit(*data, fixed=["kernel", "noise_var"], steps=steps, seed=seed)
        rmse = y_std * nk.metrics.rmse(y[test], gp.condition(*data).mean(x[test][:, columns]))
        return {"budget": budget, "seconds": time.perf_counter() - started, "rmse": rmse}

    solvers = nk.track(budgets.items(), len(budgets), "Solvers")
    runs = {name: [run(name, budget) for budget in own] for name, own in solvers}
    return {"hyperparameters": tuned.hyperparameters, "runs": runs}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, (ax,) = nk.plots.figure()
    fig.set_size_inches(7.5, 5)
    for series, (name, runs) in enumerate(summary["results"]["runs"].items()):
        seconds, rmse = ([run[part] for run in runs] for part in ("seconds", "rmse"))
        label = f"{name}, by {BUDGETS.get(name, 'inducing points')}"
        nk.plots.points(ax, seconds, rmse, name=label, series=series)
        nk.plots.theory(ax, seconds, rmse, name="", series=series)
        for run in [] if name == "FITC" else runs:  # it lies on VFE, whose numbers serve both
            place, side = (run["seconds"], run["rmse"]), (5, 4) if series % 2 else (-5, -10)
            ax.annotate(
                f"{run['budget']:,}",
                place,
                side,
                textcoords="offset points",
                ha="left" if series % 2 else "right",
                fontsize="x-small",
                color=nk.plots.COLOURS[series],
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            )
    nk.plots.log_axis(ax, "x")
    ax.margins(x=0.1)
    nk.plots.label(ax, "Seconds, with any compilation", "Test RMSE", "Solvers on the protein data")
    nk.plots.save(fig, out / "solvers.png")


if __name__ == "__main__":
    runner.main("sparse", compute, draw, SETTINGS, QUICK)
