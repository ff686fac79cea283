"""Activations, each with its Gaussian expectations in closed form."""

import abc
import math
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nnkernels.layers.arcsine import arcsine
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit.steps import Pointwise, Steps

Pair = tuple[jax.Array, jax.Array]


class ActivationLayer(Layer):
    """The base class of activations. A subclass gives φ as `__call__`, and `dual`."""

    odd: ClassVar[bool] = False  # an odd function of a centred Gaussian has mean zero

    @abc.abstractmethod
    def __call__(self, x: jax.Array) -> jax.Array:
        """φ(x)."""

    @abc.abstractmethod
    def dual(self, cov: jax.Array, first: Any, second: Any) -> Pair:
        """E[φ(u) φ(v)] and E[φ'(u) φ'(v)], given Cov(u, v) and the `statistics` of u and v."""

    def statistics(self, var: jax.Array) -> Any:
        """What `dual` needs of one input's variance, computed once an input. By default, `var`."""
        return var

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if not signal.gaussian:
            raise ArchitectureError(
                "its input is not Gaussian, so the limit is not known. "
                "Insert a Dense or Conv directly before it."
            )
        return (Pointwise(self),), replace(signal, gaussian=False, zero_mean=self.odd)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return self(x)


class Relu(ActivationLayer):
    """max(x, 0). For deviations s₁, s₂ and correlation cos θ:

    E[φφ] = s₁ s₂ (sin θ + (π - θ) cos θ) / 2π, and E[φ'φ'] = (π - θ) / 2π.
    Cho and Saul 2009, Kernel Methods for Deep Learning.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)

    def statistics(self, var: jax.Array) -> Pair:
        """The deviation and its inverse. Where there is no variance both are 0, with slope 0."""
        silent = var <= 0
        std = jnp.sqrt(jnp.where(silent, 1, var))
        return jnp.where(silent, 0, std), jnp.where(silent, 0, 1 / std)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        return _arc_cosine(cov, first, second)


def _cosine_and_sine(cov: jax.Array, first: Pair, second: Pair) -> Pair:
    cosine = cov * first[1] * second[1]
    # θ has infinite slope at ±1, where a rounding error would cost half the digits.
    aligned = jnp.abs(cosine) > 1 - 8 * jnp.finfo(cov.dtype).eps
    cosine = jnp.where(aligned, jnp.where(cosine < 0, -1, 1), cosine)
    return cosine, jnp.sqrt((1 - cosine) * (1 + cosine))


@jax.custom_jvp
def _arc_cosine(cov: jax.Array, first: Pair, second: Pair) -> Pair:
    cosine, sine = _cosine_and_sine(cov, first, second)
    slope = (math.pi / 2 + arcsine(cosine, 1 - jnp.abs(cosine))) * (0.5 / math.pi)
    return (cosine * slope + sine * (0.5 / math.pi)) * first[0] * second[0], slope


@_arc_cosine.defjvp
def _arc_cosine_jvp(primals: Any, tangents: Any) -> tuple[Pair, Pair]:
    """Finite everywhere: where two inputs are aligned, θ is at its least, and its slope is 0."""
    _, (std1, inverse1), (std2, inverse2) = primals
    d_cov, (d_std1, _), (d_std2, _) = tangents
    product, slope = _arc_cosine(*primals)
    cosine, _ = _cosine_and_sine(*primals)
    aligned = jnp.abs(cosine) == 1
    sine = jnp.sqrt(jnp.where(aligned, 1, (1 - cosine) * (1 + cosine)))
    d_cosine = d_cov * inverse1 * inverse2 - cosine * (d_std1 * inverse1 + d_std2 * inverse2)
    d_scale = d_std1 * std2 + std1 * d_std2
    d_product = slope * d_cov + jnp.where(aligned, 0, sine * (0.5 / math.pi)) * d_scale
    d_slope = jnp.where(aligned, 0, (0.5 / math.pi) / sine) * d_cosine
    return (product, slope), (d_product, d_slope)


class Erf(ActivationLayer):
    """The error function. With r = 1 / sqrt(1 + 2 var) and ρ = 2 r₁ r₂ cov:

    E[φφ] = (2 / π) arcsin ρ, and E[φ'φ'] = (4 / π) r₁ r₂ / sqrt(1 - ρ²).
    Williams 1997, Computing with Infinite Networks.
    """

    odd = True

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.lax.erf(x)

    def statistics(self, var: jax.Array) -> jax.Array:
        return 1 / jnp.sqrt(1 + 2 * var)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        rho = 2 * (cov * first * second)
        # At large variances 1 - ρ² is lost to rounding for aligned inputs, but is known for them.
        least = first**2 + second**2 * (1 - first**2)
        gap = (1 - rho) * (1 + rho)
        gap = jnp.where(gap < least + 16 * jnp.finfo(cov.dtype).eps, least, gap)
        angle = arcsine(rho, 0.5 * (gap + (1 - jnp.abs(rho)) ** 2))  # which equals 1 - |ρ|
        return (2 / math.pi) * angle, (4 / math.pi) * first * second * jax.lax.rsqrt(gap)
