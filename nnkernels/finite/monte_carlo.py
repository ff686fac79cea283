"""Kernels of finite networks, averaged over random parameters."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnkernels.checks import (
    Inputs,
    as_count,
    as_input_pair,
    as_key,
    count_rows,
    is_traced,
    require_finite,
)
from nnkernels.finite.empirical import DrawJob
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import find, input_signal
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit import tiles
from nnkernels.limit.results import Kernels, MonteCarloKernels
from nnkernels.memory import require_matrix_room
from nnkernels.precision import resolve_dtype
from nnkernels.progress import track


def kernel_draws(
    net: Layer,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    width: int,
    draws: int,
    key: jax.Array,
    dtype: DTypeLike | None = None,
) -> Iterator[Kernels]:
    """The empirical NNGP and NTK of `draws` independent networks, one network at a time."""
    x1, x2 = as_input_pair(x1, x2)
    net, width, draws = as_network(net), as_count(width, "width"), as_count(draws, "draws")
    input_signal(net, x1, x2)  # checks the kind of input, and any token ids
    if x2 is not None and find(net, "batchwise"):
        raise ArchitectureError("Its examples interact, so the kernels need x2=None.")
    key, dtype = as_key(key), resolve_dtype(dtype)
    require_matrix_room(count_rows(x1), count_rows(x1 if x2 is None else x2), 10 * dtype.itemsize)
    x1, x2 = jax.device_put((x1, x2))
    results: Iterator[Kernels] = (
        _one_draw(net, x1, x2, key, index, width, dtype) for index in range(draws)
    )
    if not is_traced(net, x1, x2, key):
        results = map(jax.block_until_ready, results)
    return track(results, draws, f"Networks of width {width}")


def monte_carlo(
    net: Layer,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    width: int,
    draws: int,
    key: jax.Array,
    dtype: DTypeLike | None = None,
) -> MonteCarloKernels:
    """The mean of `kernel_draws`, with standard errors. Memory does not grow with `draws`.

    At a finite width the mean differs from `net.kernels` by a bias of order 1 / width.
    """
    samples = kernel_draws(net, x1, x2, width=width, draws=draws, key=key, dtype=dtype)
    mean = jnp.stack(next(samples))
    spread = jnp.zeros_like(mean)
    for count, sample in enumerate(samples, start=2):
        mean, spread = _update(mean, spread, sample, count)
    stderr = spread / math.sqrt(draws * (draws - 1)) if draws > 1 else spread + jnp.inf
    return MonteCarloKernels(*mean, *stderr)


@functools.partial(jax.jit, static_argnames=("width", "dtype"))
def _one_draw(
    net: Layer, x1: Inputs, x2: Inputs | None, key: jax.Array, index: int, width: int, dtype: Any
) -> Kernels:
    first = x1, jnp.arange(count_rows(x1))
    second = None if x2 is None else (x2, count_rows(x1) + jnp.arange(count_rows(x2)))
    job = DrawJob.draw(net, width, jax.random.fold_in(key, index), first, dtype)
    if find(net, "batchwise"):
        features = job.prepare(first)
        return Kernels(*require_finite(job.pair(features, features)))
    return Kernels(*tiles.pairwise(job, first, second))


@jax.jit
def _update(mean: jax.Array, spread: jax.Array, sample: Kernels, count: Any) -> tuple[Any, Any]:
    """Welford's update. `spread` is the root of the summed squares, which alone could overflow."""
    step = jnp.stack(sample) - mean
    share = (1 / count).astype(mean.dtype)
    return mean + step * share, jnp.hypot(spread, step * jnp.sqrt(1 - share))
