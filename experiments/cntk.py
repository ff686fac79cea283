"""The convolutional NTK on CIFAR-10, without pooling on 2,000 images and with it on very few.

Arora et al. 2019, arXiv:1904.11955, Table 1; and Arora et al. 2020, arXiv:1910.01663, as others
quote it. Neither says which images it used. Ours are the first of each class, and the channels are
standardised over the first training batch. A depth counts the convolutions and the readout.
"""

from pathlib import Path
from typing import Any

import numpy as np

import nnkernels as nk
from experiments import runner, scoring

PUBLISHED = {
    "flattened": {3: 0.4094, 4: 0.4254, 6: 0.4343, 11: 0.4342, 21: 0.4253},
    "pooled": {10: 0.1533, 20: 0.1879, 40: 0.2134, 80: 0.2548, 160: 0.3048},
}
SETTINGS = {
    "depths": [3, 4, 6, 11, 21],
    "n": 2000,
    "n_test": 10_000,
    "pooled_depth": 14,
    "pooled_sizes": [10, 20, 40, 80, 160],
    "pooled_n_test": 300,
}
QUICK = {
    "depths": [3, 4],
    "n": 200,
    "n_test": 200,
    "pooled_depth": 3,
    "pooled_sizes": [10, 20],
    "pooled_n_test": 20,
}


def pooled_network(depth: int) -> nk.Layer:
    """The first convolution and the readout do not train."""
    conv = nk.Conv((3, 3), w_std=2**0.5)
    body = nk.Repeat(depth - 2, conv, nk.Relu())
    return nk.Sequential(
        nk.Frozen(conv), nk.Relu(), body, nk.GlobalAvgPool(), nk.Frozen(nk.Dense())
    )


def compute(
    *,
    depths: list[int],
    n: int,
    n_test: int,
    pooled_depth: int,
    pooled_sizes: list[int],
    pooled_n_test: int,
) -> dict[str, Any]:
    cifar = scoring.standardised_channels(nk.data.cifar10(n_train=10_000))
    x, labels, *test = scoring.in_rounds(cifar, n, n_test)
    flattened = []
    for depth in depths:
        gp = nk.GP(nk.NTK(nk.architectures.cnn(depth - 1), dtype="float32"), noise_var=0)
        flattened.append({"depth": depth} | scoring.scored(gp, x, nk.data.one_hot(labels), *test))
        print(f"Depth {depth}: {flattened[-1]['accuracy']:.2%}")

    # The largest training set is cut into disjoint draws of each smaller one.
    pool = max(pooled_sizes)
    draws = [slice(start, start + size) for size in pooled_sizes for start in range(0, pool, size)]
    kernel = nk.NTK(pooled_network(pooled_depth), dtype="float32")
    scores = scoring.on_subsets(
        "cntk", kernel, scoring.in_rounds(cifar, pool, pooled_n_test), draws
    )

    def averaged(size: int) -> dict[str, Any]:
        own = [score for score in scores if score["n"] == size]
        means = {key: np.mean([score[key] for score in own]) for key in ("accuracy", "stderr")}
        return {"n": size, "draws": len(own), **means}

    return {"flattened": flattened, "pooled": [*map(averaged, pooled_sizes)]}


def draw(summary: nk.summaries.Summary, out: Path) -> None:
    fig, panels = nk.plots.figure(2)
    settings = summary["settings"]
    cases = [
        ("flattened", "depth", "Depth", f"No pooling, {settings['n']:,} training images"),
        ("pooled", "n", "Training images", f"Pooled, {settings['pooled_n_test']} test images"),
    ]
    for ax, (part, along, axis, title) in zip(panels, cases, strict=True):
        paper = summary["published"][part]
        scores = [100 * score for score in paper.values()]
        nk.plots.theory(ax, [*map(int, paper)], scores, name="Arora et al.", series=1)
        scoring.draw_curve(ax, summary["results"][part], along, "nnkernels ± s.e.")
        nk.plots.label(ax, axis, "Test accuracy, %", title)
    nk.plots.save(fig, out / "cntk.png")


if __name__ == "__main__":
    runner.main("cntk", compute, draw, SETTINGS, QUICK, PUBLISHED)
