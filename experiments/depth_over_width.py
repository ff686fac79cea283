"""How far a network is from its limit depends on depth / width, and the 1 / width terms predict it.

The networks are critical, and have no biases. Roberts, Yaida and Hanin 2022, arXiv:2106.10165.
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
    "w_var": {"Relu": 2.0, "Tanh": 1.0},
    "x": [[1.0, 1.0], [1.4, -0.2]],
    "widths": [24, 96],
    "depths": [1, 2, 4, 8, 12],
    "draws": 20_000,
}
QUICK = {"w_var": {"Relu": 2.0}, "widths": [96], "depths": [2], "draws": 1000}


def compute(
    *,
    seed: int,
    w_var: dict[str, float],
    x: list[list[float]],
    widths: list[int],
    depths: list[int],
    draws: int,
) -> dict[str, Any]:
    def measure(net: nk.Layer, key: jax.Array) -> dict[str, Any]:
        """For the NNGP between the two inputs, relative to its limit."""
        predicted = nk.width_corrections(net, x)
        limit, changes = predicted.nngp[0, 1], []
        for width in widths:
            samples = nk.kernel_draws(net, x, width=width, draws=draws, key=key)
            changes.append(np.array([np.asarray(k.nngp)[0, 1] for k in samples]) / limit - 1)
        squares = np.square(changes - np.mean(changes, 1, keepdims=True))
        return {
            "shift": {
                "predicted": [predicted.mean(width)[0, 1] / limit - 1 for width in widths],
                "measured": np.mean(changes, 1),
                "stderr": stats.sem(changes, 1),
            },
            "variance": {
                "predicted": [predicted.var(width)[0, 1] / limit**2 for width in widths],
                "measured": squares.mean(1),
                "stderr": stats.sem(squares, 1),
            },
        }

    return {
        name: [
            measure(
                nk.architectures.mlp(depth, getattr(nk, name)(), w_std=var**0.5),
                jax.random.key(seed + depth),
            )
            for depth in nk.track(depths, len(depths), name)
        ]
        for name, var in w_var.items()
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results, settings = summary["results"], summary["settings"]
    axes = {"variance": "Variance of K / limit", "shift": "Mean of K / limit − 1"}
    fig, panels = nk.plots.figure(len(results), 2)
    charts = [(part, name) for part in axes for name in results]
    for ax, (part, name) in zip(panels, charts, strict=True):
        for series, width in enumerate(settings["widths"]):
            ratios = np.array(settings["depths"]) / width
            predicted, measured, stderr = (
                [row[part][column][series] for row in results[name]]
                for column in ("predicted", "measured", "stderr")
            )
            nk.plots.points(ax, ratios, measured, stderr, name=f"width {width}", series=series)
            nk.plots.theory(ax, ratios, predicted, name="", series=series)
        nk.plots.theory(ax, [], [], name="first order in 1 / width", series=-1)
        for axis in "xy" if part == "variance" else "x":
            nk.plots.log_axis(ax, axis)
        nk.plots.label(ax, "Depth / width", axes[part], name)
    nk.plots.save(fig, out / "corrections.png")


if __name__ == "__main__":
    runner.main("depth_over_width", compute, draw, SETTINGS, QUICK)
