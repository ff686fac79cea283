"""Kernels that depend on the distance between inputs alone."""

import abc
import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, Scalar, as_scale, example_shape
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.limit.jobs import Job
from nnkernels.limit.windows import add_up
from nnkernels.precision import matmul, resolve_dtype

FEW_FEATURES = 16  # up to here, subtracting is as fast as a matrix product


class Stationary(TiledKernel):
    """variance * profile(r²), where r = |(x - x') / lengthscale|.

    A vector of length-scales gives one to each feature. Images count as flat vectors.
    """

    lengthscale: Any = 1.0
    variance: Scalar = 1.0

    def __post_init__(self) -> None:
        self.lengthscale = as_scale(self.lengthscale, "lengthscale", positive=True, vector=True)
        self.variance = as_scale(self.variance, "variance")

    @abc.abstractmethod
    def profile(self, squared_distance: jax.Array) -> jax.Array:
        """The correlation at this squared distance, in units of the length-scale."""

    def job(self, x: Inputs, other: Inputs | None = None) -> Job:
        features = math.prod(example_shape(x))
        if np.shape(self.lengthscale) not in ((), (1,), (features,)):
            raise ValueError(
                f"lengthscale has {np.size(self.lengthscale)} entries, but the inputs have "
                f"{features} features."
            )
        # Made anew, and so checked anew: a gradient step may have changed the hyperparameters.
        return DistanceJob(dataclasses.replace(self), resolve_dtype())


class RBF(Stationary):
    """variance * exp(-r² / 2), where r = |(x - x') / lengthscale|.

    Rasmussen and Williams 2006, Gaussian Processes for Machine Learning, section 4.2.

    >>> print(RBF(0.15)([0.0], [0.05, 0.15, 0.3]).round(4))
    [[0.946  0.6065 0.1353]]
    """

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * squared_distance)


class DistanceJob(Job):
    kernel: Stationary
    dtype: np.dtype = eqx.field(static=True)

    @property
    def working_entries(self) -> int:
        return 1

    def prepare(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1).astype(self.dtype)

    def pair(self, first: jax.Array, second: jax.Array) -> tuple[jax.Array]:
        scales = jnp.broadcast_to(1 / self.kernel.lengthscale, first.shape[1:])
        return (self._at(_squared_distances(first, second, scales)),)

    def diagonal(self, x: jax.Array) -> tuple[jax.Array]:
        return (self._at(jnp.zeros(len(x), self.dtype)),)

    def _at(self, squared_distance: jax.Array) -> jax.Array:
        return self.kernel.variance * self.kernel.profile(squared_distance)


def _squared_distances(first: jax.Array, second: jax.Array, scales: jax.Array) -> jax.Array:
    if len(scales) <= FEW_FEATURES:
        gaps = zip(first.T, second.T, scales, strict=True)
        return add_up([((a[:, None] - b) * scale) ** 2 for a, b, scale in gaps])
    # |a|² + |b|² - 2 a·b loses digits in proportion to |a|², so move the origin into the data.
    origin = jax.lax.stop_gradient(first.mean(0))
    a, b = (first - origin) * scales, (second - origin) * scales
    lengths = (a * a).sum(1)[:, None] + (b * b).sum(1)
    expanded = lengths - 2 * matmul(a, b.T)
    error = lengths * jnp.finfo(a.dtype).eps

    def by_subtraction() -> jax.Array:
        return jax.lax.map(lambda row: (((row - second) * scales) ** 2).sum(1), first)

    # Inputs that are close, but many length-scales from the others, need the slow way.
    tolerance = jnp.finfo(a.dtype).eps ** 0.75 * jnp.maximum(expanded, 1)
    return jax.lax.cond((error > tolerance).any(), by_subtraction, lambda: expanded.clip(0))
