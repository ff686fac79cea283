"""The processor's arithmetic peak, and the operations that the headline workloads need."""

import functools

import numpy as np

from benchmarks.stopwatch import seconds
from nnkernels.limit.fused.compiler import Routine
from nnkernels.limit.fused.machine import LANES, Code
from nnkernels.progress import CORES, threaded_map

TURNS = 10**8

# For one pair of positions in one layer, and both kernels. An addition, a product and a square
# root count once each, and comparisons not at all. ReLU's polynomial has degree 9 or 20.
AFFINE, WINDOW, TANH = 5, 10, 250
RELU = {"float32": 36, "float64": 59}


def operations(name: str, dtype: str) -> int | None:
    """For one entry of the matrix. The first term is the product of the two inputs."""
    convolution, positions = WINDOW + AFFINE + RELU[dtype], 32 * 32
    return {
        "dense": 2 * 784 + 10 * (AFFINE + RELU[dtype]),
        "flat": positions * (6 + 21 * convolution),
        "pooled": positions**2 * (6 + 21 * convolution),
        "myrtle5": positions**2 * (6 + 2 * convolution + 2) + (16**4 + 8**4) * (convolution + 2),
        "tanh": 2 * 784 + 3 * (AFFINE + TANH),
    }.get(name)


@functools.cache
def peak(dtype: str) -> float:
    """Operations a second on all cores, in multiply-adds that wait for nothing."""
    return max(_rate(np.dtype(dtype), chains) for chains in (3, 6, 12))  # to fill the registers


def _rate(dtype: np.dtype, chains: int) -> float:
    code = Code(1, 0)
    half = code.constant(0.5, dtype)
    places = [code.address(code.pointers[0], half.type, chain) for chain in range(chains)]
    values = code.variables([code.load(place, align=4, typ=half.type) for place in places])
    with code.loop(0, TURNS):
        values.set([code.intrinsic("fmuladd", value, half, half) for value in values.get()])
    for value, place in zip(values.get(), places, strict=True):
        code.store(value, place, 4)
    kernel = Routine(code.text())
    kernel([np.ones(chains * LANES, dtype)])
    lanes = [np.ones(chains * LANES, dtype) for _ in range(CORES)]
    taken = seconds(lambda: [*threaded_map(lambda own: kernel([own]), lanes)])
    return 2 * TURNS * chains * LANES * CORES / taken
