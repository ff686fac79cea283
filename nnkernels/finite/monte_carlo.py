"""Kernels of finite networks, averaged over random parameters."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import (
    Inputs,
    as_choice,
    as_count,
    as_input_pair,
    as_inputs,
    as_key,
    count_rows,
    is_traced,
    require_finite,
)
from nnkernels.estimates import Moments
from nnkernels.finite.draws import METHODS, Draws
from nnkernels.kernels.base import Kernel
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import find, input_signal
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.jobs import OVERFLOW
from nnkernels.limit.results import Kernels, MonteCarloKernels
from nnkernels.limit.threaded import Compiled
from nnkernels.memory import affordable_workers, require_matrix_room
from nnkernels.precision import resolve_dtype
from nnkernels.progress import threaded_map, track


def kernel_draws(
    net: Layer,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    width: int,
    draws: int,
    key: jax.Array,
    dtype: DTypeLike | None = None,
    method: str = "auto",
) -> Iterator[Kernels]:
    """The empirical NNGP and NTK of `draws` independent networks, one network at a time.

    `method` is "networks" for Flax networks, "sampler" for the same distribution without weight
    matrices, or "auto" for whichever is cheaper.
    """
    x1, x2 = as_input_pair(x1, x2)
    series = _series(net, key, width, dtype, method, Kernels._fields)
    _require_fit(series, x1, x2)
    return map(Kernels._make, _each(series, "pairwise", as_count(draws, "draws"), x1, x2))


def monte_carlo(
    net: Layer,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    width: int,
    draws: int,
    key: jax.Array,
    dtype: DTypeLike | None = None,
    method: str = "auto",
) -> MonteCarloKernels:
    """The mean of `kernel_draws`, with standard errors. Memory does not grow with `draws`.

    At a finite width the mean differs from `net.kernels` by a bias of order 1 / width.
    """
    x1, x2 = as_input_pair(x1, x2)
    series = _series(net, key, width, dtype, method, Kernels._fields)
    _require_fit(series, x1, x2)
    moments = _moments(series, "pairwise", as_count(draws, "draws"), x1, x2)
    return MonteCarloKernels(*moments.mean, *moments.stderr())


class MonteCarloKernel(Kernel):
    """The base class of MonteCarloNNGP and MonteCarloNTK.

    Every call redraws the same networks from `key`, so all its matrices belong to one kernel.
    """

    series: Draws
    draws: int = eqx.field(static=True)

    def __init__(self, wanted: str, net: Layer, width: int, draws: int, key: jax.Array, dtype: Any):
        self.series = _series(net, key, width, dtype, "networks", (wanted,))
        self.draws = as_count(draws, "draws")
        if find(net, "batchwise") or find(net, "marks_own_input"):
            raise ArchitectureError(
                "With Dropout, BatchNorm or AcrossExamples, a finite network's output is no "
                "function of one input, so it gives no kernel. Use monte_carlo for one matrix."
            )

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        _require_fit(self.series, x1, x2)
        return _moments(self.series, "pairwise", self.draws, x1, x2).mean[0]

    def diag(self, x: Inputs) -> jax.Array:
        x = as_inputs(x, "x")
        input_signal(self.series.net, x)
        return _moments(self.series, "diagonal", self.draws, x).mean[0]


class MonteCarloNNGP(MonteCarloKernel):
    """The mean NNGP of `draws` networks of this `width`. One draw gives random features."""

    def __init__(
        self, net: Layer, *, width: int, draws: int, key: jax.Array, dtype: DTypeLike | None = None
    ):
        super().__init__("nngp", net, width, draws, key, dtype)


class MonteCarloNTK(MonteCarloKernel):
    """The mean NTK of `draws` networks of this `width`."""

    def __init__(
        self, net: Layer, *, width: int, draws: int, key: jax.Array, dtype: DTypeLike | None = None
    ):
        super().__init__("ntk", net, width, draws, key, dtype)


def _series(
    net: Layer, key: jax.Array, width: int, dtype: Any, method: str, wanted: tuple[str, ...]
) -> Draws:
    net, method = as_network(net), as_choice(method, "method", METHODS)
    if method == "sampler" and find(net, "batchwise"):
        raise ArchitectureError('Its examples interact, so the sampler does not apply. Use "auto".')
    return Draws(net, as_key(key), as_count(width, "width"), resolve_dtype(dtype), method, wanted)


def _require_fit(series: Draws, x1: Inputs, x2: Inputs | None) -> None:
    input_signal(series.net, x1, x2)  # checks the kind of input, and any token ids
    if x2 is not None and find(series.net, "batchwise"):
        raise ArchitectureError("Its examples interact, so the kernels need x2=None.")
    n1, n2 = count_rows(x1), count_rows(x1 if x2 is None else x2)
    require_matrix_room(n1, n2, 5 * len(series.wanted) * series.dtype.itemsize)


def _each(series: Draws, name: str, count: int, *inputs: Inputs) -> Iterator[Any]:
    """The results of a method of `series`, draw by draw, on as many cores as memory allows."""
    if is_traced(series, inputs):
        return (_one(series, name, index, *inputs) for index in range(count))
    inputs = jax.device_put(inputs)
    draw = Compiled(series, name, np.int32(0), *inputs)
    what = f"A draw of width {series.width:,} on these inputs"
    workers = affordable_workers(draw.working_bytes, what, "Use fewer rows, or a smaller width.")
    results = threaded_map(lambda index: draw(np.int32(index), *inputs), range(count), workers)
    finite = (require_finite(kernels, OVERFLOW) for kernels in results)
    return track(finite, count, f"Networks of width {series.width:,}")


def _moments(series: Draws, name: str, count: int, *inputs: Inputs) -> Moments:
    if is_traced(series, inputs):
        one = jax.checkpoint(lambda index: _one(series, name, index, *inputs))
        start = Moments.like(jax.eval_shape(one, 0))
        return jax.lax.scan(lambda seen, i: (seen.add(one(i)), None), start, jnp.arange(count))[0]
    samples = _each(series, name, count, *inputs)
    first = next(samples)
    return functools.reduce(Moments.add, samples, Moments.like(first).add(first))


@functools.partial(jax.jit, static_argnames="name")
def _one(series: Draws, name: str, index: Any, *inputs: Inputs) -> Any:
    return require_finite(getattr(series, name)(index, *inputs), OVERFLOW)
