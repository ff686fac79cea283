"""Empirical kernels, averaged over random parameters."""

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.checks import as_count
from nnkernels.nt.arguments import Axes, Get, precision_of
from nnkernels.nt.batching import batch
from nnkernels.nt.empirical import empirical_kernel_fn
from nnkernels.progress import track


def monte_carlo_kernel_fn(
    init_fn: Callable,
    apply_fn: Callable,
    key: jax.Array,
    n_samples: int | Iterable[int],
    batch_size: int = 0,
    device_count: int = -1,
    store_on_device: bool = True,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    *ntk: Any,
    **ntk_options: Any,
) -> Callable:
    """Given several `n_samples`, the function returns a generator of the means after each.

    The further arguments are those of `empirical_ntk_fn`. `nk.monte_carlo` is much faster for a
    native network, and gives standard errors.
    """
    single = isinstance(n_samples, numbers.Number)
    given: Any = [n_samples] if single else n_samples
    counts = {as_count(count, "n_samples") for count in given}
    kernel_fn = empirical_kernel_fn(apply_fn, trace_axes, diagonal_axes, *ntk, **ntk_options)

    def one(x1: Any, x2: Any, get: Get, params: Any, rng: Any, **options: Any) -> Any:
        return kernel_fn(x1, x2, get, params, rng=rng, **options)

    batched = batch(one, batch_size, device_count, store_on_device)

    def means(x1: Any, x2: Any, get: Get, options: dict[str, Any]) -> Iterator[Any]:
        rest, total, dtype = key, None, precision_of(x1)
        for count in track(range(1, max(counts) + 1), max(counts), "Networks"):
            rest, own = jax.random.split(rest)
            init_key, dropout_key = jax.random.split(own)
            params = init_fn(init_key, jax.tree.map(jnp.shape, x1))[1]
            sample = batched(x1, x2, get, params, dropout_key, **options)
            total = sample if total is None else jax.tree.map(jnp.add, total, sample)
            if count in counts:
                yield jax.tree.map(lambda leaf, n=count: (leaf / n).astype(dtype), total)

    def sampled_kernel_fn(x1: Any, x2: Any = None, get: Get = None, **apply_fn_kwargs: Any) -> Any:
        results = means(x1, x2, get, apply_fn_kwargs)
        return [*results].pop() if single else results

    return sampled_kernel_fn
