"""The networks that are timed. Each computes both kernels between two standard normal sets."""

from typing import Any, NamedTuple

import numpy as np

import nnkernels as nk

SCALES: dict[str, Any] = {"w_std": 1.4, "b_std": 0.1}
IMAGE = (32, 32, 3)


class Workload(NamedTuple):
    """We compute an n x n matrix. The peer gets the best of its `batches`."""

    net: nk.Layer
    example: tuple[int, ...]
    n: int
    batches: tuple[int, ...]
    targets: tuple[float, float] | None = None  # speed-ups in float32 and float64
    kind: str = "array"  # or "masked", or "graphs"
    tolerance: float = 0  # if the peer is less accurate than its rounding

    def inputs(self, n1: int, n2: int, dtype: str) -> list[Any]:
        """The same leading rows, whatever the sizes are."""
        return [self._draw(seed, n, dtype) for seed, n in enumerate((n1, n2))]

    def _draw(self, seed: int, n: int, dtype: str) -> Any:
        values = np.random.default_rng(seed).standard_normal((n, *self.example)).astype(dtype)
        size, uniform = self.example[0], np.random.default_rng(seed + 2).uniform
        if self.kind == "masked":
            return nk.Masked(values, np.arange(size) < uniform(size / 2, size, (n, 1)))
        if self.kind == "graphs":
            return nk.Graphs(values, (uniform(size=(n, size, size)) < 0.15).astype(dtype))
        return values


def conv(*window: int, strides: int = 1, padding: str = "SAME") -> nk.Layer:
    return nk.Conv(window, strides=strides, padding=padding, **SCALES)


def network(*layers: nk.Layer) -> nk.Layer:
    return nk.Sequential(*layers, DENSE)


DENSE, RELU, ERF, POOL = nk.Dense(**SCALES), nk.Relu(), nk.Erf(), nk.AvgPool((2, 2))
FLATTEN, MEAN = nk.Flatten(), nk.GlobalAvgPool()
BLOCK = nk.Sequential(conv(3, 3), RELU)
SKIP = nk.Residual(RELU, conv(3, 3), RELU, conv(3, 3))
TANH = [DENSE, nk.Tanh()] * 3
MYRTLE5 = network(BLOCK, BLOCK, POOL, BLOCK, POOL, BLOCK, POOL, POOL, POOL, FLATTEN)
RESNET = network(conv(3, 3), SKIP, SKIP, RELU, conv(3, 3, strides=2), SKIP, SKIP, RELU, MEAN)

HEADLINE = {
    "dense": Workload(network(*[DENSE, RELU] * 10), (784,), 3000, (250, 500, 1000, 3000), (10, 7)),
    "flat": Workload(network(*[BLOCK] * 21, FLATTEN), IMAGE, 200, (4, 8, 16, 32), (30, 15)),
    "pooled": Workload(network(*[BLOCK] * 21, MEAN), IMAGE, 8, (1, 2), (100, 40)),
    "myrtle5": Workload(MYRTLE5, IMAGE, 20, (1, 2, 4), (50, 25)),
    "tanh": Workload(network(*TANH), (784,), 1500, (32, 100), (100, 50), tolerance=2e-3),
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


def drawn(seed: int) -> Workload:
    """A random architecture. Its target is a third of that of the headline with the same end."""
    rng = np.random.default_rng(seed)

    def pick(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    example, pooled = pick((28, 28, 1), (28, 28, 1), (100, 8)), seed % 2
    window, activation = [pick(3, 5)] * (len(example) - 1), pick(RELU, ERF, nk.Gelu())
    same = conv(*window)
    blocks = (
        [activation, same],
        [activation, conv(*window, strides=2)],
        [nk.Residual(activation, same, activation, same)],
        [nk.LayerNorm(), activation, same],
    )
    body = [layer for _ in range(rng.integers(3, 8)) for layer in pick(*blocks)]
    net = network(same, *body, activation, MEAN if pooled else FLATTEN)
    if len(example) == 2:
        n, batches = (100, (8, 24)) if pooled else (600, (32, 128))
    else:
        n, batches = (24, (1, 2)) if pooled else (300, (8, 32))
    float32, float64 = HEADLINE["pooled" if pooled else "flat"].targets or (0, 0)
    return Workload(net, example, n, batches, (float32 / 3, float64 / 3))


RANDOM = {f"random-{seed}": drawn(seed) for seed in range(10)}
TWICE, SMALL_IMAGE, SEQUENCE = (2, 2), (16, 16, 3), (32, 16)


def family(
    layers: list[nk.Layer], example: tuple[int, ...], n: int, *batches: int, **more: Any
) -> Workload:
    return Workload(network(*layers), example, n, batches, TWICE, **more)


def with_activation(activation: nk.Layer) -> Workload:
    return family([DENSE, activation] * 6, (20,), 3000, 300, 1500)


LOCAL = [nk.ConvLocal((3, 3), **SCALES), RELU] * 4
UPSAMPLE = [nk.ConvTranspose((3, 3), strides=2, **SCALES), RELU] * 2
NORMALISED = [conv(3, 3), nk.LayerNorm(), RELU, nk.Dropout(0.9)] * 4
GATED = [nk.Product(nk.Sequential(DENSE, ERF), DENSE), nk.Concat(BLOCK, DENSE)] * 2
RESIZED = [BLOCK, BLOCK, nk.ImageResize((11, 11)), BLOCK, nk.SumPool((2, 2)), nk.GlobalSumPool()]
ATTENDING = [DENSE, RELU, nk.Attention(**SCALES), RELU] * 2

FAMILIES = {
    "rectifiers": with_activation(nk.LeakyRelu(0.1)),
    "gelu": with_activation(nk.Gelu()),
    "sines": with_activation(nk.Sin(phase=0.3)),
    "polynomials": with_activation(nk.Polynomial([0.1, 0.5, 0.05])),
    "conv-local": family([*LOCAL, MEAN], SMALL_IMAGE, 64, 2, 8),
    "conv-transpose": family([*UPSAMPLE, FLATTEN], (8, 8, 3), 200, 16, 64),
    "normalisation": family([*NORMALISED, FLATTEN], SMALL_IMAGE, 300, 16, 64),
    "branches": family([*GATED, FLATTEN], SMALL_IMAGE, 300, 16, 64),
    "resize": family(RESIZED, SMALL_IMAGE, 32, 2, 8),
    "attention": family([*ATTENDING, MEAN], SEQUENCE, 128, 16, 64),
    "graphs": family(
        [DENSE, *[nk.Aggregate(), RELU, DENSE] * 3, MEAN], SEQUENCE, 128, 16, 64, kind="graphs"
    ),
    "masks": family([*[conv(3), RELU] * 4, MEAN], SEQUENCE, 128, 16, 64, kind="masked"),
}

# neural-tangents has none of these.
PEERLESS = {
    "rnn": Workload(network(nk.RNN(ERF, **SCALES)), SEQUENCE, 128, ()),
    "gru": Workload(network(nk.GRU(**SCALES)), (8, 16), 8, ()),
    "max-pool": Workload(network(BLOCK, nk.MaxPool((2, 2)), FLATTEN), (4, 4, 3), 8, ()),
    "sampled-attention": Workload(network(nk.Attention(scaling="1/sqrt(d)"), MEAN), (8, 16), 8, ()),
}

WORKLOADS = HEADLINE | FAMILIES | OTHERS | RANDOM | PEERLESS
