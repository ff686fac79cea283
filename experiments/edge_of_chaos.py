"""The phases of deep tanh networks, and the accuracy of their NNGP over the same plane.

After Schoenholz et al. 2017, arXiv:1611.01232, and Lee et al. 2018, arXiv:1711.00165. The reference
values of the critical line were computed by quadrature.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

PUBLISHED = {"b_var": [0, 0.05, 0.1, 0.3], "critical_w_var": [1, 1.76095, 1.98607, 2.50513]}
SETTINGS = {
    "seed": 0,
    "depth": 100,
    "n_train": 200,
    "n_test": 250,
    "noise_var": 1e-6,
    "grid": [16, 11],
}
QUICK = {"depth": 30, "n_train": 30, "n_test": 30, "grid": [4, 2]}
W_VARS, B_VARS = (0.5, 8.0), (0.0, 1.0)


def compute(
    *, seed: int, depth: int, n_train: int, n_test: int, noise_var: float, grid: list[int]
) -> dict[str, Any]:
    data = nk.data.digits(n_train, seed)
    x, x_test = map(nk.data.standardise_images, (data.x_train, data.x_test[:n_test]))
    w_vars, b_vars = np.linspace(*W_VARS, grid[0]), np.linspace(*B_VARS, grid[1])

    def cell(b_var: float, w_var: float) -> tuple[float, float]:
        w_std, b_std = w_var**0.5, b_var**0.5
        net = nk.architectures.mlp(depth, nk.Tanh(), w_std=w_std, b_std=b_std)
        posterior = nk.GP(nk.NNGP(net), noise_var).condition(x, nk.data.one_hot(data.y_train))
        scale = nk.SignalPropagation(nk.Tanh(), w_std, b_std).correlation_depth
        return nk.data.accuracy(posterior.mean(x_test), data.y_test[:n_test]), min(scale, 1e4)

    def critical(values: Any) -> list[float]:
        return [nk.critical_w_std(nk.Tanh(), b_var**0.5) ** 2 for b_var in values]

    cells = list(itertools.product(b_vars, w_vars))
    results = [cell(*both) for both in nk.track(cells, len(cells), "Plane")]
    accuracy, depth_scale = np.reshape(np.transpose(results), (2, len(b_vars), -1))
    line = np.linspace(0, 1, 2 * grid[1]) ** 3 * B_VARS[1]
    return {
        "critical_w_var": critical(PUBLISHED["b_var"]),
        "line": {"b_var": line, "w_var": critical(line)},
        "w_vars": w_vars,
        "b_vars": b_vars,
        "accuracy": accuracy,
        "depth_scale": depth_scale,
    }


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    results = summary["results"]
    reference = summary["published"]
    depth = summary["settings"]["depth"]
    fig, panels = nk.plots.figure(2)
    planes = {
        "Phases of tanh": (np.log10(results["depth_scale"]).clip(max=2), "log₁₀ correlation depth"),
        f"NNGP of depth {depth} on digits": (
            100 * np.array(results["accuracy"]),
            "Test accuracy, %",
        ),
    }
    for ax, (title, (values, name)) in zip(panels, planes.items(), strict=True):
        nk.plots.heat(ax, results["w_vars"], results["b_vars"], values, name=name)
        nk.plots.theory(
            ax, results["line"]["w_var"], results["line"]["b_var"], name="χ = 1", series=1
        )
        nk.plots.points(
            ax, reference["critical_w_var"], reference["b_var"], name="quadrature", series=1
        )
        nk.plots.label(ax, "Weight variance", "Bias variance", title, legend="lower right")
    for text, w_var in (("ordered", 0.4), ("chaotic", 6)):
        panels[0].text(w_var, 0.9, text, color="white")
    nk.plots.save(fig, out / "edge-of-chaos.png")


if __name__ == "__main__":
    runner.main("edge_of_chaos", compute, draw, SETTINGS, QUICK, PUBLISHED)
