"""A regular grid: cubic interpolation from its nodes, and a stationary kernel's products on it."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from nnkernels.checks import is_traced
from nnkernels.kernels.base import Kernel
from nnkernels.precision import resolve_dtype

STENCIL = 4  # nodes along each axis
PROBED = np.array([0.5, 2**0.5 - 1, np.pi - 3])  # places in a cell; no period divides them all


class Stencils(eqx.Module):
    """The sparse matrix W that takes values on `size` nodes to values at some inputs."""

    nodes: jax.Array
    weights: jax.Array
    size: int = eqx.field(static=True)

    @jax.jit
    def gather(self, values: jax.Array) -> jax.Array:
        """W values."""
        terms = (w[:, None] * values[i] for i, w in zip(self.nodes.T, self.weights.T, strict=True))
        return functools.reduce(jnp.add, terms)

    @jax.jit
    def scatter(self, values: jax.Array) -> jax.Array:
        """Wᵀ values."""
        total = jnp.zeros((self.size, values.shape[1]), values.dtype)
        for nodes, weights in zip(self.nodes.T, self.weights.T, strict=True):
            total = total.at[nodes].add(weights[:, None] * values)
        return total

    @jax.jit
    def gram(self, scales: jax.Array) -> jax.Array:
        """Wᵀ diag(scales) W."""

        def add(total: jax.Array, column: Any) -> tuple[jax.Array, None]:
            terms = (scales * column[1])[:, None] * self.weights
            return total.at[column[0][:, None], self.nodes].add(terms), None

        zeros = jnp.zeros((self.size, self.size), self.weights.dtype)
        return jax.lax.scan(add, zeros, (self.nodes.T, self.weights.T))[0]

    @jax.jit
    def sandwich(self, matrix: jax.Array) -> jax.Array:
        """The diagonal of W matrix Wᵀ."""

        def term(column: Any) -> jax.Array:
            return column[1] * (matrix[column[0][:, None], self.nodes] * self.weights).sum(1)

        return jax.lax.map(term, (self.nodes.T, self.weights.T)).sum(0)


class Grid(eqx.Module):
    """`shape` nodes, of which the second along each axis lies at `start`."""

    start: jax.Array
    gap: jax.Array
    shape: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def around(cls, x: Any, shape: tuple[int, ...]) -> Grid:
        x = jax.lax.stop_gradient(x) if is_traced(x) else np.asarray(x)
        low, high = (edge.astype(resolve_dtype()) for edge in (x.min(0), x.max(0)))
        return cls(low, jnp.where(high > low, high - low, 1) / (np.array(shape) - 3), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def points(self) -> jax.Array:
        return self.start + (_lattice(self.shape) - 1) * self.gap

    def holds(self, x: Any) -> jax.Array:
        place = (x - self.start) / self.gap
        return ((place >= -0.5) & (place <= np.array(self.shape) - 2.5)).all(1)

    @jax.jit
    def stencils(self, x: Any) -> Stencils:
        """Cubic weights, multiplied over the axes."""
        place = (x - self.start) / self.gap
        first = jnp.floor(place).clip(0, np.array(self.shape) - STENCIL)
        each = jnp.stack(_cubic_weights(place - first), -1)
        corners = _lattice((STENCIL,) * len(self.shape))
        strides = np.cumprod([1, *self.shape[:0:-1]])[::-1].astype(np.int32)
        nodes = (first.astype(jnp.int32) * strides).sum(1, jnp.int32)[:, None] + corners @ strides
        weights = (each[:, axis, corner] for axis, corner in enumerate(corners.T))
        return Stencils(nodes, functools.reduce(jnp.multiply, weights), self.size)

    def errors(self, kernel: Kernel) -> np.ndarray:
        """For each axis, the largest variance of the error in interpolating the kernel's draws."""
        places = np.append(np.arange(STENCIL) - 1, PROBED)
        misses = np.vstack([_cubic_weights(PROBED), -np.eye(len(PROBED))])
        matrices = (np.asarray(kernel(np.outer(places, step))) for step in np.diag(self.gap))
        return np.array([(misses.T @ matrix @ misses).diagonal().max() for matrix in matrices])

    def toeplitz(self, kernel: Kernel) -> Toeplitz:
        sides = np.array([scipy.fft.next_fast_len(2 * side - 1, real=True) for side in self.shape])
        lags = (_lattice(tuple(sides)) + sides // 2) % sides - sides // 2
        values = kernel(lags * self.gap, 0 * self.gap[None]).reshape(sides)
        return Toeplitz(jnp.fft.rfftn(values), tuple(sides.tolist()), self.shape)


class Toeplitz(eqx.Module):
    """Products with the kernel matrix of a grid, as convolutions by FFT."""

    spectrum: jax.Array
    sides: tuple[int, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    @jax.jit
    def __call__(self, v: jax.Array) -> jax.Array:
        axes = range(1, 1 + len(self.shape))
        waves = jnp.fft.rfftn(v.T.reshape(-1, *self.shape), self.sides, axes) * self.spectrum
        whole = jnp.fft.irfftn(waves, self.sides, axes)
        return whole[:, *map(slice, self.shape)].reshape(v.shape[::-1]).T


def _cubic_weights(t: Any) -> list[Any]:
    """Lagrange's, for the nodes at -1, 0, 1 and 2."""
    a, b, c, d = t + 1, t, t - 1, t - 2
    return [-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6]


def _lattice(shape: tuple[int, ...]) -> np.ndarray:
    return np.indices(shape, np.int32).reshape(len(shape), -1).T
