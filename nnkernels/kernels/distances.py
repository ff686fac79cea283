"""Squared distances between all pairs of rows, by matrix products where those are accurate."""

from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.limit.windows import add_up
from nnkernels.precision import matmul

# Up to these numbers of features, subtracting is as fast as a matrix product.
FEW_FOR_VALUES, FEW_FOR_SLOPES = 16, 2


def squared_distances(first: jax.Array, second: jax.Array, lengthscale: Any) -> jax.Array:
    """|(a - b) / lengthscale|² for each row a of `first` and b of `second`."""
    scales = jnp.broadcast_to(1 / lengthscale, first.shape[1:]).astype(first.dtype)
    return (_by_feature if len(scales) <= FEW_FOR_SLOPES else _fastest)(first, second, scales)


@jax.custom_jvp
def _fastest(first: jax.Array, second: jax.Array, scales: jax.Array) -> jax.Array:
    if len(scales) <= FEW_FOR_VALUES:
        return _by_feature(first, second, scales)
    expanded, lengths = _expanded(first, second, scales)
    eps = jnp.finfo(expanded.dtype).eps
    # Inputs that are close, but many length-scales from the others, need the slow way. Copies must
    # lie at exactly 0, since a root would magnify their rounding error.
    return jax.lax.cond(
        (eps * lengths > eps**0.75 * jnp.maximum(expanded, 1)).any(),
        lambda: _by_row(first, second, scales),
        lambda: jnp.where(expanded > 8 * eps * lengths, expanded, 0),
    )


@_fastest.defjvp
def _fastest_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Slopes need only half the digits, so the products serve in nearly all cases."""
    extent = jnp.ptp(primals[0], 0) * primals[2]
    change = jax.lax.cond(
        (extent**2).sum() > jnp.finfo(extent.dtype).eps ** -0.5,
        lambda: jax.jvp(_by_row, primals, tangents)[1],
        lambda: jax.jvp(_expanded, primals, tangents)[1][0],
    )
    return _fastest(*primals), change


def _by_feature(first: jax.Array, second: jax.Array, scales: jax.Array) -> jax.Array:
    gaps = zip(first.T, second.T, scales, strict=True)
    return add_up([((a[:, None] - b) * scale) ** 2 for a, b, scale in gaps])


def _by_row(first: jax.Array, second: jax.Array, scales: jax.Array) -> jax.Array:
    return jax.lax.map(jax.checkpoint(lambda row: (((row - second) * scales) ** 2).sum(1)), first)


def _expanded(first: jax.Array, second: jax.Array, scales: jax.Array) -> tuple[jax.Array, ...]:
    """|a|² + |b|² - 2 a·b, and |a|² + |b|², in proportion to which it loses digits."""
    origin = jax.lax.stop_gradient(first.mean(0))
    a, b = (first - origin) * scales, (second - origin) * scales
    lengths = (a * a).sum(1)[:, None] + (b * b).sum(1)
    return lengths - 2 * matmul(a, b.T), lengths
