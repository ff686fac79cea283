"""Kernels that depend on the distance between inputs alone."""

import abc
import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_constant,
    as_scale,
    example_shape,
    require_each_feature,
)
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.distances import squared_distances
from nnkernels.kernels.formula import Formula
from nnkernels.kernels.matern import matern
from nnkernels.kernels.periodogram import strongest_waves
from nnkernels.kernels.tuning import Glimpse, shaped_like


class Stationary(Formula):
    """variance * profile(r²), where r = |(x - x') / lengthscale|.

    A vector of length-scales gives one to each feature. The formulas are those of Rasmussen and
    Williams 2006, Gaussian Processes for Machine Learning, section 4.2.
    """

    lengthscale: Any
    variance: Scalar

    def __init__(self, lengthscale: Any = 1.0, variance: Scalar = 1.0):
        self.lengthscale = as_scale(lengthscale, "lengthscale", positive=True, vector=True)
        self.variance = as_scale(variance, "variance")

    @abc.abstractmethod
    def profile(self, squared_distance: jax.Array) -> jax.Array:
        """The correlation at this squared distance, in units of the length-scale."""

    @property
    def is_stationary(self) -> bool:
        return True

    def check(self, features: int) -> None:
        require_each_feature(self.lengthscale, "lengthscale", features)

    def pair(self, first: Any, second: Any) -> jax.Array:
        return self.variance * self.profile(squared_distances(first, second, self.lengthscale))

    def own(self, x: jax.Array) -> jax.Array:
        return jnp.full(len(x), self.variance, x.dtype)

    def per_feature(self, x: Inputs) -> Kernel:
        self.check(features := math.prod(example_shape(x)))
        return dataclasses.replace(self, lengthscale=np.ones(features) * np.array(self.lengthscale))

    def guess(self, data: Glimpse, variance: float) -> Self:
        n, features = data.features.shape
        # From the gap between neighbours to beyond the extent of the data.
        lengths = data.spread * math.sqrt(features) * data.factor(n ** (-1 / features), 3)
        lengthscale = shaped_like(lengths, self.lengthscale)
        return dataclasses.replace(self, lengthscale=lengthscale, variance=variance)


class RBF(Stationary):
    """variance * exp(-r² / 2), where r = |(x - x') / lengthscale|.

    >>> print(RBF(0.15)([0.0], [0.05, 0.15, 0.3]).round(4))
    [[0.946  0.6065 0.1353]]
    """

    def __init__(self, lengthscale: Any = 1.0, variance: Scalar = 1.0):
        super().__init__(lengthscale, variance)

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * squared_distance)


class Matern(Stationary):
    """variance * 2¹⁻ᵛ zᵛ Kᵥ(z) / Γ(ν), where z = sqrt(2ν) r. An infinite `nu` gives RBF.

    >>> print(Matern(0.5)([0.0], [1.0]).round(4))
    [[0.3679]]
    """

    nu: float = eqx.field(static=True)

    def __init__(self, nu: float, lengthscale: Any = 1.0, variance: Scalar = 1.0):
        super().__init__(lengthscale, variance)
        self.nu = math.inf if isinstance(nu, float) and nu == math.inf else as_constant(nu, "nu")

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return matern(self.nu, squared_distance)


class RationalQuadratic(Stationary):
    """variance * (1 + r² / (2 alpha))^-alpha, a mixture of RBF kernels of many length-scales."""

    alpha: Scalar

    def __init__(self, lengthscale: Any = 1.0, variance: Scalar = 1.0, alpha: Scalar = 1.0):
        super().__init__(lengthscale, variance)
        self.alpha = as_scale(alpha, "alpha", positive=True)

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-self.alpha * jnp.log1p(squared_distance / (2 * self.alpha)))


class Periodic(Stationary):
    """variance * exp(-2 Σ sin²(π (x - x') / period) / lengthscale²), summed over the features.

    That is RBF, once each feature is wound round a circle. `period` may be a vector too.
    """

    period: Any

    def __init__(self, period: Any = 1.0, lengthscale: Any = 1.0, variance: Scalar = 1.0):
        super().__init__(lengthscale, variance)
        self.period = as_scale(period, "period", positive=True, vector=True)

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * squared_distance)

    def check(self, features: int) -> None:
        super().check(features)
        require_each_feature(self.period, "period", features)

    def prepare(self, x: jax.Array) -> jax.Array:
        angles = 2 * math.pi * x / self.period
        return jnp.hstack([jnp.cos(angles), jnp.sin(angles)]) / jnp.tile(
            jnp.broadcast_to(self.lengthscale, x.shape[1:]), 2
        )

    def pair(self, first: Any, second: Any) -> jax.Array:
        return self.variance * self.profile(squared_distances(first, second, 1.0))

    def guess(self, data: Glimpse, variance: float) -> Self:
        pick = int(data.factor(1, 4)) - 1  # one of the three strongest
        waves = [strongest_waves(column, data.y, pick + 1) for column in data.features.T]
        periods = 1 / np.array([frequencies[pick] for frequencies, _ in waves])
        lengths = np.full(len(periods), math.sqrt(len(periods)) * data.factor(0.5, 3))
        return type(self)(
            shaped_like(periods, self.period), shaped_like(lengths, self.lengthscale), variance
        )
