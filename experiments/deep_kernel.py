"""Deep kernel learning beside Wilson et al. 2016, and its overfitting beside Ober et al. 2021.

Wilson's networks and splits are kept, but mini-batches under our default optimiser replace their
pre-training and KISS-GP. On Boston, scores are in standardised units, and full-batch training
follows Ober.
"""

import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from sklearn.model_selection import ShuffleSplit
from sklearn.preprocessing import StandardScaler

import nnkernels as nk
from experiments import runner

PUBLISHED: dict[str, Any] = {
    "rmse": {
        "gas": [0.11, 0.05],
        "skillcraft": [0.25, 0.0],
        "sml": [0.24, 0.01],
        "parkinsons": [0.29, 0.04],
        "pumadyn32nm": [0.24, 0.02],
        "pol": [3.28, 0.04],
        "elevators": [0.084, 0.002],
        "kin40k": [0.05, 0.0],
    },
    "boston": {"plain GP": [-0.33, 0.05], "full batch": [-67.55, 3.97]},
}
LONGER = {"sml": 9000, "parkinsons": 9000, "pumadyn32nm": 7000}
SETTINGS = {
    "seed": 0,
    "steps": dict.fromkeys(PUBLISHED["rmse"], 3000) | LONGER,
    "splits": 5,
    "boston_splits": 10,
    "boston_rows": None,
    "default_steps": 2000,
    "full_batch_steps": 6000,
}
QUICK = {
    "steps": {},
    "boston_splits": 2,
    "boston_rows": 100,
    "default_steps": 500,
    "full_batch_steps": 1000,
}
SMALL, LARGE, LARGE_ROWS = nk.MLP([1000, 500, 50, 2]), nk.MLP([1000, 1000, 500, 50, 2]), 6000
SOLVER = nk.SVI(inducing=32, batch_size=128)
OBER = nk.MLP([50, 50, 2])


def compute(
    *,
    seed: int,
    steps: dict[str, int],
    splits: int,
    boston_splits: int,
    boston_rows: Any,
    **boston_steps: int,
) -> dict[str, Any]:
    key, rmse = jax.random.key(seed), {}
    for name, count in nk.track(steps.items(), len(steps), "Sets"):
        x, y, folds = nk.data.uci_dkl(name)
        rmse[name] = nk.mean_and_stderr(
            [wilson(x, y, *fold, count, key) for fold in folds[:splits]]
        )
    x, y = (part[:boston_rows] for part in nk.data.uci("boston"))
    folds = [*ShuffleSplit(boston_splits, test_size=0.1, random_state=seed).split(x)]
    runs = [ober(standardised(x, y, *fold), key, **boston_steps) for fold in folds]
    return {"rmse": rmse, "boston": {n: nk.mean_and_stderr([r[n] for r in runs]) for n in runs[0]}}


def wilson(x: Any, y: Any, train: Any, test: Any, steps: int, key: jax.Array) -> float:
    """The test RMSE, in y's units."""
    scale, module = y[train].std(), SMALL if len(y) < LARGE_ROWS else LARGE
    x, y, x_test, y_test = standardised(x, y, train, test)
    gp = nk.GP(nk.DeepKernel(module, module.init(key, x[:1]), nk.RBF()), 0.1, solver=SOLVER)
    gp = nk.train_deep_kernel(gp, x, y, key=key, steps=steps, held_out=0.05)
    posterior = nk.GP(gp.kernel, gp.noise_var, solver=nk.VFE(200)).condition(x, y)
    return scale * nk.metrics.rmse(y_test, posterior.mean(x_test))


