"""Random choices of rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import as_constant

HELD_OUT, MOST_HELD = 0.15, 5000


def distinct_rows(key: jax.Array, n: int, count: int) -> jax.Array:
    """`count` different rows of n, at a cost that does not grow with n: one from each stretch."""
    first, second, third = jax.random.split(key, 3)
    edges = np.arange(count + 1) * n // count
    rows = jax.random.randint(first, (count,), edges[:-1], edges[1:]) + jax.random.randint(
        second, (), 0, n
    )
    return jnp.asarray(jax.random.permutation(third, rows % n))


def hold_out(n: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled rows to train on, and a `share` of all n, up to `MOST_HELD`, to validate on."""
    count = min(MOST_HELD, math.ceil(as_constant(share, "held_out", positive=False) * n))
    if share >= 1 or count > n - 2:
        raise ValueError(f"Holding out a share of {share} of {n} rows leaves too few to train on.")
    order = np.random.default_rng(seed).permutation(n)
    return order[count:], order[:count]
