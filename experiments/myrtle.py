"""The learning curve of Myrtle-5's NNGP on CIFAR-10, without whitening or augmentation.

The network is that of Shankar et al. 2020, arXiv:2003.02237. The test images are the first ones.
"""

from pathlib import Path
from typing import Any

import nnkernels as nk
from experiments import runner, scoring

SETTINGS = {"sizes": [10, 20, 40, 80, 160, 320, 640, 1280], "n_test": 1000}
QUICK = {"sizes": [10, 40], "n_test": 50}


def compute(*, sizes: list[int], n_test: int) -> list[dict[str, Any]]:
    cifar = scoring.standardised_channels(nk.data.cifar10(n_train=10_000))
    kernel = nk.NNGP(nk.architectures.myrtle(5), dtype="float32")
    data = scoring.in_rounds(cifar, max(sizes), n_test)
    return scoring.on_subsets("myrtle", kernel, data, [*map(slice, sizes)])


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, (ax,) = nk.plots.figure()
    scoring.draw_curve(ax, summary["results"], "n", "Myrtle-5 NNGP ± s.e.", joined=True)
    title = f"CIFAR-10, on {summary['settings']['n_test']:,} test images"
    nk.plots.label(ax, "Training images", "Test accuracy, %", title, legend="lower right")
    nk.plots.save(fig, out / "myrtle.png")


if __name__ == "__main__":
    runner.main("myrtle", compute, draw, SETTINGS, QUICK)
