"""`make bench-drop-in`: `nnkernels.nt` beside the native call and beside neural-tangents."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import measure, peer
from benchmarks.measure import Timing, isolated
from benchmarks.report import Row, duration, judged, print_table
from benchmarks.workloads import HEADLINE, WORKLOADS
from nnkernels import nt

MOST_OVERHEAD, LEAST_SPEED_UP, MOST_MEMORY_SHARE = 1.3, 4, 0.25
RIDGE = {"flattened": (100, 100, 28), "pooled": (10, 10, 16)}  # training and test images, and side
DEPTH = 4


def drop_in(name: str, jit: bool) -> Timing:
    workload = WORKLOADS[name]
    kernel_fn = peer.translate(workload.net, nt.stax)[2]

    def call(x1: Any, x2: Any) -> Any:
        return kernel_fn(x1, x2, ("nngp", "ntk"))

    inputs = workload.inputs(workload.n, workload.n, "float32")
    return measure.timed(jax.jit(call) if jit else call, *inputs)


def overhead(name: str) -> Row:
    native = isolated(measure.ours, name, "float32", *[WORKLOADS[name].n] * 2).steady_call
    ratios = (isolated(drop_in, name, jit).steady_call / native for jit in (False, True))
    return name, duration(native), *(judged(f"{r:.2f}", r <= MOST_OVERHEAD) for r in ratios)


def ridge_gradient(name: str, ours: bool) -> Timing:
    """Of a kernel ridge regression's loss, in its training images."""
    warnings.simplefilter("ignore", UserWarning)
    stax, predict = (nt.stax, nt.predict) if ours else map(peer.load, ("stax", "predict"))
    (n, m, side), rng = RIDGE[name], np.random.default_rng(0)
    layers = [stax.Conv(1, (3, 3), padding="SAME", W_std=1.4, b_std=0.1), stax.Relu()] * DEPTH
    head = stax.Flatten() if name == "flattened" else stax.GlobalAvgPool()
    kernel_fn, y = stax.serial(*layers, head, stax.Dense(1))[2], rng.normal(size=(n + m, 10))

    def loss(x: Any, x_test: Any) -> jax.Array:
        predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x, y[:n], diag_reg=1e-2)
        return ((predict_fn(x_test=x_test, get="ntk") - y[n:]) ** 2).mean()

    slopes = jax.jit(lambda x, x_test: [jax.grad(loss)(x, x_test)])
    return measure.timed(slopes, *(rng.normal(size=(rows, side, side, 1)) for rows in (n, m)))


def gradient_rows() -> Iterator[Row]:
    for name in RIDGE:
        ours, theirs = (isolated(ridge_gradient, name, own) for own in (True, False))
        speed_up, share = theirs.steady_call / ours.steady_call, ours.peak_bytes / theirs.peak_bytes
        yield (
            name,
            *(duration(timing.steady_call) for timing in (theirs, ours)),
            judged(f"{speed_up:.1f}x", speed_up >= LEAST_SPEED_UP),
            f"{theirs.peak_bytes / 1e9:.2f} GB",
            judged(f"{ours.peak_bytes / 1e9:.2f} GB", share < MOST_MEMORY_SHARE),
            f"{abs(ours.corner - theirs.corner).max() / abs(theirs.corner).max():.0e}",
        )


if __name__ == "__main__":
    print_table(("workload", "native", "drop-in", "under jit"), map(overhead, HEADLINE))
    header = "gradient", "peer", "ours", "speed-up", "peer's peak", "our peak", "difference"
    print_table(header, gradient_rows())
