"""The outputs of random tanh networks with one hidden layer become Gaussian as they widen.

Neal 1996, Bayesian Learning for Neural Networks. Their covariance is the limit's at every width.
What fades is the excess kurtosis, which is 3 Var(K) / K² for the finite NNGP K.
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
    "x": [0.3, 0.9],
    "widths": [10, 100, 1000, 10_000],
    "networks": 2000,
    "narrow_widths": [1, 2, 4, 8, 16],
    "narrow_networks": 400_000,
}
QUICK = {"widths": [100], "narrow_widths": [2], "narrow_networks": 20_000}
PUBLISHED = {"covariance": 0.400963, "variance": 0.409995}  # by quadrature
EDGES = np.linspace(-2.5, 2.5, 52)
BATCHES = 20  # of networks, whose scatter gives the kurtosis an error


def compute(
    *,
    seed: int,
    x: list[float],
    widths: list[int],
    networks: int,
    narrow_widths: list[int],
    narrow_networks: int,
) -> dict[str, Any]:
    net = nk.Sequential(nk.Dense(b_std=1.0), nk.Tanh(), nk.Dense())
    limit = nk.width_corrections(net, x)

    def outputs(width: int, count: int) -> np.ndarray:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), width), count)
        model = net.finite(width)
        found = jax.lax.map(lambda key: model.init_with_output(key, x)[0], keys, batch_size=100)
        return np.asarray(found)[..., 0]

    products = [outputs(width, networks).prod(1) for width in nk.track(widths, len(widths), "Wide")]
    narrow = [outputs(width, narrow_networks)[:, 0] for width in narrow_widths]
    kurtoses = np.array([stats.kurtosis(f.reshape(BATCHES, -1), axis=1) for f in narrow])
    return {
        "limit": {"covariance": limit.nngp[0, 1], "variance": limit.nngp[0, 0]},
        "covariance": np.mean(products, 1),
        "covariance_stderr": stats.sem(products, 1),
        "densities": [np.histogram(f, EDGES)[0] / np.diff(EDGES) / len(f) for f in narrow],
        "kurtosis": kurtoses.mean(1),
        "kurtosis_stderr": stats.sem(kurtoses, 1),
        "predicted_kurtosis": [
            3 * limit.var(w)[0, 0] / limit.nngp[0, 0] ** 2 for w in narrow_widths
        ],
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    limit, widths, narrow = results["limit"], settings["widths"], settings["narrow_widths"]
    fig, (covariance, shape, kurtosis) = nk.plots.figure(3)

    name = f"{settings['networks']:,} networks ± s.e."
    nk.plots.points(
        covariance, widths, results["covariance"], results["covariance_stderr"], name=name
    )
    nk.plots.theory(
        covariance, widths, [limit["covariance"]] * len(widths), name="limit", series=-1
    )
    nk.plots.log_axis(covariance, "x", widths)
    nk.plots.label(covariance, "Width", "E[f({}) f({})]".format(*settings["x"]), "Covariance")

    for series, (width, density) in enumerate(
        list(zip(narrow, results["densities"], strict=True))[::2]
    ):
        nk.plots.histogram(shape, EDGES, density, name=f"width {width}", series=series)
    grid = np.linspace(EDGES[0], EDGES[-1], 200)
    gaussian = stats.norm.pdf(grid, scale=limit["variance"] ** 0.5)
    nk.plots.theory(shape, grid, gaussian, name="limit", series=-1)
    nk.plots.label(shape, f"f({settings['x'][0]})", "Density", "Distribution of one output")

    nk.plots.points(
        kurtosis, narrow, results["kurtosis"], results["kurtosis_stderr"], name="networks"
    )
    nk.plots.theory(
        kurtosis, narrow, results["predicted_kurtosis"], name="four-point vertex", series=-1
    )
    nk.plots.log_axis(kurtosis, "x", narrow)
    nk.plots.log_axis(kurtosis, "y")
    nk.plots.label(kurtosis, "Width", "Excess kurtosis", "Distance from a Gaussian")
    nk.plots.save(fig, out / "neal.png")


if __name__ == "__main__":
    runner.main("neal_limit", compute, draw, SETTINGS, QUICK, PUBLISHED)
