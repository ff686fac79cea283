"""Trained networks fill the band that gradient flow predicts, and their losses follow its curves.

A one-dimensional regression, after Lee et al. 2019, arXiv:1902.06720. Late in training the loss
is exponential in the NTK's least eigenvalue, so small differences between networks spread it widely
and lift its mean above the limit's.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "x": [-2.6, -1.7, -0.4, 0.3, 1.9],
    "hidden_layers": 2,
    "w_std": 1.5,
    "b_std": 0.3,
    "width": 512,
    "members": 100,
    "learning_rate": 0.05,
    "steps": 4000,
}
QUICK = {"width": 64, "members": 10, "steps": 300}
GRID = np.linspace(-np.pi, np.pi, 61)
RECORDED_STEPS = 40


def compute(
    *,
    seed: int,
    x: list[float],
    hidden_layers: int,
    w_std: float,
    b_std: float,
    width: int,
    members: int,
    learning_rate: float,
    steps: int,
) -> dict[str, Any]:
    y = np.sin(x)
    dense = nk.Dense(w_std=w_std, b_std=b_std)
    net = nk.Sequential(*[dense, nk.Erf()] * hidden_layers, dense)
    flow = nk.GradientFlow(net, x, y)
    predicted = flow.predict(GRID, learning_rate * steps)
    ensemble = nk.train_ensemble(
        net.finite(width, dtype=np.float32),
        x,
        y,
        optimizer=optax.sgd(learning_rate),
        steps=steps,
        members=members,
        key=jax.random.key(seed),
    )
    outputs = ensemble.predict(GRID)
    recorded = np.unique(np.geomspace(1, steps, RECORDED_STEPS).round().astype(int))
    return {
        "share_inside_band": np.mean(np.abs(outputs - predicted.mean) < 2 * predicted.std),
        "variance_over_predicted": outputs.var(0, ddof=1).sum() / predicted.var.sum(),
        "y": y,
        "grid": GRID,
        "mean": predicted.mean,
        "var": predicted.var,
        "outputs": outputs,
        "times": learning_rate * recorded,
        "predicted_loss": flow.loss(learning_rate * recorded),
        "losses": ensemble.losses[:, recorded],
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    networks = f"{settings['members']} networks of width {settings['width']}"
    fig, (fit, training) = nk.plots.figure(2)

    nk.plots.traces(fit, results["grid"], results["outputs"], name=networks, series=4)
    nk.plots.band(fit, results["grid"], results["mean"], results["var"], name="infinite width")
    nk.plots.points(fit, settings["x"], results["y"], name="training data", series=-1)
    nk.plots.label(fit, "x", "f(x)", "After training")

    times, losses = results["times"], np.array(results["losses"])
    mean, stderr = nk.mean_and_stderr(losses)
    nk.plots.traces(training, times, losses, name=networks, series=4)
    nk.plots.theory(training, times, results["predicted_loss"], name="infinite width, mean")
    nk.plots.points(
        training, times[::2], mean[::2], stderr[::2], name="networks' mean ± s.e.", series=1
    )
    training.set(xscale="log", yscale="log")
    nk.plots.label(training, "Time: learning rate × steps", "Training loss", "During training")
    nk.plots.save(fig, out / "ensemble.png")


if __name__ == "__main__":
    runner.main("infinite_ensemble", compute, draw, SETTINGS, QUICK)
