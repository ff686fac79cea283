"""Activations made of the error function."""

import math
from typing import Any

import jax

from nnkernels.checks import Scalar, as_offset, as_real, as_scale
from nnkernels.layers.activations.base import ActivationLayer, Pair
from nnkernels.layers.activations.blurred import Blurred, blurred, correlation
from nnkernels.layers.activations.numerical import Activation


class Erf(ActivationLayer):
    """scale * erf(rate * x) + offset. For plain erf, with D = (1 + 2a)(1 + 2b):

    E[φφ] = (2 / π) arcsin(2c / sqrt(D)), and E[φ'φ'] = (4 / π) / sqrt(D - 4c²).
    Williams 1997, Computing with Infinite Networks.
    """

    scale: Scalar
    rate: Scalar
    offset: Scalar | None

    def __init__(self, scale: Scalar = 1.0, rate: Scalar = 1.0, offset: Scalar = 0.0):
        self.scale = as_real(scale, "scale")
        self.rate = as_scale(rate, "rate", positive=True)
        self.offset = as_offset(offset, "offset")

    @property
    def zero_mean(self) -> bool:
        return self.offset is None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * jax.lax.erf(self.rate * x) + (0 if self.offset is None else self.offset)

    def statistics(self, var: jax.Array) -> Blurred:
        return blurred(var, 0.5 / self.rate**2)

    def dual(self, cov: jax.Array, first: Blurred, second: Blurred) -> Pair:
        _, gap, angle = correlation(cov, first, second)
        factor = self.scale**2 * (2 / math.pi)
        product = factor * angle if self.offset is None else factor * angle + self.offset**2
        return product, factor * first.inverse * second.inverse * jax.lax.rsqrt(gap)


class SigmoidLike(Erf):
    """The erf that neural-tangents offers in place of the logistic function. `Sigmoid` is exact."""

    def __init__(self) -> None:
        super().__init__(0.5, 1 / 2.4020563531719796, 0.5)


class Gelu(ActivationLayer):
    """x Φ(x). With r = (1 + a)^-½, s = (1 + b)^-½, ρ = c r s and g = 1 - ρ²:

    E[φφ] = c (1/4 + arcsin ρ / 2π) + r s (ρ² + a b g) / (2π sqrt(g)), and
    E[φ'φ'] = 1/4 + arcsin ρ / 2π + ρ (r² + s² + r² s² / g) / (2π sqrt(g)).
    Tsuchida et al. 2021, arXiv:2002.08517.

    With `approximate`, it is the form with tanh, whose kernels are fitted as by `Activation`.
    """

    approximation: Activation | None

    def __init__(self, approximate: bool = False):
        self.approximation = Activation(jax.nn.gelu) if approximate else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=self.approximation is not None)

    def statistics(self, var: jax.Array) -> Any:
        if self.approximation:
            return self.approximation.statistics(var)
        own = blurred(var, 1)
        return own, var * own.inverse

    def dual(self, cov: jax.Array, first: tuple, second: tuple) -> Pair:
        if self.approximation:
            return self.approximation.dual(cov, first, second)
        (one, size1), (two, size2) = first, second
        rho, gap, angle = correlation(cov, one, two)
        both_open, density = 0.25 + angle * (0.5 / math.pi), jax.lax.rsqrt(gap) * (0.5 / math.pi)
        inverses = one.inverse * two.inverse
        product = cov * both_open + density * (rho**2 * inverses + size1 * size2 * gap)
        return product, both_open + density * rho * (one.share + two.share + inverses**2 / gap)
