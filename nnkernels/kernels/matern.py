"""The Matérn correlation for any smoothness ν, as a function of the squared distance."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.interpolate import CubicSpline

from nnkernels.polynomials import horner
from nnkernels.spectrum import square_root

LARGEST_CLOSED_FORM = 10.5
LIKE_RBF = 1e12  # beyond this ν, the two differ by less than the table's error
FIRST_KNOT, KNOT_GAP = -80.0, 0.01  # in log r²
FAR = 800.0  # exp(-z) is 0 from here


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _smooth(nu: float, squared: jax.Array) -> jax.Array:
    return _evaluated(nu, squared)


@_smooth.defjvp
def _smooth_jvp(nu: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """From d(zᵛ Kᵥ)/dz = -zᵛ Kᵥ₋₁. Unlike the slope of the root, this is right at r = 0."""
    (squared,), ratio = primals, nu / (nu - 1)
    return _smooth(nu, squared), -ratio / 2 * matern(nu - 1, ratio * squared) * tangents[0]


def matern(nu: float, squared: jax.Array) -> jax.Array:
    if nu > LIKE_RBF:
        return jnp.exp(-0.5 * squared)
    return _smooth(nu, squared) if nu > 1 else _evaluated(nu, squared)


def _evaluated(nu: float, squared: jax.Array) -> jax.Array:
    if nu % 1 == 0.5 and nu <= LARGEST_CLOSED_FORM:
        p, z = int(nu), jnp.minimum(square_root(2 * nu * squared), FAR)
        terms = [2**k * math.comb(p, k) / math.perm(2 * p, k) for k in range(p + 1)]
        return horner(terms, z) * jnp.exp(-z)
    pieces = jnp.asarray(_table(nu), squared.dtype)
    place = (jnp.log(jnp.where(squared > 0, squared, 1)) - FIRST_KNOT) / KNOT_GAP
    place = place.clip(0, pieces.shape[1] - 1)
    knot = place.astype(jnp.int32)
    offset = (place - knot) * KNOT_GAP
    loss = horner([row[knot] for row in pieces][::-1], offset)
    return jnp.where(squared > 0, 1 - loss, 1).clip(0)


@functools.lru_cache(maxsize=32)
def _table(nu: float) -> np.ndarray:
    """A cubic spline of 1 - k in log r², which is within 1e-10.

    k(r) is the mean of exp(-r² / 2u) over u ~ Gamma(ν, rate ν). The trapezoidal rule in log u
    converges geometrically, and does not overflow where Kᵥ would.
    """
    step = min(0.25, 0.5 / math.sqrt(nu))
    t = np.arange(-480, (math.log1p(50 / nu) + 10 * step * (nu > 1)) / step + 20) * step
    weights = np.exp(nu * (t - np.expm1(t)))
    weights[0] /= -math.expm1(-nu * step)  # all nodes further left, whose terms are the same
    knots = np.arange(FIRST_KNOT, math.log(200 + 2000 / nu), KNOT_GAP)
    loss = -np.expm1(-0.5 * np.exp(knots[:, None] - t)) @ (weights / weights.sum())
    return CubicSpline(knots, loss).c
