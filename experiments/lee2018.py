"""Test accuracy of deep ReLU NNGPs on MNIST and CIFAR-10, beside Table 2 of Lee et al. 2018.

Deep Neural Networks as Gaussian Processes, arXiv:1711.00165v1. The hyperparameters are the paper's.
Its CIFAR-10 subsets are unknown; ours come from the first training batch.
"""

from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner

COLUMNS = ("data", "n", "depth", "w_var", "b_var", "accuracy")
PUBLISHED: list[dict[str, Any]] = [
    dict(zip(COLUMNS, row, strict=True))
    for row in [
        ("MNIST", 100, 100, 1.79, 0.83, 0.7735),
        ("MNIST", 1000, 20, 1.45, 0.28, 0.9279),
        ("MNIST", 2000, 10, 1.11, 0.55, 0.9485),
        ("MNIST", 5000, 7, 0.61, 0.07, 0.9692),
        ("MNIST", 10000, 7, 0.61, 0.07, 0.9765),
        ("CIFAR-10", 1000, 7, 1.28, 0.00, 0.3608),
        ("CIFAR-10", 2000, 3, 4.16, 1.17, 0.3953),
        ("CIFAR-10", 5000, 3, 4.66, 1.03, 0.4454),
        ("CIFAR-10", 10000, 5, 2.97, 0.28, 0.4780),
    ]
]
SETTINGS = {"largest_n": 10_000, "n_test": 10_000, "noise_var": 1e-10}
QUICK = {"largest_n": 1000, "n_test": 1000}
MNIST_VALIDATION = 10_000


def load() -> dict[str, nk.data.Dataset]:
    mnist = nk.data.mnist()
    rest = slice(MNIST_VALIDATION, None)
    return {
        "MNIST": mnist._replace(x_train=mnist.x_train[rest], y_train=mnist.y_train[rest]),
        "CIFAR-10": nk.data.cifar10(n_train=10_000),
    }


def compute(*, largest_n: int, n_test: int, noise_var: float) -> list[dict[str, Any]]:
    datasets, results = load(), []
    for paper in (row for row in PUBLISHED if row["n"] <= largest_n):
        data, n = datasets[paper["data"]], paper["n"]
        rows = nk.data.balanced(data.y_train, n) if n < len(data.y_train) else np.arange(n)
        x, x_test = map(nk.data.standardise_images, (data.x_train[rows], data.x_test[:n_test]))
        dense = nk.Dense(w_std=paper["w_var"] ** 0.5, b_std=paper["b_var"] ** 0.5)
        net = nk.Sequential(nk.Flatten(), *[dense, nk.Relu()] * paper["depth"], dense)
        posterior = nk.GP(nk.NNGP(net), noise_var).condition(x, nk.data.one_hot(data.y_train[rows]))
        accuracy = nk.data.accuracy(posterior.mean(x_test), data.y_test[:n_test])
        stderr = np.sqrt(accuracy * (1 - accuracy) / n_test)
        results.append({"data": paper["data"], "n": n, "accuracy": accuracy, "stderr": stderr})
        print(f"{paper['data']:9} n = {n:6,}: {accuracy:.2%}, published {paper['accuracy']:.2%}")
    return results


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(2)
    for ax, name in zip(panels, ("MNIST", "CIFAR-10"), strict=True):
        paper = [row for row in summary["published"] if row["data"] == name]
        ours = [row for row in summary["results"] if row["data"] == name]
        sizes, scores = [row["n"] for row in paper], [100 * row["accuracy"] for row in paper]
        nk.plots.theory(ax, sizes, scores, name="Lee et al. 2018", series=1)
        n, accuracy, stderr = np.transpose([(r["n"], r["accuracy"], r["stderr"]) for r in ours])
        nk.plots.points(ax, n, 100 * accuracy, 100 * stderr, name="nnkernels ± s.e.")
        ax.set_xscale("log")
        ax.minorticks_off()
        ax.set_xticks(sizes, [f"{size / 1000:g}k" if size >= 1000 else size for size in sizes])
        nk.plots.label(ax, "Training images", "Test accuracy, %", name)
    nk.plots.save(fig, out / "accuracy.png")


if __name__ == "__main__":
    runner.main("lee2018", compute, draw, SETTINGS, QUICK, PUBLISHED)
