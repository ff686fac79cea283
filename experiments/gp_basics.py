"""A textbook Gaussian process: its prior, its posterior, its evidence, and kernel ridge regression.

The data and the published values are from "Continuous Bayesian Nonparametrics: Gaussian Processes"
in Narrative Introduction to Probability. It prints its data rounded, which allows differences of
0.001 in the means and 0.3% in the evidence.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.kernel_ridge import KernelRidge

import nnkernels as nk
from experiments import runner

PUBLISHED = {
    "x": [0.039, 0.246, 0.405, 0.619, 0.760, 0.915],
    "y": [0.161, 0.691, -0.137, -0.445, -0.232, 0.349],
    "distances": [0.05, 0.15, 0.30, 0.60],
    "kernel": [0.9460, 0.6065, 0.1353, 0.0003],
    "mean_at_x": [0.164, 0.679, -0.129, -0.447, -0.225, 0.342],
    "lengthscales": [0.03, 0.08, 0.15, 0.30, 0.60, 1.0],
    "log_evidence": [-5.987, -5.947, -5.223, -5.528, -20.881, -31.183],
}
SETTINGS = {"seed": 0, "lengthscale": 0.15, "noise_var": 0.01, "grid_points": 121, "samples": 5}
QUICK = {"grid_points": 25}


def compute(
    *, seed: int, lengthscale: float, noise_var: float, grid_points: int, samples: int
) -> dict[str, Any]:
    x, y, grid = np.array(PUBLISHED["x"]), np.array(PUBLISHED["y"]), np.linspace(0, 1, grid_points)
    gp = nk.GP(nk.RBF(lengthscale), noise_var)
    posterior = gp.condition(x, y)
    prediction = posterior.predict(grid)
    ridge = KernelRidge(alpha=noise_var, kernel="rbf", gamma=0.5 / lengthscale**2)
    ridge_mean = ridge.fit(x[:, None], y).predict(grid[:, None])

    def evidence(lengthscales: Any) -> list[jax.Array]:
        return [nk.GP(nk.RBF(s), noise_var).log_marginal_likelihood(x, y) for s in lengthscales]

    scan = np.geomspace(0.02, 1.2, grid_points)
    return {
        "kernel": gp.kernel([0.0], PUBLISHED["distances"])[0],
        "mean_at_x": posterior.mean(x),
        "log_evidence": evidence(PUBLISHED["lengthscales"]),
        "largest_gap_to_ridge": np.abs(ridge_mean - prediction.mean).max(),
        "grid": grid,
        "prior_var": gp.kernel.diag(grid),
        "prior_samples": gp.sample(jax.random.key(seed), grid, samples),
        "mean": prediction.mean,
        "var": prediction.var,
        "ridge_mean": ridge_mean,
        "scan": scan,
        "scan_log_evidence": evidence(scan),
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    ours, book = summary["results"], summary["published"]
    grid = np.array(ours["grid"])
    fig, (prior, posterior, evidence, ridge) = nk.plots.figure(2, 2)

    nk.plots.band(prior, grid, 0 * grid, ours["prior_var"], name="mean")
    nk.plots.traces(prior, grid, ours["prior_samples"], name="samples", series=1)
    prior.set_ylim(-3, 3.6)
    nk.plots.label(prior, "x", "f(x)", "Prior")

    nk.plots.band(posterior, grid, ours["mean"], ours["var"], name="mean")
    truth = np.sin(2.5 * np.pi * grid) * np.exp(-grid)
    nk.plots.theory(posterior, grid, truth, name="true function", series=4)
    noise = summary["settings"]["noise_var"] ** 0.5
    nk.plots.points(posterior, book["x"], book["y"], noise, name="data ± noise", series=-1)
    nk.plots.label(posterior, "x", "f(x)", "Posterior")

    nk.plots.theory(evidence, ours["scan"], ours["scan_log_evidence"], name="nnkernels")
    nk.plots.points(evidence, book["lengthscales"], book["log_evidence"], name="textbook", series=1)
    evidence.set(xscale="log", ylim=(-35, 2))
    nk.plots.label(evidence, "Length-scale", "Log marginal likelihood", "Evidence")

    nk.plots.theory(ridge, grid, ours["mean"], name="GP mean")
    nk.plots.points(ridge, grid[::6], ours["ridge_mean"][::6], name="scikit-learn ridge", series=2)
    nk.plots.points(ridge, book["x"], book["mean_at_x"], name="textbook", series=1)
    nk.plots.label(ridge, "x", "Prediction", "Kernel ridge equals the GP mean")
    nk.plots.save(fig, out / "gp-basics.png")


if __name__ == "__main__":
    runner.main("gp_basics", compute, draw, SETTINGS, QUICK, PUBLISHED)
