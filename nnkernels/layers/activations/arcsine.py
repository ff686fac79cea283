"""Inverse sines that vectorise: a square root, and a polynomial fitted to the precision."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from nnkernels.polynomials import estrin

# The least degrees that reach rounding.
ARCSINE_DEGREE = {np.dtype(np.float32): 4, np.dtype(np.float64): 11}
RATIO_DEGREE = {np.dtype(np.float32): 9, np.dtype(np.float64): 20}


@jax.custom_jvp
def arcsine(x: jax.Array, margin: jax.Array) -> jax.Array:
    """arcsin(x) to a few units in the last place, given `margin` = 1 - |x|.

    Above 1/2 it uses arcsin|x| = π/2 - 2 arcsin(sqrt(margin / 2)), so one polynomial on [0, 1/2]
    serves the whole range, and a caller who knows the margin well loses no digits at the ends.
    """
    small = margin > 0.5
    square = jnp.where(small, x * x, 0.5 * margin)
    root = jnp.where(small, jnp.abs(x), jnp.sqrt(0.5 * margin))
    angle = root + root * square * estrin(_coefficients(x.dtype), square)
    angle = jnp.where(small, angle, math.pi / 2 - 2 * angle)
    # The barrier makes XLA store the angle once, not recompute it in each loop that uses it.
    return jax.lax.optimization_barrier(jnp.where(x < 0, -angle, angle))


@arcsine.defjvp
def _arcsine_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, margin), (dx, d_margin) = primals, tangents
    inside = margin > 0  # the ends are reached only by clipping, where x does not move
    slope = jnp.where(inside, jax.lax.rsqrt(jnp.where(inside, margin * (2 - margin), 1)), 0)
    return arcsine(x, margin), slope * jnp.where(margin > 0.5, dx, -jnp.sign(x) * d_margin)


def angle_over_sine(margin: jax.Array) -> jax.Array:
    """θ / sin θ for an acute angle, given `margin` = 1 - cos θ. It spares a second square root."""
    return estrin(_ratio_coefficients(margin.dtype), margin)


@functools.cache
def _coefficients(dtype: np.dtype) -> list[float]:
    """R in arcsin(r) = r + r³ R(r²)."""
    taylor = [math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in range(1, 40)]
    return _shortened(taylor, 0.25, ARCSINE_DEGREE[dtype])


@functools.cache
def _ratio_coefficients(dtype: np.dtype) -> list[float]:
    taylor = [2**k / math.comb(2 * k, k) / (2 * k + 1) for k in range(60)]
    return _shortened(taylor, 1, RATIO_DEGREE[dtype])


def _shortened(taylor: list[float], end: float, degree: int) -> list[float]:
    """A series on [0, end], cut short in the Chebyshev basis."""
    short = Polynomial(taylor).convert(kind=Chebyshev, domain=[0, end]).cutdeg(degree)
    return short.convert(kind=Polynomial).coef.tolist()
