"""Gaussian expectations from a Hermite series, for smooth functions up to some variance."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from nnkernels.layers.activations.base import Pair, clipped, deviation
from nnkernels.precision import matmul

ORDERS = (4, 8, 16, 32, 64, 128)
VARIANCES = np.geomspace(1e-8, 1e8, 65)


@dataclass(frozen=True)
class Series:
    """E[φφ] = Σₖ hₖ(a) hₖ(b) ρᵏ, with hₖ(a) the Hermite coefficients of z -> φ(sqrt(a) z).

    E[φ'φ'] has a series of its own. Coefficients come from quadrature, once an input. Mehler 1866.
    """

    fn: Callable[[jax.Array], jax.Array]
    order: int
    error: float
    max_variance: float

    def statistics(self, var: jax.Array) -> Pair:
        nodes, weights, basis = _quadrature(2 * self.order, self.order)
        std, inverse = deviation(var)
        x = std[..., None] * nodes.astype(var.dtype)
        values = jnp.stack(jax.jvp(self.fn, (x,), (jnp.ones_like(x),)), -2).astype(var.dtype)
        return inverse, matmul(values, (weights[:, None] * basis).astype(var.dtype))

    def dual(self, cov: jax.Array, first: Pair, second: Pair) -> Pair:
        rho = clipped(cov * first[0] * second[0], 1)

        def horner(sums: Pair, terms: Pair) -> tuple[Pair, None]:
            product, slope = (rho * sums[i] + terms[0][i] * terms[1][i] for i in range(2))
            return (product, slope), None

        one, two = (jnp.moveaxis(own[1], (-1, -2), (0, 1)) for own in (first, second))
        return jax.lax.scan(horner, (jnp.zeros_like(rho),) * 2, (one, two), reverse=True)[0]


def expand(fn: Callable, sample: Callable, tolerance: float) -> Series:
    """The shortest series that holds at all variances, or else the one that holds furthest."""
    for order in ORDERS:
        errors = np.array([_error(sample, order, var) for var in VARIANCES])
        error, limit = resolved_range(errors, tolerance)
        if limit == math.inf:
            break
    return Series(fn, order, error, limit)


def resolved_range(errors: np.ndarray, tolerance: float) -> tuple[float, float]:
    """From the errors at `VARIANCES`: the worst, and the last variance, within `tolerance`."""
    resolved = np.logical_and.accumulate(errors <= tolerance)
    limit = math.inf if resolved.all() else float(VARIANCES[resolved].max(initial=0))
    return float(errors[resolved].max(initial=0)), limit


def _error(sample: Callable, order: int, var: float) -> float:
    """A bound on either expectation's relative error, measured by a finer rule."""
    nodes, weights, basis = _quadrature(2 * order, order)
    fine = np.linspace(-1, 1, 2001) * (8 + 2 * math.sqrt(order))
    density = np.exp(-0.5 * fine**2)
    with np.errstate(all="ignore"):
        coefficients = (sample(math.sqrt(var) * nodes) * weights) @ basis
        truth = sample(math.sqrt(var) * fine)
        residual = truth - coefficients @ _hermite(fine, order).T
        return 2 * math.sqrt(((residual**2 @ density) / (truth**2 @ density + 1e-200)).max())


@functools.cache
def _quadrature(points: int, order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    nodes, weights = scipy.special.roots_hermitenorm(points)
    kept = weights > 1e-60  # further out, φ could overflow and the weight underflow
    return nodes[kept], weights[kept] / weights.sum(), _hermite(nodes[kept], order)


def _hermite(x: np.ndarray, order: int) -> np.ndarray:
    """The orthonormal Hermite polynomials below `order`, as columns."""
    norms = np.sqrt(scipy.special.factorial(np.arange(order)))
    return np.polynomial.hermite_e.hermevander(x, order - 1) / norms
