"""Covariances that rounding may have left slightly indefinite, their samples and densities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from nnkernels.checks import as_count, error_if
from nnkernels.gp.cholesky import cholesky, inverse, log_determinant, succeeded, whiten
from nnkernels.gp.prediction import NEGATIVE_BY_ROUNDING
from nnkernels.gp.solvers.base import gaussian_evidence
from nnkernels.memory import require_memory
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import INDEFINITE, decompose, square_root


def require_covariance_room(n: int) -> None:
    require_memory(
        5 * n * n * resolve_dtype().itemsize,
        f"The joint distribution of {n:,} inputs",
        "Use fewer inputs at a time. predict() gives variances for any number.",
    )


def semidefinite(cov: jax.Array, prior_var: jax.Array) -> jax.Array:
    """The positive semi-definite matrix nearest to `cov`, with `cov`'s own derivatives."""
    nearest, far = _nearest(cov, prior_var)
    return error_if(nearest, far, INDEFINITE)


@jax.jit
def _nearest(cov: jax.Array, prior_var: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix, and whether it lies further away than rounding explains."""
    fixed = stop_gradient(cov)

    def projected() -> jax.Array:
        values, vectors = jnp.linalg.eigh(fixed)
        return matmul(vectors * values.clip(0), vectors.T)

    nearest = jax.lax.cond(succeeded(cholesky(fixed)), lambda: fixed, projected)
    far = jnp.abs(nearest - fixed).max() > NEGATIVE_BY_ROUNDING * prior_var.max()
    result = nearest + (cov - fixed)
    return (result + result.T) / 2, far


@functools.partial(jax.jit, static_argnames="count")
def draw(key: jax.Array, mean: jax.Array, cov: jax.Array, count: int) -> jax.Array:
    """`count` samples shaped like `mean`, whose columns are independent with covariance `cov`."""
    noise = jax.random.normal(
        key, (len(mean), as_count(count, "count"), *mean.shape[1:]), cov.dtype
    )
    columns = noise.reshape(len(mean), -1)
    definite = succeeded(cholesky(stop_gradient(cov)))
    # Under vmap both branches run, and a NaN in the unused one would reach the gradient.
    factorable = jnp.where(definite, cov, jnp.eye(len(cov), dtype=cov.dtype))
    coloured = jax.lax.cond(
        definite,
        lambda: matmul(cholesky(factorable).T, columns),
        lambda: decompose(cov, cov.dtype).apply(square_root, (), columns),
    )
    return mean + coloured.reshape(noise.shape).swapaxes(0, 1)


@jax.custom_jvp
def log_density(cov: jax.Array, y: jax.Array) -> jax.Array:
    """log N(y; 0, cov), summed over y's columns. It is NaN unless `cov` is definite."""
    upper = cholesky(cov)
    return gaussian_evidence((whiten(upper, y) ** 2).sum(), log_determinant(upper), y.shape)


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The slope in cov is (ααᵀ - outputs cov⁻¹) / 2: far cheaper than differentiating Cholesky."""
    upper, y = cholesky(primals[0]), primals[1]
    weights = matmul(precision := inverse(upper), y)
    slope = (matmul(weights, weights.T) - y.shape[1] * precision) / 2
    value = gaussian_evidence((y * weights).sum(), log_determinant(upper), y.shape)
    return value, (slope * tangents[0]).sum() - (weights * tangents[1]).sum()
