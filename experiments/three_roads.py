"""Three ways to let the data choose a model's complexity, on one curve with a fine ripple.

Ridge regression on fixed polynomials chooses its penalty by leave-one-out error. A Dirichlet
process mixture of lines chooses how many components to use. A GP chooses its length-scale by the
evidence. Each grows more complex as more rows reveal the ripple.
"""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture

import nnkernels as nk
from experiments import runner

SETTINGS = {"seed": 0, "sizes": [20, 40, 80, 160, 320, 640], "repeats": 10, "shown": [20, 320]}
QUICK = {"sizes": [20, 160], "repeats": 1, "shown": [20, 160]}
NOISE, DEGREE, COMPONENTS = 0.2, 40, 20
GRID = np.linspace(0, 1, 150)


def truth(x: np.ndarray) -> np.ndarray:
    return np.sin(2.5 * np.pi * x) * np.exp(-x) + 0.15 * np.sin(12 * np.pi * x)


def polynomials(x: Any) -> np.ndarray:
    """Higher degrees are smaller, so that the penalty removes them first."""
    return np.polynomial.chebyshev.chebvander(2 * np.ravel(x) - 1, DEGREE) / (
        1 + np.arange(DEGREE + 1)
    )


def ridge(x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    path = nk.RidgePath(nk.FunctionKernel(lambda a, b: polynomials(a) @ polynomials(b).T), x, y)
    return path.predict(GRID)[path.best], path.degrees_of_freedom[path.best]


def mixture(x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """Gaussians in (x, y), each of which is a line once x is given."""
    prior = np.diag([x.var(), y.var()]) / 4
    model = BayesianGaussianMixture(
        n_components=COMPONENTS,
        weight_concentration_prior=1,
        mean_precision_prior=0.05,
        covariance_prior=prior,
        max_iter=2000,
        random_state=0,
    ).fit(np.c_[x, y])
    (centres, heights), cov = model.means_.T, model.covariances_
    near = stats.norm.logpdf(GRID[:, None], centres, cov[:, 0, 0] ** 0.5) + np.log(model.weights_)
    lines = heights + cov[:, 0, 1] / cov[:, 0, 0] * (GRID[:, None] - centres)
    return (special.softmax(near, 1) * lines).sum(1), len(set(model.predict(np.c_[x, y])))


def process(x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    gp = nk.GP(nk.Matern(2.5), 0.1).fit(x, y)
    posterior = gp.condition(x, y)
    return posterior.mean(GRID), np.sum(posterior.predict(x).var) / gp.noise_var


ROADS = {"Ridge": ridge, "Dirichlet process mixture": mixture, "Gaussian process": process}


def compute(*, seed: int, sizes: list[int], repeats: int, shown: list[int]) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    x = rng.random((repeats, max(sizes)))
    y = truth(x) + NOISE * rng.normal(size=x.shape)
    roads = {}
    for name, road in nk.track(ROADS.items(), len(ROADS), "Roads"):
        fits = [[road(x[r, :n], y[r, :n]) for r in range(repeats)] for n in sizes]
        errors = [[nk.metrics.rmse(truth(GRID), curve) for curve, _ in row] for row in fits]
        complexity = [[float(count) for _, count in row] for row in fits]
        roads[name] = {
            "curves": [fits[sizes.index(n)][0][0] for n in shown],
            "complexity": np.quantile(complexity, [0.25, 0.5, 0.75], 1),
            "error": np.quantile(errors, [0.25, 0.5, 0.75], 1),
        }
    return {"x": x[0, : max(shown)], "y": y[0, : max(shown)], "roads": roads}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    fig, (*examples, complexity, error) = nk.plots.figure(2, 2)
    for index, (ax, n) in enumerate(zip(examples, settings["shown"], strict=True)):
        ax.plot(results["x"][:n], results["y"][:n], ".", color="0.7", markersize=4)
        nk.plots.traces(ax, GRID, [truth(GRID)], name="truth", series=-1)
        for series, (name, road) in enumerate(results["roads"].items()):
            nk.plots.theory(ax, GRID, road["curves"][index], name=name, series=series)
        ax.set_ylim(-1.3, 1.7)
        nk.plots.label(ax, "x", "y", f"{n} rows")
    for ax, part in ((complexity, "complexity"), (error, "error")):
        for series, (name, road) in enumerate(results["roads"].items()):
            low, median, high = np.array(road[part])
            sizes = np.array(settings["sizes"]) * 1.05 ** (series - 1)
            nk.plots.points(
                ax, sizes, median, [median - low, high - median], name=name, series=series
            )
        nk.plots.log_axis(ax, "x", settings["sizes"])
    chosen = "Effective parameters, or components used"
    nk.plots.label(complexity, "Rows", chosen, "Complexity: median and quartiles")
    nk.plots.label(error, "Rows", "RMSE against the truth", "Error")
    nk.plots.save(fig, out / "three-roads.png")


if __name__ == "__main__":
    runner.main("three_roads", compute, draw, SETTINGS, QUICK)
