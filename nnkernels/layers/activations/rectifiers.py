"""Activations that are homogeneous on each side of 0. All follow from the ReLU's two kernels."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Scalar, as_count, as_real
from nnkernels.layers.activations.arcsine import angle_over_sine
from nnkernels.layers.activations.base import ActivationLayer, Pair, cosine_and_margin, deviation


class Rectifier(ActivationLayer):
    """The base class of activations whose statistics are the deviation and its inverse."""

    def statistics(self, var: jax.Array) -> Pair:
        return deviation(var)


class Relu(Rectifier):
    """max(x, 0). With cos θ = c / sqrt(ab):

    E[φφ] = sqrt(ab) (sin θ + (π - θ) cos θ) / 2π, and E[φ'φ'] = (π - θ) / 2π.
    Cho and Saul 2009, Kernel Methods for Deep Learning.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        return _arc_cosine(cov, first, second)


class ABRelu(Rectifier):
    """Slope `left` below 0 and `right` above. That is left x + (right - left) relu(x), so:

    E[φφ] = left right c + (right - left)² E[relu relu], and E[φ'φ'] is its derivative in c.
    """

    left: Scalar
    right: Scalar

    def __init__(self, left: Scalar, right: Scalar):
        self.left, self.right = as_real(left, "left"), as_real(right, "right")

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jnp.where(x > 0, self.right, self.left)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        product, slope = _arc_cosine(cov, first, second)
        linear, kink = self.left * self.right, (self.right - self.left) ** 2
        return linear * cov + kink * product, linear + kink * slope


class LeakyRelu(ABRelu):
    """ABRelu(slope, 1)."""

    def __init__(self, slope: Scalar = 0.01):
        super().__init__(slope, 1.0)


class Abs(ABRelu):
    """ABRelu(-1, 1)."""

    def __init__(self) -> None:
        super().__init__(-1.0, 1.0)


class Sign(Rectifier):
    """sign(x). E[φφ] = 1 - 2θ / π. No gradient passes, so the NTK starts afresh behind it."""

    odd = True

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.sign(x)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        return 4 * _arc_cosine(cov, first, second)[1] - 1, jnp.zeros_like(cov)


class RectifiedMonomial(Rectifier):
    """xⁿ above 0, and 0 elsewhere. With E₀ = (π - θ) / 2π and E₁ the ReLU's:

    E[φφ] = Eₙ, where Eₖ₊₁ = (2k + 1) c Eₖ + k² (ab - c²) Eₖ₋₁; and E[φ'φ'] = n² Eₙ₋₁.
    These are the arc-cosine kernels of Cho and Saul 2009.
    """

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int):
        self.degree = as_count(degree, "degree", 0)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(x > 0, x**self.degree, 0)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        current, previous = _arc_cosine(cov, first, second)
        scale = first[0] * second[0]
        if self.degree == 0:
            return jnp.where(scale == 0, 0, previous), jnp.zeros_like(cov)
        determinant = (scale - cov) * (scale + cov)
        for k in range(1, self.degree):
            current, previous = (2 * k + 1) * cov * current + k**2 * determinant * previous, current
        return current, self.degree**2 * previous


@jax.custom_jvp
def _arc_cosine(cov: jax.Array, first: Pair, second: Pair) -> Pair:
    cosine, margin = cosine_and_margin(cov, first, second)
    sine = jnp.sqrt(margin * (2 - margin)) * (0.5 / math.pi)
    # The barrier makes XLA store the angle once, not recompute it in each loop that uses it.
    angle = jax.lax.optimization_barrier(sine * angle_over_sine(margin))
    slope = jnp.where(cosine < 0, angle, 0.5 - angle)
    snapped = jnp.where(cosine < 0, cosine, 1 - margin)
    return (snapped * slope + sine) * (first[0] * second[0]), slope


@_arc_cosine.defjvp
def _arc_cosine_jvp(primals: Any, tangents: Any) -> tuple[Pair, Pair]:
    """Finite everywhere: where two inputs are aligned, θ is at its least, and its slope is 0."""
    _, (std1, inverse1), (std2, inverse2) = primals
    d_cov, (d_std1, _), (d_std2, _) = tangents
    product, slope = _arc_cosine(*primals)
    cosine, margin = cosine_and_margin(*primals)
    aligned = margin == 0
    sine = jnp.sqrt(jnp.where(aligned, 1, margin * (2 - margin)))
    d_cosine = d_cov * inverse1 * inverse2 - cosine * (d_std1 * inverse1 + d_std2 * inverse2)
    d_scale = d_std1 * std2 + std1 * d_std2
    d_product = slope * d_cov + jnp.where(aligned, 0, sine * (0.5 / math.pi)) * d_scale
    d_slope = jnp.where(aligned, 0, (0.5 / math.pi) / sine) * d_cosine
    return (product, slope), (d_product, d_slope)
