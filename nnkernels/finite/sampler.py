"""Samples a layer's outputs and cotangents exactly, without its matrix of weights.

Write the layer's inputs, a row for each position of each example, as X = R Qᵀ with orthonormal Q.
For standard normal W, the outputs X W = R E depend only on E = Qᵀ W, which is standard normal too.
So do the cotangents G that come back, and the rest of W is still fresh when they arrive:

    G Wᵀ = G Eᵀ Qᵀ + S F (I - Q Qᵀ),  with  S Sᵀ = G Gᵀ  and F standard normal.

This is the Gaussian conditioning of Yang 2019, arXiv:1902.04760, which holds at every width. It
needs each matrix to be used once in each direction, by all examples together.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import decompose, square_root

# Costs, in floating-point operations of a matrix product.
RANDOM_NUMBER = 400
DECOMPOSITIONS = 100  # times the cube of the rows
SET_UP = 1e6


class Costs(NamedTuple):
    """Of one layer's forward and backward pass."""

    weights: float
    sampled: float

    @classmethod
    def of(cls, rows: int, fan_in: int, units: int) -> Costs:
        sampled = rows * (fan_in + units) * (RANDOM_NUMBER + 8 * rows) + DECOMPOSITIONS * rows**3
        return cls(fan_in * units * (RANDOM_NUMBER + 4 * rows), sampled + SET_UP)


@dataclass
class Sampler:
    """Stands in for the products of one pass: for all if `always`, or where that is cheaper.

    `anchor` is a zero that the NTK's backward pass differentiates. It draws every sampled product
    into that pass, so a user's derivative meets plain arithmetic, and never the random rule.
    """

    key: jax.Array
    always: bool
    anchor: jax.Array | None = None
    costs: list[Costs] = field(default_factory=list)

    @property
    def pays_off(self) -> bool:
        """Whether it has saved enough to be worth taking all examples at once, without tiles."""
        return 2 * sum(map(min, self.costs)) < sum(cost.weights for cost in self.costs)

    def __call__(self, x: jax.Array, kernel: jax.Array, std: Any) -> jax.Array:
        """A draw of x @ kernel. Only the kernel's shape is read, so XLA never computes it."""
        rows, (fan_in, units) = math.prod(x.shape[:-1]), kernel.shape
        self.costs.append(cost := Costs.of(rows, fan_in, units))
        if cost.weights <= cost.sampled and not self.always:
            return matmul(x, kernel)
        # Random numbers are most of the work, and take a third of the time in float32.
        self.key, *keys = jax.random.split(self.key, 3)
        forward, backward = (
            jax.random.normal(key, (rows, size), jnp.float32).astype(x.dtype)
            for key, size in zip(keys, (units, fan_in), strict=True)
        )
        scaled = x.reshape(rows, fan_in) * jnp.asarray(std, x.dtype)
        if self.anchor is None:
            return _forward(scaled, forward, backward)[0].reshape(*x.shape[:-1], units)
        return _product(scaled, forward, backward + self.anchor).reshape(*x.shape[:-1], units)


def _roots(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R, and the matrix that turns X into Qᵀ. Rows are normalised, so small ones keep digits."""
    gram = matmul(x, x.T).astype(resolve_dtype())
    zero = gram.diagonal() == 0
    sizes = jnp.sqrt(jnp.where(zero, 1, gram.diagonal()))
    inverses = 1 / sizes
    spectrum = decompose(gram * inverses[:, None] * inverses, x.dtype)
    root = spectrum.apply(square_root, (), jnp.diag(sizes)).T
    root -= jax.lax.stop_gradient(root * zero[:, None])  # exactly 0 there, but with its slope
    whitening = spectrum.apply(_inverse_root, (), jnp.diag(inverses))
    return root.astype(x.dtype), whitening.astype(x.dtype)


def _inverse_root(values: jax.Array, _: object = None) -> jax.Array:
    return square_root(values) / jnp.where(values > 0, values, 1)


def _forward(x: jax.Array, e: jax.Array, f: jax.Array) -> tuple[jax.Array, Any]:
    root, whitening = _roots(x)
    return matmul(root, e), (x, e, f, whitening)


def _backward(saved: Any, g: jax.Array) -> tuple[jax.Array, None, None]:
    x, e, f, whitening = saved
    fresh = matmul(_roots(g)[0], f)
    along_inputs = matmul(g, e.T) - matmul(matmul(fresh, x.T), whitening.T)
    return fresh + matmul(matmul(along_inputs, whitening), x), None, None


@jax.custom_vjp
def _product(x: jax.Array, e: jax.Array, f: jax.Array) -> jax.Array:
    return _forward(x, e, f)[0]


_product.defvjp(_forward, _backward)
