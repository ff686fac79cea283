"""Bayesian optimisation against random search, on two test functions and on an NNGP's settings."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

SETTINGS = {"seeds": 6, "budgets": {"Branin": 40, "Hartmann-6": 70, "NNGP": 25}}
QUICK = {"seeds": 1, "budgets": {"Branin": 22}}
PUBLISHED = {"Branin": 0.397887, "Hartmann-6": -3.32237}  # the least values

HARTMANN_HEIGHTS = np.array([1, 1.2, 3, 3.2])
HARTMANN_RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(p: np.ndarray) -> float:
    valley = p[1] - 5.1 / (4 * np.pi**2) * p[0] ** 2 + 5 / np.pi * p[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(p[0]) + 10


def hartmann(p: np.ndarray) -> float:
    return -HARTMANN_HEIGHTS @ np.exp(-(HARTMANN_RATES * (p - HARTMANN_CENTRES) ** 2).sum(1))


def nngp_error(p: np.ndarray) -> float:
    """The squared error on held-out digits of an Erf network with this depth, σw² and σb²."""
    x, labels, x_held, held_labels = digits()
    net = nk.architectures.mlp(int(p[0]), nk.Erf(), w_std=p[1] ** 0.5, b_std=p[2] ** 0.5)
    posterior = nk.GP(nk.NNGP(net), 1e-4).condition(x, nk.data.one_hot(labels))
    return nk.metrics.rmse(nk.data.one_hot(held_labels), posterior.mean(x_held)) ** 2


digits = functools.cache(lambda: nk.data.digits(300))
PROBLEMS: dict[str, Any] = {
    "Branin": (branin, [nk.Range(-5, 10), nk.Range(0, 15)]),
    "Hartmann-6": (hartmann, [nk.Range(0, 1)] * 6),
    "NNGP": (
        nngp_error,
        [nk.Range(1, 16, integer=True), nk.Range(0.1, 10, log=True), nk.Range(1e-3, 3, log=True)],
    ),
}


def compute(*, seeds: int, budgets: dict[str, int]) -> dict[str, Any]:
    def search(name: str, seed: int) -> dict[str, Any]:
        (fn, space), rng = PROBLEMS[name], np.random.default_rng(seed)
        optimiser = nk.BayesianOptimiser(space, seed=seed)
        for _ in range(budgets[name]):
            optimiser.tell(point := optimiser.ask(), fn(point))
        at_random = np.transpose([own.from_unit(rng.random(budgets[name])) for own in space])
        return {
            "expected improvement": np.minimum.accumulate(np.array(optimiser.values)),
            "random search": np.minimum.accumulate([fn(point) for point in at_random]),
            "best_point": optimiser.best[0],
        }

    return {
        name: [search(name, s) for s in nk.track(range(seeds), seeds, name)] for name in budgets
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(len(summary["results"]))
    for ax, (name, runs) in zip(panels, summary["results"].items(), strict=True):
        least = summary["published"].get(name)
        for series, method in enumerate(["expected improvement", "random search"]):
            curves = np.array([run[method] for run in runs]) - (least or 0)
            tried = np.arange(curves.shape[1]) + 1
            nk.plots.traces(ax, tried, curves, name="", series=series)
            nk.plots.theory(
                ax, tried, np.median(curves, 0), name=f"{method}, median", series=series
            )
            ax.lines[-1].set_linewidth(3)
        ax.set_yscale("log")
        if least is None:
            ax.set(yscale="linear", ylim=curves.min() * np.array([0.95, 1.4]))
        axis = "Least held-out squared error" if least is None else "Gap to the minimum"
        nk.plots.label(ax, "Evaluations", axis, name)
    nk.plots.save(fig, out / "optimisation.png")


if __name__ == "__main__":
    runner.main("bayes_opt", compute, draw, SETTINGS, QUICK, PUBLISHED)
