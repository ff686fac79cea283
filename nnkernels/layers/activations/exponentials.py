"""Activations made of exponentials and sines.

Han et al. 2022, Fast Neural Kernel Embeddings for General Activations, arXiv:2209.04121.
"""

import math

import jax
import jax.numpy as jnp

from nnkernels.checks import Scalar, as_offset, as_real, as_scale
from nnkernels.layers.activations.base import ActivationLayer, Pair, clipped, deviation, with_slope
from nnkernels.polynomials import estrin


class Sin(ActivationLayer):
    """scale * sin(rate * x + phase). At scale and rate 1, with p the phase:

    E[φφ] = exp(-(a + b) / 2) (cos² p sinh c + sin² p cosh c). E[φ'φ'] swaps sinh and cosh.
    """

    scale: Scalar
    rate: Scalar
    phase: Scalar | None

    def __init__(self, scale: Scalar = 1.0, rate: Scalar = 1.0, phase: Scalar = 0.0):
        self.scale, self.rate = as_real(scale, "scale"), as_real(rate, "rate")
        self.phase = as_offset(phase, "phase")

    @property
    def zero_mean(self) -> bool:
        return self.phase is None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * jnp.sin(self.rate * x + (0 if self.phase is None else self.phase))

    def statistics(self, var: jax.Array) -> Pair:
        half = 0.5 * self.rate**2 * var
        return half, jnp.exp(-half)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        squared = self.rate**2
        sinh, cosh = _damped_sinh_and_cosh(
            squared * cov, first[0] + second[0], first[1] * second[1]
        )
        mixed = 0 if self.phase is None else jnp.sin(self.phase) ** 2 * (cosh - sinh)
        return self.scale**2 * (sinh + mixed), self.scale**2 * squared * (cosh - mixed)


class Cos(Sin):
    """scale * cos(rate * x + phase)."""

    def __init__(self, scale: Scalar = 1.0, rate: Scalar = 1.0, phase: Scalar = 0.0):
        super().__init__(scale, rate, as_real(phase, "phase") + math.pi / 2)


class Rbf(Sin):
    """The sine for which E[φφ] = exp(-gamma (a + b - 2c)). Rahimi and Recht 2007."""

    def __init__(self, gamma: Scalar = 1.0):
        super().__init__(math.sqrt(2), (2 * as_scale(gamma, "gamma")) ** 0.5, math.pi / 4)


class Exp(ActivationLayer):
    """scale * exp(rate * x). E[φφ] = scale² exp(rate² (c + (a + b) / 2))."""

    scale: Scalar
    rate: Scalar

    def __init__(self, scale: Scalar = 1.0, rate: Scalar = 1.0):
        self.scale, self.rate = as_real(scale, "scale"), as_real(rate, "rate")

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * jnp.exp(self.rate * x)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        product = self.scale**2 * jnp.exp(self.rate**2 * (cov + 0.5 * (first + second)))
        return product, self.rate**2 * product


class ExpNormalized(ActivationLayer):
    """E[φφ] = sqrt(ab) exp(gamma (ρ + shift)), for the correlation ρ.

    Its finite form is s exp(sqrt(gamma) x / s + gamma (shift - 1) / 2), with s the root mean square
    over channels. Shankar et al. 2020, arXiv:2003.02237.
    """

    elementwise = False
    gamma: Scalar
    shift: Scalar

    def __init__(self, gamma: Scalar = 1.0, shift: Scalar = -1.0):
        self.gamma, self.shift = as_scale(gamma, "gamma"), as_real(shift, "shift")

    def __call__(self, x: jax.Array) -> jax.Array:
        std, inverse = deviation((x * x).mean(-1, keepdims=True))
        return std * jnp.exp(self.gamma**0.5 * x * inverse + self.gamma * (self.shift - 1) / 2)

    def statistics(self, var: jax.Array) -> Pair:
        return deviation(var)

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        growth = jnp.exp(self.gamma * (clipped(cov * first[1] * second[1], 1) + self.shift))
        return first[0] * second[0] * growth, self.gamma * growth


class Gaussian(ActivationLayer):
    """scale * exp(rate * x²). With D = (1 - 2 rate a)(1 - 2 rate b) - 4 rate² c²:

    E[φφ] = scale² / sqrt(D), and E[φ'φ'] = 4 rate² c E[φφ] / D. They need 4 rate a < 1.
    """

    scale: Scalar
    rate: Scalar

    def __init__(self, scale: Scalar = 1.0, rate: Scalar = -1.0):
        self.scale, self.rate = as_real(scale, "scale"), as_real(rate, "rate")

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * jnp.exp(self.rate * x * x)

    def statistics(self, var: jax.Array) -> jax.Array:
        return jnp.where(4 * self.rate * var < 1, var, jnp.nan)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        tilt = 1 - 2 * self.rate * (first + second) + 4 * self.rate**2 * _det(cov, first, second)
        product = self.scale**2 * jax.lax.rsqrt(tilt)
        return product, 4 * self.rate**2 * cov * product / tilt


class Gabor(ActivationLayer):
    """exp(-x²) sin x. The envelope tilts the Gaussian, which leaves the formula of `Sin`.

    With d = ab - c² and D = 1 + 2a + 2b + 4d: E[φφ] = exp(-(a + b + 4d) / 2D) sinh(c / D) /
    sqrt(D).
    """

    odd = True

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.exp(-x * x) * jnp.sin(x)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        def expectation(c: jax.Array) -> jax.Array:
            det = _det(c, first, second)
            tilt = 1 + 2 * (first + second) + 4 * det
            exponent = (0.5 * (first + second) + 2 * det) / tilt
            sinh, _ = _damped_sinh_and_cosh(c / tilt, exponent, jnp.exp(-exponent))
            return sinh * jax.lax.rsqrt(tilt)

        return with_slope(expectation, cov)


def _det(cov: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """ab - c², which is exactly 0 for aligned inputs."""
    det = first * second - cov * cov
    return _snapped(det, first * second)


def _snapped(difference: jax.Array, size: jax.Array) -> jax.Array:
    """A difference that cannot be negative, set to 0 where it is mere rounding. Its slope stays."""
    lost = difference < 16 * jnp.finfo(difference.dtype).eps * size
    return difference - jnp.where(lost, jax.lax.stop_gradient(difference), 0)


def _damped_sinh_and_cosh(x: jax.Array, exponent: jax.Array, damping: jax.Array) -> Pair:
    """sinh x and cosh x, times `damping` = exp(-exponent), without overflow or cancellation."""
    size = jnp.where(x < 0, -x, x)
    # The barrier makes XLA compute the exponential once for both kernels.
    larger = jax.lax.optimization_barrier(jnp.exp(-_snapped(exponent - size, size)))
    smaller = damping * (damping / jnp.maximum(larger, jnp.finfo(x.dtype).tiny ** 0.5))
    near = jnp.where(size < 0.125, x, 0)
    series = damping * near * estrin([1 / math.factorial(k) for k in range(1, 10, 2)], near * near)
    difference = 0.5 * jnp.where(x < 0, smaller - larger, larger - smaller)
    return jnp.where(size < 0.125, series, difference), 0.5 * (larger + smaller)
