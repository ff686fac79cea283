"""The ConvNet GP's learning curve on MNIST, towards its published accuracy on 50,000 images.

Garriga-Alonso et al. 2019, arXiv:1808.05587. The paper divides a convolution's variance by the
channels alone, so ours is 49 times as large.
"""

from pathlib import Path
from typing import Any

import nnkernels as nk
from experiments import runner, scoring

PUBLISHED = {"n": 50_000, "accuracy": 0.9897}
SETTINGS = {"sizes": [250, 500, 1000, 2000, 4000, 8000], "n_test": 10_000}
QUICK = {"sizes": [50, 200], "n_test": 100}
W_VAR, B_VAR, FIRST_TRAINING_ROW = 2.79, 7.86, 5000


def compute(*, sizes: list[int], n_test: int) -> list[dict[str, Any]]:
    conv = nk.Conv((7, 7), w_std=7 * W_VAR**0.5, b_std=B_VAR**0.5)
    readout = nk.Dense(w_std=W_VAR**0.5, b_std=B_VAR**0.5)
    net = nk.Sequential(nk.Repeat(7, conv, nk.Relu()), nk.Flatten(), readout)
    x, labels, x_test, test_labels = nk.data.mnist()
    rows = slice(FIRST_TRAINING_ROW, FIRST_TRAINING_ROW + max(sizes))
    data = nk.data.Dataset(x[rows], labels[rows], x_test[:n_test], test_labels[:n_test])
    return scoring.on_subsets("convnet_gp", nk.NNGP(net), data, [*map(slice, sizes)])


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, (ax,) = nk.plots.figure()
    paper = summary["published"]
    nk.plots.points(
        ax, [paper["n"]], [100 * paper["accuracy"]], name="Garriga-Alonso et al. 2019", series=1
    )
    scoring.draw_curve(ax, summary["results"], "n", "nnkernels ± s.e.", joined=True)
    nk.plots.log_axis(ax, "x", [*summary["settings"]["sizes"][::2], paper["n"]])
    nk.plots.label(
        ax, "Training images", "Test accuracy, %", "ConvNet GP on MNIST", legend="lower right"
    )
    nk.plots.save(fig, out / "convnet-gp.png")


if __name__ == "__main__":
    runner.main("convnet_gp", compute, draw, SETTINGS, QUICK, PUBLISHED)
