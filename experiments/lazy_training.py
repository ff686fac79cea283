"""The wider a network, the less training changes its NTK, and the closer it stays to its tangent.

After Lee et al. 2019, arXiv:1902.06720, on fewer and smaller images and for fewer steps. For a
smooth activation the drift falls as 1 / width: Dyer and Gur-Ari 2020, arXiv:1909.11304. ReLU units
that switch on or off add to it.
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
    "activations": ["Erf", "Relu"],
    "hidden_layers": 3,
    "n_train": 30,
    "widths": [128, 256, 512, 1024, 2048],
    "members": 12,
    "steps": 200,
    "share_of_max_rate": 0.5,
}
QUICK = {"activations": ["Erf"], "hidden_layers": 2, "widths": [64, 256], "members": 4, "steps": 50}
PUBLISHED = {"drift": -1, "first layer": -0.5, "second layer": -1}
TEST_ROWS = 100


def compute(
    *,
    seed: int,
    activations: list[str],
    hidden_layers: int,
    n_train: int,
    widths: list[int],
    members: int,
    steps: int,
    share_of_max_rate: float,
) -> dict[str, Any]:
    data = nk.data.digits(n_train, seed)
    x, x_test = (nk.data.standardise_images(i - data.x_train.mean(0)) for i in data[::2])
    x_test, y = x_test[:TEST_ROWS], np.where(data.y_train % 2, 1.0, -1.0)

    def measure(net: nk.Layer, width: int) -> dict[str, Any]:
        rate = share_of_max_rate * float(nk.GradientFlow(net, x, y).max_learning_rate)
        model, key = net.finite(width, dtype=np.float32), jax.random.key(seed + width)
        options: Any = {
            "optimizer": optax.sgd(rate),
            "steps": steps,
            "members": members,
            "key": key,
        }
        full = nk.train_ensemble(model, x, y, record=[steps], x_test=x_test, **options)
        linear = nk.train_ensemble(model, x, y, taylor_degree=1, **options)
        assert full.history is not None and full.history.kernel_drift is not None
        gap = full.history.predictions[:, -1] - linear.predict(x_test)
        moved = full.history.weight_movement
        return {
            "drift": full.history.kernel_drift[:, -1],
            "linearisation": np.sqrt(np.mean(gap**2, 1)),
            "first layer": moved["Dense_0"]["kernel"][:, -1],
            "second layer": moved["Dense_1"]["kernel"][:, -1],
        }

    results = {}
    for name in activations:
        net = nk.architectures.mlp(hidden_layers, getattr(nk, name)(), b_std=0.1)
        found = [measure(net, width) for width in nk.track(widths, len(widths), name)]
        results[name] = {part: summarise(widths, [f[part] for f in found]) for part in found[0]}
    return results


def summarise(widths: list[int], values: Any) -> dict[str, Any]:
    mean, stderr = np.mean(values, 1), stats.sem(values, 1)
    return {"mean": mean, "stderr": stderr, "rate": nk.fit_rate(widths, mean, stderr)}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    charts = {
        "drift": (-1, "‖Θ − Θ₀‖ / ‖Θ₀‖", "Drift of the NTK"),
        "linearisation": (-1, "Root mean square on test inputs", "Gap to the linearised network"),
        "first layer": (-0.5, "‖W − W₀‖ / ‖W₀‖", "Movement of the first layer"),
        "second layer": (-1, "‖W − W₀‖ / ‖W₀‖", "Movement of the second layer"),
    }
    fig, panels = nk.plots.figure(2, 2)
    for ax, (part, (slope, axis, title)) in zip(panels, charts.items(), strict=True):
        errors = {
            f"{name}, slope {nk.Rate(*own[part]['rate'])}": (own[part]["mean"], own[part]["stderr"])
            for name, own in summary["results"].items()
        }
        nk.plots.width_limit(ax, summary["settings"]["widths"], errors, slope=slope)
        nk.plots.label(ax, "Width", axis, title)
    nk.plots.save(fig, out / "lazy.png")


if __name__ == "__main__":
    runner.main("lazy_training", compute, draw, SETTINGS, QUICK, PUBLISHED)
