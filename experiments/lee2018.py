"""Test accuracy of ReLU and tanh NNGPs on MNIST and CIFAR-10, beside Table 2 of Lee et al. 2018.

Deep Neural Networks as Gaussian Processes, arXiv:1711.00165v1. The hyperparameters are the paper's.
Its CIFAR-10 subsets are unknown; ours come from the first training batch.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner
from experiments.scoring import draw_curve, scored

ACTIVATIONS = {"ReLU": nk.Relu, "tanh": nk.Tanh}
COLUMNS = ("activation", "data", "n", "depth", "w_var", "b_var", "accuracy")
PUBLISHED: list[dict[str, Any]] = [
    dict(zip(COLUMNS, row, strict=True))
    for row in [
        ("ReLU", "MNIST", 100, 100, 1.79, 0.83, 0.7735),
        ("ReLU", "MNIST", 1000, 20, 1.45, 0.28, 0.9279),
        ("ReLU", "MNIST", 2000, 10, 1.11, 0.55, 0.9485),
        ("ReLU", "MNIST", 5000, 7, 0.61, 0.07, 0.9692),
        ("ReLU", "MNIST", 10000, 7, 0.61, 0.07, 0.9765),
        ("ReLU", "MNIST", 20000, 5, 1.62, 0.83, 0.9830),
        ("ReLU", "MNIST", 50000, 1, 0.10, 0.48, 0.9875),
        ("ReLU", "CIFAR-10", 1000, 7, 1.28, 0.00, 0.3608),
        ("ReLU", "CIFAR-10", 2000, 3, 4.16, 1.17, 0.3953),
        ("ReLU", "CIFAR-10", 5000, 3, 4.66, 1.03, 0.4454),
        ("ReLU", "CIFAR-10", 10000, 5, 2.97, 0.28, 0.4780),
        ("tanh", "MNIST", 100, 100, 3.14, 0.97, 0.7736),
        ("tanh", "MNIST", 1000, 20, 1.96, 0.62, 0.9266),
        ("tanh", "MNIST", 2000, 10, 1.79, 1.45, 0.9477),
        ("tanh", "MNIST", 5000, 3, 1.11, 0.00, 0.9693),
        ("tanh", "MNIST", 10000, 2, 1.62, 0.28, 0.9773),
        ("tanh", "MNIST", 20000, 1, 2.63, 0.00, 0.9836),
        ("tanh", "MNIST", 50000, 1, 1.28, 0.00, 0.9879),
        ("tanh", "CIFAR-10", 1000, 50, 2.97, 0.97, 0.3702),
        ("tanh", "CIFAR-10", 2000, 5, 4.66, 1.03, 0.3959),
        ("tanh", "CIFAR-10", 5000, 10, 3.65, 1.38, 0.4430),
        ("tanh", "CIFAR-10", 10000, 7, 3.48, 2.00, 0.4766),
    ]
]
SETTINGS = {"largest_n": 50_000, "n_test": 10_000, "noise_var": 1e-10}
QUICK = {"largest_n": 1000, "n_test": 250}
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
        w_std, b_std = paper["w_var"] ** 0.5, paper["b_var"] ** 0.5
        activation = ACTIVATIONS[paper["activation"]]()
        net = nk.architectures.mlp(paper["depth"], activation, w_std=w_std, b_std=b_std)
        gp, y = nk.GP(nk.NNGP(net), noise_var), nk.data.one_hot(data.y_train[rows])
        names = {name: paper[name] for name in COLUMNS[:3]}
        results.append(names | scored(gp, x, y, x_test, data.y_test[:n_test]))
        print(*names.values(), f"{results[-1]['accuracy']:.2%}, published {paper['accuracy']:.2%}")
    return results


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(2, 2)
    cases = itertools.product(ACTIVATIONS, ("MNIST", "CIFAR-10"))
    for ax, case in zip(panels, cases, strict=True):
        paper, ours = (
            [row for row in summary[part] if (row["activation"], row["data"]) == case]
            for part in ("published", "results")
        )
        sizes, scores = [row["n"] for row in paper], [100 * row["accuracy"] for row in paper]
        nk.plots.theory(ax, sizes, scores, name="Lee et al. 2018", series=1)
        draw_curve(ax, ours, "n", "nnkernels ± s.e.")
        nk.plots.log_axis(
            ax,
            "x",
            [size for size in sizes if size not in (2000, 5000, 20000) or case[1] != "MNIST"],
        )
        nk.plots.label(ax, "Training images", "Test accuracy, %", " on ".join(case))
    nk.plots.save(fig, out / "accuracy.png")


if __name__ == "__main__":
    runner.main("lee2018", compute, draw, SETTINGS, QUICK, PUBLISHED)
