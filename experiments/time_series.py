"""Extrapolation, by a spectral mixture and by a kernel whose structure is searched for.

After Wilson and Adams 2013, arXiv:1302.4245, and Duvenaud et al. 2013, arXiv:1302.4922. An RBF
kernel shows what happens without structure. Each is fitted to the first two thirds of a series.
"""

from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

SETTINGS = {"seed": 0, "series": ["co2", "airline"], "components": 8, "depth": 5, "restarts": 3}
QUICK = {"series": ["airline"], "components": 3, "depth": 1, "restarts": 0}
UNITS = {"co2": "CO₂ at Mauna Loa, ppm", "airline": "Passengers a month, thousands"}
METHODS = ("RBF", "Spectral mixture", "Kernel search")


def compute(
    *, seed: int, series: list[str], components: int, depth: int, restarts: int
) -> dict[str, Any]:
    results = {}
    for name in series:
        t, y = getattr(nk.data, name)()
        n = 2 * len(y) // 3
        past = t[:n], y[:n]
        kernels = nk.RBF(), nk.SpectralMixture.from_data(*past, components)
        models: list[Any] = [
            nk.GP(kernel, 1.0, mean=0.0).fit(*past, restarts=restarts, seed=seed)
            for kernel in kernels
        ]
        search = nk.search_kernel(*past, depth=depth, restarts=min(restarts, 1), seed=seed)
        forecasts = {}
        for method, gp in zip(METHODS, [*models, search.gp], strict=True):
            mean, var = gp.condition(*past).predict(t[n:], noise=True)
            forecasts[method] = {
                "mean": mean,
                "var": var,
                "rmse": nk.metrics.rmse(y[n:], mean),
                "log_density": nk.metrics.log_density(y[n:], mean, var),
                "coverage": nk.metrics.coverage(y[n:], mean, var),
                "converged": gp.fit_result is not None and gp.fit_result.converged,
            }
        steps = [(step.formula, step.bic) for step in search.path]
        results[name] = {"t": t, "y": y, "n_train": n, "search": steps, "forecasts": forecasts}
    return results


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(len(METHODS), len(summary["results"]))
    for row, (name, own) in enumerate(summary["results"].items()):
        t, y, n = own["t"], own["y"], own["n_train"]
        for column, (method, forecast) in enumerate(own["forecasts"].items()):
            ax = panels[row * len(METHODS) + column]
            nk.plots.traces(ax, t[:n], [y[:n]], name="fitted to", series=-1)
            ax.plot(t[n:], y[n:], ".", color=nk.plots.COLOURS[1], markersize=3, label="held out")
            label = f"forecast (RMSE {forecast['rmse']:.3g})"
            nk.plots.band(ax, t[n:], forecast["mean"], forecast["var"], name=label)
            shown = y[(first := 2 * n // 3) :]  # the forecast is what matters
            ax.set_xlim(t[first], t[-1])
            ax.set_ylim(min(shown) - 0.2 * np.ptp(shown), max(shown) + 0.3 * np.ptp(shown))
            ax.locator_params("x", integer=True)
            found = (
                own["search"][-1][0].replace("RationalQuadratic", "RQ").replace("Periodic", "Per")
            )
            title = f"Search: {found.replace('Linear', 'Lin')}" if column == 2 else method
            nk.plots.label(ax, "Year", UNITS[name], title)
    nk.plots.save(fig, out / "forecasts.png")


if __name__ == "__main__":
    runner.main("time_series", compute, draw, SETTINGS, QUICK)