def ober(split: Any, key: jax.Array, default_steps: int, full_batch_steps: int) -> dict[str, Any]:
    """Each model's test log density, test RMSE and training RMSE."""
    x, y, x_test, y_test = split

    def scores(gp: nk.GP) -> list[float]:
        posterior = gp.condition(x, y)
        mean, var = posterior.predict(x_test, noise=True)
        errors = nk.metrics.rmse(y_test, mean), nk.metrics.rmse(y, posterior.mean(x))
        return [nk.metrics.log_density(y_test, mean, var), *errors]

    start = nk.GP(nk.DeepKernel(OBER, OBER.init(key, x[:1]), nk.RBF(np.ones(2))), np.exp(-4))
    curve: list[list[float]] = []
    with warnings.catch_warnings(action="ignore", category=nk.NotConverged):
        nk.train_deep_kernel(
            start,
            x,
            y,
            key=key,
            steps=full_batch_steps,
            optimizer=obers_adam(full_batch_steps),
            held_out=0,
            guess=False,
            watch=lambda step, gp: curve.append([*scores(gp), step]),
        )
    return {
        "plain GP": scores(nk.GP(nk.RBF(), 0.1).fit(x, y, per_feature=True)),
        "default": scores(nk.train_deep_kernel(start, x, y, key=key, steps=default_steps)),
        "full batch": curve[-1][:3],
        "curve": curve,
    }


@functools.cache  # the same object spares a compilation
def obers_adam(steps: int) -> optax.GradientTransformation:
    rate = optax.piecewise_constant_schedule(1e-3, {steps // 2: 0.1, 3 * steps // 4: 0.1})
    decay = optax.add_decayed_weights(1e-4, {"network": True, "hyperparameters": False})
    return optax.chain(decay, optax.adam(rate))


def standardised(x: Any, y: Any, train: Any, test: Any) -> list[np.ndarray]:
    table = StandardScaler().fit(np.c_[x, y][train]).transform(np.c_[x, y])
    return [*(table[rows, :-1], table[rows, -1]) for rows in (train, test)]


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    rmse, boston = summary["results"]["rmse"], summary["results"]["boston"]
    published = summary["published"]
    fig, (sets, errors, densities) = nk.plots.figure(3)
    places, paper = np.arange(len(rmse)), np.reshape([published["rmse"][n] for n in rmse], (-1, 2))
    ours = np.reshape([*rmse.values()], (-1, 2))
    nk.plots.points(sets, places, *(ours / paper[:, :1]).T, name="ours ± standard error")
    nk.plots.points(sets, places + 0.15, *(paper / paper[:, :1]).T, name="paper", series=1)
    sets.set_xticks(places, [*rmse], rotation=30, ha="right", rotation_mode="anchor")
    sets.axhline(1.15, color="0.6", linestyle=":", label="15% above the paper")
    nk.plots.label(sets, "", "Test RMSE over the paper's", "Wilson et al. 2016")

    mean, stderr = (np.transpose(part) for part in boston["curve"])
    nk.plots.points(densities, mean[3], mean[0], stderr[0], name="full batch")
    nk.plots.points(errors, mean[3], mean[1], stderr[1], name="full batch")
    nk.plots.points(
        errors, mean[3], mean[2], stderr[2], name="full batch, on its training rows", series=3
    )
    others = {"plain GP": "plain GP", "default": "stopped on held-out rows"}
    for series, (method, name) in enumerate(others.items(), 1):
        for ax, value in zip((densities, errors), boston[method][0], strict=False):
            nk.plots.theory(ax, [0, mean[3, -1]], [value] * 2, name=name, series=series)
    densities.set_yscale("symlog", linthresh=1)
    densities.set_yticks([0, -0.5, -1, -3, -10, -30])
    densities.yaxis.set_major_formatter("{x:g}")
    errors.set_ylim(-0.02, 0.85)
    nk.plots.label(errors, "Steps", "RMSE", "Boston: the training rows are memorised")
    nk.plots.label(densities, "Steps", "Test log density", "Boston: confidence runs away")
    nk.plots.save(fig, out / "deep-kernel.png")


if __name__ == "__main__":
    runner.main("deep_kernel", compute, draw, SETTINGS, QUICK, PUBLISHED)
