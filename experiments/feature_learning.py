"""Under muP the NTK keeps moving at any width, and the best learning rate stays where it is.

Yang and Hu 2021, arXiv:2011.14522; Yang et al. 2022, arXiv:2203.03466. The two parameterisations
are the same network at the smallest width.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from scipy import stats

import nnkernels as nk
from experiments import runner

SETTINGS = {
    "seed": 0,
    "n_train": 1000,
    "batch_size": 50,
    "widths": [32, 128, 512, 2048],
    "members": 3,
    "steps": 60,
    "sgd_rate": 0.5,
    "adam_rates": [2.0**power for power in range(-8, 2)],
}
QUICK = {"n_train": 200, "widths": [32, 512], "members": 2, "steps": 20, "adam_rates": []}
NAMES = {"ntk": "NTK parameterisation", "mup": "muP"}


def compute(
    *,
    seed: int,
    n_train: int,
    batch_size: int,
    widths: list[int],
    members: int,
    steps: int,
    sgd_rate: float,
    adam_rates: list[float],
) -> dict[str, Any]:
    data = nk.data.digits(n_train, seed)
    x, labels = nk.data.standardise_images(data.x_train), data.y_train
    net = nk.architectures.mlp(2, b_std=0.1)
    options: Any = {"steps": steps, "members": members, "key": jax.random.key(seed)}
    options |= {"loss": "cross_entropy", "batch_size": batch_size}

    def final_loss(model: Any, rate: float) -> float | None:
        try:
            optimizer = model.adaptive(optax.adam(rate), x)
            logits = nk.train_ensemble(model, x, labels, optimizer=optimizer, **options).predict(x)
        except nk.DivergenceError:
            return None
        return float(optax.softmax_cross_entropy(logits, np.eye(10)[labels]).mean())

    def measure(kind: str, width: int) -> dict[str, Any]:
        base = widths[0] if kind == "mup" else None
        model = net.finite(width, 10, dtype=np.float32, parameterisation=kind, base_width=base)
        sgd = optax.sgd(sgd_rate)
        history: Any = nk.train_ensemble(
            model, x, labels, optimizer=sgd, record=[steps], **options
        ).history
        drift = history.kernel_drift[:, -1]
        losses = [final_loss(model, rate) for rate in adam_rates]
        return {"drift": drift.mean(), "drift_stderr": stats.sem(drift), "losses": losses}

    return {kind: [measure(kind, w) for w in nk.track(widths, len(widths), kind)] for kind in NAMES}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    widths, rates = settings["widths"], settings["adam_rates"]
    fig, (drift, *tuning) = nk.plots.figure(3 if rates else 1)
    for series, (kind, name) in enumerate(NAMES.items()):
        measured = ([row[part] for row in results[kind]] for part in ("drift", "drift_stderr"))
        nk.plots.points(drift, widths, *measured, name=name, series=series, joined=True)
    nk.plots.log_axis(drift, "x", widths)
    nk.plots.log_axis(drift, "y")
    nk.plots.label(drift, "Width", "‖Θ − Θ₀‖ / ‖Θ₀‖", "Drift of the NTK under SGD")

    for ax, (kind, name) in zip(tuning, NAMES.items(), strict=False):
        for series, (width, row) in enumerate(zip(widths, results[kind], strict=True)):
            losses = np.array(row["losses"], float)  # diverged runs leave gaps
            best = np.nanargmin(losses)
            nk.plots.theory(ax, rates, losses, name=f"width {width:,}", series=series)
            nk.plots.points(ax, rates[best], losses[best], name="", series=series)
        ax.sharey(tuning[0])
        nk.plots.log_axis(ax, "x")
        nk.plots.log_axis(ax, "y")
        nk.plots.label(ax, "Adam's learning rate; markers at the best", "Final training loss", name)
    nk.plots.save(fig, out / "features.png")


if __name__ == "__main__":
    runner.main("feature_learning", compute, draw, SETTINGS, QUICK)
