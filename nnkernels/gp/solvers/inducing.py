"""Inducing points: their choice, and the features that they define."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, count_rows, error_if, is_traced, take_rows
from nnkernels.gp import cholesky as factor
from nnkernels.kernels.base import Kernel
from nnkernels.loops import even_size, fold, padded_blocks
from nnkernels.memory import require_memory
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import INDEFINITE, rounding_level

AT_A_TIME, CANDIDATES = 32, 256
POOL = 4096  # rows to choose from or, if that is more, four for each point
BLOCK_ENTRIES = 2**20


def choose(kernel: Kernel, x: Inputs, count: int) -> Inputs:
    """`count` rows of x, by randomly pivoted Cholesky, or all if there are no more.

    Candidates are drawn in proportion to the variance that is still unexplained, and those that
    explain most of it are kept. Always taking the largest would spend the points on outliers.
    Chen, Epperly, Tropp and Webber 2022, arXiv:2207.06503.
    """
    n, rng = count_rows(x), np.random.default_rng(0)
    if count >= n:
        return x
    size = even_size(count, AT_A_TIME)
    blocks, pool = -(-count // size), min(n, max(POOL, 4 * count))
    require_memory(16 * pool * count, f"Choosing {count:,} inducing points", "Ask for fewer.")
    if traced := is_traced(kernel, x):
        kernel, x = jax.lax.stop_gradient((kernel, jax.tree.map(jnp.asarray, x)))
    x = take_rows(x, np.sort(rng.choice(n, pool, replace=False)))
    own = kernel.diag(x)
    jitter = _jitter(own, count)

    def step(state: Any, part: Any) -> Any:
        (columns, rest, chosen), (index, gumbel) = state, part
        candidates = _candidates(rest, gumbel, min(CANDIDATES, pool))
        among = kernel(take_rows(x, candidates))
        best = _best_of(among, columns, candidates, rest, jitter, size)
        block = kernel(x, take_rows(x, best))
        return _extended(columns, rest, chosen, block, best, index, jitter)

    dtype = resolve_dtype()
    start = jnp.zeros((pool, blocks * size), dtype), own + jitter, jnp.zeros((blocks, size), int)
    parts = np.arange(blocks), rng.gumbel(size=(blocks, pool)).astype(dtype)
    chosen = fold(step, start, parts, traced, "Inducing points")[2]
    return take_rows(x, chosen.ravel()[:count])


@functools.partial(jax.jit, static_argnums=1)
def _jitter(own: jax.Array, count: int) -> jax.Array:
    """The variance of the noise on the inducing values that keeps their matrix definite."""
    level = rounding_level(count, 1, count, own.dtype, resolve_dtype())
    return level * jnp.where(own.max() > 0, own.max(), 1).astype(resolve_dtype())


@functools.partial(jax.jit, static_argnums=2)
def _candidates(rest: jax.Array, gumbel: jax.Array, count: int) -> jax.Array:
    """A draw without replacement. Rows that are taken have no variance left, so come last."""
    return jax.lax.top_k(jnp.where(rest > 0, jnp.log(rest) + gumbel, -jnp.inf), count)[1]


@functools.partial(jax.jit, static_argnums=5)
def _best_of(among: Any, columns: Any, candidates: Any, rest: Any, jitter: Any, size: int) -> Any:
    """The pivots that take most from the residual matrix's trace, as the candidates estimate it."""
    free, known = rest[candidates] > 0, columns[candidates]
    chances = -jnp.expm1(-len(candidates) * rest[candidates] / rest.sum())
    weights = jnp.where(free, 1 / chances, 0)

    def pivot(state: Any, _: None) -> tuple[Any, jax.Array]:
        matrix, free = state
        own = matrix.diagonal().clip(0) + jitter
        best = jnp.where(free, (matrix**2 * weights).sum(1) / own, -jnp.inf).argmax()
        update = jnp.outer(matrix[best], matrix[best]) / own[best]
        return (matrix - update, free.at[best].set(False)), candidates[best]

    return jax.lax.scan(pivot, (among - matmul(known, known.T), free), None, size)[1]


@functools.partial(jax.jit, donate_argnums=0)
def _extended(
    columns: Any, rest: Any, chosen: Any, block: Any, best: Any, index: Any, jitter: Any
) -> Any:
    residual = block - matmul(columns, columns[best].T)
    values, vectors = jnp.linalg.eigh(residual[best])
    new = matmul(residual, vectors / jnp.sqrt(values.clip(0) + jitter))
    rest = jnp.where(rest > 0, (rest - (new**2).sum(1)).clip(jitter), 0).at[best].set(0)
    columns = jax.lax.dynamic_update_slice_in_dim(columns, new, index * len(best), 1)
    return columns, rest, chosen.at[index].set(best.astype(chosen.dtype))


class Basis(eqx.Module):
    """Features φ(x) = k(x, z) U⁻¹, where UᵀU = k(z, z). φφᵀ is the Nyström approximation of k."""

    points: Inputs
    inverse_root: jax.Array

    def __init__(self, kernel: Kernel, points: Inputs):
        count = count_rows(points)
        require_memory(48 * count**2, f"A basis of {count:,} inducing points", "Ask for fewer.")
        self.points, root = points, _inverse_root(kernel(points))
        self.inverse_root = error_if(root, ~factor.succeeded(root), INDEFINITE)

    @property
    def size(self) -> int:
        return len(self.inverse_root)

    def features(self, kernel: Kernel, x: Inputs) -> tuple[jax.Array, jax.Array]:
        """φ(x), and the variance at x that it misses."""
        return _features(kernel(x, self.points), kernel.diag(x), self.inverse_root)

    def change_to(self, other: Basis, kernel: Kernel) -> jax.Array:
        """T with φ T ≈ the other's features under its `kernel`, interpolated from our points."""
        return matmul(
            self.inverse_root.T, matmul(kernel(self.points, other.points), other.inverse_root)
        )

    def total(self, term: Callable, zero: Any, kernel: Kernel, x: Inputs, *columns: Any) -> Any:
        """The sum over blocks of rows of `term(features, missed, real, *columns)`.

        The last block is padded with rows that are not `real`.
        """
        n, traced = count_rows(x), is_traced(self, kernel, x, columns)
        data = jax.tree.map(jnp.asarray, (x, columns)) if traced else jax.device_get((x, columns))

        def step(total: Any, part: Any) -> Any:
            block, own = take_rows(data, part[0])
            return _add(total, term(*self.features(kernel, block), part[1], *own))

        size = even_size(n, max(self.size, BLOCK_ENTRIES // self.size))
        return fold(step, zero, padded_blocks(n, size), traced, "Passing over the rows")


_add = jax.jit(lambda first, second: jax.tree.map(jnp.add, first, second))


@jax.jit
def _inverse_root(gram: jax.Array) -> jax.Array:
    upper = factor.cholesky(gram, _jitter(gram.diagonal(), len(gram)))
    return factor.whiten(upper, jnp.eye(len(gram))).T


@jax.jit
def _features(cross: jax.Array, own: jax.Array, root: jax.Array) -> tuple[jax.Array, jax.Array]:
    features = matmul(cross, root)
    return features, (own - (features**2).sum(1)).clip(0)
