"""Classical and network kernels on four regression sets, beside a forest and a trained network.

The published values are from the survey Bayesian Nonparametrics e Processos Gaussianos. It gives
no settings, and does not say which wines it used. Ours are the red ones.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold

import nnkernels as nk
from experiments import runner

METHODS = ["RBF", "Matérn", "NNGP", "NTK", "forest", "network"]
SETTINGS = {
    "seed": 0,
    "sets": ["boston", "concrete", "energy", "wine"],
    "methods": METHODS,
    "folds": 10,
    "rows": None,
    "trees": 200,
    "steps": 2000,
}
QUICK = {
    "sets": ["energy"],
    "methods": ["RBF", "forest", "network"],
    "folds": 2,
    "rows": 200,
    "trees": 30,
    "steps": 200,
}
PUBLISHED = {  # RMSE, and its stated spread
    name: dict(zip(["RBF", "Matérn", "forest", "network"], row, strict=True))
    for name, row in {
        "boston": [(2.84, 0.31), (2.76, 0.29), (3.12, 0.35), (2.91, 0.33)],
        "concrete": [(5.23, 0.42), (5.01, 0.39), (5.67, 0.48), (5.34, 0.41)],
        "energy": [(1.38, 0.15), (1.41, 0.16), (1.89, 0.21), (1.56, 0.18)],
        "wine": [(0.59, 0.04), (0.57, 0.04), (0.61, 0.05), (0.58, 0.04)],
    }.items()
}
NET = nk.architectures.mlp(2, b_std=0.5)
KERNELS = {"RBF": nk.RBF(), "Matérn": nk.Matern(2.5), "NNGP": nk.NNGP(NET), "NTK": nk.NTK(NET)}
WIDTH, BATCH, ADAM = 128, 64, optax.adam(0.03)


def compute(
    *, seed: int, sets: list[str], methods: list[str], folds: int, rows: Any, trees: int, steps: int
) -> dict[str, Any]:
    def scores(method: str, x: Any, y: Any, x_test: Any, y_test: Any) -> list[float]:
        converged = True
        if method in KERNELS:
            model = nk.GPRegressor(KERNELS[method], per_feature=True, random_state=seed).fit(x, y)
            mean, std = model.predict(x_test, return_std=True)
            var, converged = std**2, model.gp_.fit_result.converged
        elif method == "forest":
            forest = RandomForestRegressor(trees, oob_score=True, random_state=seed, n_jobs=-1).fit(
                x, y
            )
            mean, var = forest.predict(x_test), np.mean((forest.oob_prediction_ - y) ** 2)
        else:
            mean, var = network(x, y, x_test, steps, seed)
        return [nk.metrics.rmse(y_test, mean), nk.metrics.log_density(y_test, mean, var), converged]

    results: dict[str, Any] = {}
    for name in sets:
        x, y = nk.data.uci(name)
        order = np.random.default_rng(seed).permutation(len(y))[:rows]
        splits = [(order[train], order[test]) for train, test in KFold(folds).split(order)]
        results[name] = {}
        for method in nk.track(methods, len(methods), name):
            rmse, density, converged = np.transpose(
                [scores(method, x[a], y[a], x[b], y[b]) for a, b in splits]
            )
            results[name][method] = {
                "rmse": nk.mean_and_stderr(rmse),
                "log_density": nk.mean_and_stderr(density),
                "converged_folds": converged.sum(),
            }
    return results


def network(x: Any, y: Any, x_test: Any, steps: int, seed: int) -> tuple[np.ndarray, float]:
    """A tenth of the training rows choose when to stop, and give the variance."""
    x, x_test = ((rows - x.mean(0)) / x.std(0) for rows in (x, x_test))
    held, targets = len(y) // 10, (y - y.mean()) / y.std()
    history = nk.train_ensemble(
        NET.finite(WIDTH, dtype=np.float32),
        x[held:],
        targets[held:],
        optimizer=ADAM,
        steps=steps,
        members=1,
        key=jax.random.key(seed),
        batch_size=BATCH,
        record=range(0, steps + 1, steps // 40),
        x_test=np.vstack([x[:held], x_test]),
        drift_rows=0,
    ).history
    assert history is not None
    predictions = np.asarray(history.predictions[0]) * y.std() + y.mean()
    errors = np.mean((predictions[:, :held] - y[:held]) ** 2, 1)
    return predictions[errors.argmin(), held:], errors.min()


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, methods = summary["results"], summary["settings"]["methods"]
    fig, panels = nk.plots.figure(len(results), 2)
    places = np.arange(len(methods))
    for column, (name, own) in enumerate(results.items()):
        top, bottom = panels[column :: len(results)]
        for ax, score in ((top, "rmse"), (bottom, "log_density")):
            values = np.transpose([own[method][score] for method in methods])
            nk.plots.points(ax, places, *values, name="ours ± standard error" if ax is top else "")
            ax.set_xticks(places, methods)
        survey = {
            methods.index(m): v for m, v in summary["published"][name].items() if m in methods
        }
        nk.plots.points(
            top, np.add([*survey], 0.2), *np.transpose([*survey.values()]), name="survey", series=1
        )
        top.margins(y=0.3)
        nk.plots.label(top, "", "Test RMSE", name.capitalize())
        nk.plots.label(bottom, "", "Test log density")
    nk.plots.save(fig, out / "uci.png")


if __name__ == "__main__":
    runner.main("uci", compute, draw, SETTINGS, QUICK, PUBLISHED)
