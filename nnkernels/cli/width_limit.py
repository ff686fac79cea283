"""The part of the demo that sets finite networks beside their infinite-width limit, on digits."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from rich.table import Table

import nnkernels as nk
from nnkernels.estimates import relative_size, root_of_mean

SETTINGS = {
    "seed": 0,
    "n_train": 200,
    "hidden_layers": 2,
    "w_std": 1.0,
    "b_std": 0.1,
    "widths": [64, 128, 256, 512, 1024],
    "kernel_inputs": 64,
    "kernel_draws": 64,
    "members": 6,
    "steps": 200,
    "share_of_max_rate": 0.4,
}
QUICK = {"n_train": 60, "widths": [64, 256], "kernel_draws": 16, "members": 2, "steps": 50}
NNGP_NOISE = 1e-6


def compute(
    *,
    seed: int,
    n_train: int,
    hidden_layers: int,
    w_std: float,
    b_std: float,
    widths: list[int],
    kernel_inputs: int,
    kernel_draws: int,
    members: int,
    steps: int,
    share_of_max_rate: float,
) -> dict[str, Any]:
    data = nk.data.digits(n_train, seed)
    x, x_test = (nk.data.standardise_images(i - data.x_train.mean(0)) for i in data[::2])
    y, y_test = nk.data.one_hot(data.y_train), nk.data.one_hot(data.y_test)
    dense = nk.Dense(w_std=w_std, b_std=b_std)
    net = nk.Sequential(nk.Flatten(), *[dense, nk.Relu()] * hidden_layers, dense)

    def scores(outputs: Any) -> dict[str, float]:
        error = float(np.mean((outputs - y_test) ** 2))
        return {"accuracy": nk.data.accuracy(outputs, data.y_test), "squared_error": error}

    flow = nk.GradientFlow(net, x, y)
    rate = share_of_max_rate * float(flow.max_learning_rate)
    early, late = flow.predict(x_test, np.array([rate * steps, np.inf])).mean
    limits = {
        "NNGP posterior": scores(nk.GP(nk.NNGP(net), NNGP_NOISE).condition(x, y).mean(x_test)),
        "NTK, converged": scores(late),
        f"NTK, {steps} steps": scores(early),
    }
    key, draws_key = jax.random.split(jax.random.key(seed))
    sweep = nk.width_sweep(
        net, x[:kernel_inputs], widths=widths, draws=kernel_draws, key=draws_key, dtype=np.float32
    )
    finite: list[dict[str, Any]] = []
    for index, width in enumerate(nk.track(widths, len(widths), "Widths")):
        ensemble = nk.train_ensemble(
            net.finite(width, outputs=10, dtype=np.float32),
            x,
            y,
            optimizer=optax.sgd(rate),
            steps=steps,
            members=members,
            key=jax.random.fold_in(key, width),
        )
        trained = ensemble.predict(x_test)
        # Each network has a limit of its own: the one that starts from its initial outputs.
        starts = zip(ensemble.predict_initial(x), ensemble.predict_initial(x_test), strict=True)
        own_limits = [flow.evolve(x_test, *start, rate * steps) for start in starts]
        errors = {
            name: {"rms": kernel.distance[index], "stderr": kernel.distance_stderr[index]}
            for name, kernel in {"NNGP": sweep.nngp, "NTK": sweep.ntk}.items()
        }
        gaps = trained - np.array(own_limits)
        squares = np.square(list(map(relative_size, gaps, own_limits, strict=True)))
        rms, stderr = root_of_mean(*nk.mean_and_stderr(squares))
        errors["prediction"] = {"rms": rms, "stderr": stderr}
        finite.append({"width": width, **scores(trained.mean(0)), "errors": errors})
    limits[f"{members} nets, width ∞"] = scores(np.mean(own_limits, axis=0))
    slopes = {
        name: np.polyfit(np.log(widths), np.log([f["errors"][name]["rms"] for f in finite]), 1)[0]
        for name in finite[0]["errors"]
    }
    return {"learning_rate": rate, "limits": limits, "finite": finite, "slopes": slopes}


def table(summary: nk.summaries.Summary) -> Table:
    results, settings = summary["results"], summary["settings"]
    rows = Table(
        "Model",
        "Accuracy",
        "Squared\nerror",
        "NNGP\ndistance",
        "NTK\ndistance",
        "Prediction\ndistance",
        title=f"Digits: {settings['n_train']} to train on, the rest to test",
        caption="The NTK rows average infinitely many networks. A distance is that of one network "
        "from its limit, relative to the limit's size.",
    )
    rows.columns[0].no_wrap = True
    ensembles = {f"{settings['members']} nets, width {f['width']}": f for f in results["finite"]}
    for name, row in (ensembles | dict(reversed(results["limits"].items()))).items():
        distances = (f"{error['rms']:.3f}" for error in row.get("errors", {}).values())
        rows.add_row(name, f"{row['accuracy']:.1%}", f"{row['squared_error']:.4f}", *distances)
    return rows


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    finite = summary["results"]["finite"]
    widths = [row["width"] for row in finite]

    def measured(name: str) -> Any:
        return [[row["errors"][name][part] for row in finite] for part in ("rms", "stderr")]

    fig, (left, right) = nk.plots.figure(2)
    nk.plots.width_limit(left, widths, {name: measured(name) for name in ("NNGP", "NTK")})
    nk.plots.label(left, "Width", "Relative error of one network", "Kernels at initialisation")
    nk.plots.width_limit(right, widths, {"test outputs": measured("prediction")})
    nk.plots.label(right, "Width", "Relative error of one network", "Predictions after training")
    nk.plots.save(fig, out / "width-limit.png")
