"""Continuous functions made of a few lines and parabolas, such as relu6, hard tanh and hard swish.

With gₚ(x) = max(x, 0)ᵖ / p!, each of g₂, g₁, the step g₀ and Dirac's g₋₁ is the derivative of the
one before it.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, owens_t

from nnkernels.layers.activations.base import Pair, cosine_and_margin, deviation
from nnkernels.layers.activations.terms import Means, sum_over_pairs, with_quadratic
from nnkernels.precision import resolve_dtype

FAR = 40  # deviations, where a Gaussian's density underflows


class Hinge(NamedTuple):
    """Σₚ weightsₚ gₚ(side x - knot), for p from 1. `side` is ±1, and `knot` is at least 0."""

    side: Any
    knot: Any
    weights: Any


@dataclass(frozen=True)
class Spline:
    """φ(x) = p₀ + p₁ x + p₂ x² + Σ hinges, which open away from 0 so that little cancels there."""

    quadratic: tuple[float, ...]
    hinges: tuple[Hinge, ...]
    error: float
    max_variances: tuple[float, float]  # in float32, and in float64

    @property
    def max_variance(self) -> float:
        return self.max_variances[resolve_dtype() == np.float64]

    def statistics(self, var: jax.Array) -> _Own:
        var = var.astype(resolve_dtype())  # at large variances the hinges cancel each other
        std, inverse = deviation(var)
        means = [jnp.zeros_like(var)] * 3
        for hinge in self.hinges:
            moments = _moments(-_standardised(hinge.knot, inverse), 1, len(hinge.weights))
            for order in range(3):
                for p, weight in enumerate(hinge.weights, start=1 - order):
                    scale = inverse if p < 0 else std**p
                    means[order] += hinge.side**order * weight * scale * moments[p]
        return _Own(var, Means(*means))

    def dual(self, cov: jax.Array, first: _Own, second: _Own) -> Pair:
        c = cov.astype(first.var.dtype)
        hinges = Hinge(*(np.array(part, c.dtype) for part in zip(*self.hinges, strict=True)))
        of_pair = functools.partial(_of_hinges, c, deviation(first.var), deviation(second.var))
        product, slope = sum_over_pairs(of_pair, c, hinges, hinges)
        sums = product - first.means.value * second.means.value, slope
        product, slope = with_quadratic(self.quadratic, c, sums, first, second)
        return product.astype(cov.dtype), slope.astype(cov.dtype)


class _Own(NamedTuple):
    var: jax.Array
    means: Means


def _of_hinges(c: jax.Array, first: Pair, second: Pair, one: Hinge, two: Hinge) -> Pair:
    sign, degree = one.side * two.side, len(one.weights)
    h, k = _standardised(one.knot, first[1]), _standardised(two.knot, second[1])
    moments = _joint_moments(h, k, *cosine_and_margin(sign * c, first, second), degree)

    def total(lowest: int) -> Any:
        return sum(
            left * right * first[0] ** p * second[0] ** q * moments[p, q]
            for p, left in enumerate(one.weights, start=lowest)
            for q, right in enumerate(two.weights, start=lowest)
        )

    return total(1), sign * total(0)


def _standardised(knot: Any, inverse: jax.Array) -> jax.Array:
    """The knot in deviations. It is kept above 0, since Owen's formula divides by it."""
    least = jnp.finfo(inverse.dtype).eps
    return jnp.where(inverse > 0, jnp.clip(knot * inverse, least, FAR), FAR)


def _moments(z: jax.Array, std: Any, degree: int) -> dict[int, jax.Array]:
    """E[gₚ(x)] by p from -1, for a Gaussian x with the mean z std."""
    found = {-1: jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi) / std, 0: ndtr(z)}
    for p in range(degree):
        found[p + 1] = (z * std * found[p] + std * std * found[p - 1]) / (p + 1)
    return found


def _joint_moments(
    h: jax.Array, k: jax.Array, rho: jax.Array, margin: jax.Array, degree: int
) -> dict[tuple[int, int], jax.Array]:
    """m(p, q) = E[gₚ(u - h) g_q(v - k)], for standard normal u and v with correlation ρ.

    m(0, 0) is the sum of Φ(-h) / 2 - T(h, (k - ρh) / (h sqrt(1 - ρ²))) and its mirror image. Owen
    1956. Stein's lemma gives the rest: (p + 1) m(p+1, q) = m(p-1, q) + ρ m(p, q-1) - h m(p, q).
    """
    aligned = margin == 0
    sine = jnp.sqrt(jnp.where(aligned, jnp.finfo(rho.dtype).eps ** 2, margin * (2 - margin)))

    def edge(h: jax.Array, k: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """One half of m(0, 0), and m(-1, q) by q, which is a moment of v given u = h."""
        shift = jnp.where(rho > 0, (h - k) - margin * h, rho * h - k)  # ρh - k, without cancelling
        # Between aligned inputs rounding must not decide on which side of its knot v lies.
        tied = jnp.abs(shift) < 32 * jnp.finfo(rho.dtype).eps * (h + k)
        z = jnp.where(aligned & tied, 0, shift / sine)
        ratio = jnp.where(aligned, jax.lax.stop_gradient(z / h), z / h)
        given, density = _moments(z, sine, degree), _moments(-h, 1, 0)
        half = density[0] / 2 + owens_t(h, ratio)
        return half, [density[-1] * given[q] for q in range(degree + 1)]

    (half1, given1), (half2, given2) = edge(h, k), edge(k, h)
    m = {(0, 0): half1 + half2}
    for p in range(degree + 1):
        m[-1, p], m[p, -1] = given1[p], given2[p]
    for q in range(degree):
        m[0, q + 1] = (m[0, q - 1] + rho * m[-1, q] - k * m[0, q]) / (q + 1)
    for p in range(degree):
        for q in range(degree + 1):
            m[p + 1, q] = (m[p - 1, q] + rho * m[p, q - 1] - h * m[p, q]) / (p + 1)
    return m
