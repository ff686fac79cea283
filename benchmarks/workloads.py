"""The networks that are timed. Each computes both kernels between two standard normal sets."""

from typing import NamedTuple

import numpy as np

import nnkernels as nk

SCALES = {"w_std": 1.4, "b_std": 0.1}
IMAGE = (32, 32, 3)


class Workload(NamedTuple):
    """We compute an n x n matrix. The peer gets the best of its `batches`."""

    net: nk.Layer
    example: tuple[int, ...]
    n: int
    batches: tuple[int, ...]
    targets: tuple[float, float] | None = None  # speed-ups in float32 and float64

    def inputs(self, n1: int, n2: int, dtype: str) -> list[np.ndarray]:
        """The same leading rows, whatever the sizes are."""
        return [
            np.random.default_rng(seed).standard_normal((n, *self.example)).astype(dtype)
            for seed, n in enumerate((n1, n2))
        ]


def conv(*window: int, strides: int = 1, padding: str = "SAME") -> nk.Layer:
    return nk.Conv(window, strides=strides, padding=padding, **SCALES)


def network(*layers: nk.Layer) -> nk.Layer:
    return nk.Sequential(*layers, DENSE)


DENSE, RELU, ERF, POOL = nk.Dense(**SCALES), nk.Relu(), nk.Erf(), nk.AvgPool((2, 2))
FLATTEN, MEAN = nk.Flatten(), nk.GlobalAvgPool()
BLOCK = nk.Sequential(conv(3, 3), RELU)
SKIP = nk.Residual(RELU, conv(3, 3), RELU, conv(3, 3))
MYRTLE5 = network(BLOCK, BLOCK, POOL, BLOCK, POOL, BLOCK, POOL, POOL, POOL, FLATTEN)
RESNET = network(conv(3, 3), SKIP, SKIP, RELU, conv(3, 3, strides=2), SKIP, SKIP, RELU, MEAN)

HEADLINE = {
    "dense": Workload(network(*[DENSE, RELU] * 10), (784,), 3000, (250, 500, 1000, 3000), (6, 4)),
    "flat": Workload(network(*[BLOCK] * 21, FLATTEN), IMAGE, 200, (4, 8, 16, 32), (8, 4)),
    "pooled": Workload(network(*[BLOCK] * 21, MEAN), IMAGE, 8, (1, 2), (25, 10)),
    "myrtle5": Workload(MYRTLE5, IMAGE, 20, (1, 2, 4), (15, 8)),
}

# Shapes that the engine was not tuned on.
OTHERS = {
    "erf-mlp": Workload(network(*[DENSE, ERF] * 3), (20,), 3000, (500, 3000)),
    "conv7x7": Workload(network(*[conv(7, 7), RELU] * 7, FLATTEN), (28, 28, 1), 150, (8, 32)),
    "resnet": Workload(RESNET, (20, 20, 3), 20, (1, 4)),
    "circular": Workload(
        network(*[conv(3, 3, padding="CIRCULAR"), ERF] * 4, MEAN), (8, 8, 1), 100, (8, 32)
    ),
    "sequence": Workload(network(*[conv(5), RELU] * 6, MEAN), (100, 20), 60, (4, 16)),
    "volume": Workload(network(*[conv(3, 3, 3), RELU] * 4, FLATTEN), (12, 12, 12, 2), 100, (8, 32)),
}

WORKLOADS = HEADLINE | OTHERS
