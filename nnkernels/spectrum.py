"""Functions of a positive semi-definite matrix, from one eigendecomposition."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
lazy import scipy.linalg

from nnkernels.checks import Inputs, is_in_host_memory
from nnkernels.precision import matmul

# f(eigenvalues, parameter), entry by entry.
type Function = Callable[[jax.Array, Any], jax.Array]

INDEFINITE = (
    "The kernel is not positive semi-definite on these inputs, by more than rounding explains. "
    "Check the kernel, or compute it in float64. If it has sampled layers, add samples or noise."
)
ROUNDED_AWAY = (
    "The targets vary in ways that rounding has erased from the kernel matrix. If the kernel is "
    "float32, which cannot carry this solve, use float64. A very deep network or a very long "
    "length-scale also makes all inputs look alike."
)
LARGEST_MISS = 1e-4  # of the largest target


def rounding_level(n: int, diagonal: Any, norm: Any, source: DTypeLike, solve: DTypeLike) -> Any:
    """The size of the eigenvalues that rounding, in the entries or in the solve, can produce."""
    return 16 * (jnp.finfo(source).eps * math.sqrt(n) * diagonal + jnp.finfo(solve).eps * norm)


class Spectrum(eqx.Module):
    """A = V diag(values) Vᵀ, where eigenvalues that are mere rounding are exactly 0.

    Attributes:
        indefinite: some eigenvalue was clearly negative.
        level: the eigenvalue up to which that holds.
    """

    matrix: jax.Array
    values: jax.Array
    vectors: jax.Array
    indefinite: jax.Array
    level: jax.Array

    @jax.jit
    def rounds_away(self, x: Inputs, y: jax.Array) -> jax.Array:
        """Whether y has a part in the null space that an exact kernel on `x` might have fitted.

        That excludes what differs between copies of a row, and any part at all if A plainly has low
        rank: a wide gap above the zeros, no row of negligible size, and not all rows alike.
        """
        clear = 10 * jnp.sqrt(self.level) * jnp.sqrt(self.values[-1])
        sizes = jnp.append(self.values, self.matrix.diagonal())
        low_rank = ((sizes == 0) | (sizes > clear)).all() & (jnp.ptp(self.matrix) * len(y) > clear)
        targets = mean_over_copies(x, y).reshape(len(y), -1)
        missed = self.apply(is_zero, (), targets) * (self.matrix.diagonal() > 0)[:, None]
        return ~low_rank & (jnp.abs(missed).max() > LARGEST_MISS * jnp.abs(targets).max())

    def apply(self, fn: Function, parameter: Any, right: jax.Array) -> jax.Array:
        """f(A) @ right."""
        return _apply(fn, self.matrix, self.values, self.vectors, parameter, right)

    def trace(self, fn: Function, parameter: Any, right: jax.Array) -> jax.Array:
        """tr(f(A) @ right). Under `vmap`, a further parameter costs only n operations."""
        return _trace(fn, self.matrix, self.values, self.vectors, parameter, right)


def decompose(matrix: jax.Array, source: DTypeLike) -> Spectrum:
    """The spectrum of a matrix whose entries were computed in the type `source`."""
    if is_in_host_memory(matrix):  # SciPy's LAPACK is three times as fast as JAX's
        return _rounded(matrix, *scipy.linalg.eigh(matrix, driver="evd"), source)
    return _rounded(matrix, *jnp.linalg.eigh(matrix), source)


@functools.partial(jax.jit, static_argnames="source")
def _rounded(matrix: Any, values: Any, vectors: Any, source: DTypeLike) -> Spectrum:
    level = rounding_level(len(matrix), matrix.diagonal().max(), values[-1], source, matrix.dtype)
    indefinite = values[0] < -jnp.maximum(level, 1e-6 * values[-1])
    level = jnp.maximum(level, -2 * values[0])  # a negative eigenvalue shows the errors' true size
    return Spectrum(matrix, jnp.where(values <= level, 0, values), vectors, indefinite, level)


def is_zero(values: jax.Array, _: object) -> jax.Array:
    """The function that projects on the null space."""
    return (values == 0).astype(values.dtype)


def square_root(values: jax.Array, _: object = None) -> jax.Array:
    """With slope 0 at 0, in place of infinity."""
    return jnp.where(values > 0, jnp.sqrt(jnp.where(values > 0, values, 1)), 0)


@jax.jit
def mean_over_copies(x: Inputs, y: jax.Array) -> jax.Array:
    """Each target replaced by the mean over all rows of `x` that equal its own."""
    rows = jnp.hstack([leaf.reshape(len(y), -1).astype(y.dtype) for leaf in jax.tree.leaves(x)])
    fingerprints = (rows * np.random.default_rng(0).normal(size=rows.shape[1])).sum(1)
    _, group = jnp.unique(jax.lax.stop_gradient(fingerprints), return_inverse=True, size=len(y))
    sums, counts = (jnp.zeros_like(y).at[group].add(terms)[group] for terms in (y, 1))
    return sums / counts


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(fn: Function, matrix: Any, values: Any, vectors: Any, parameter: Any, right: Any) -> Any:
    return matmul(vectors, fn(values, parameter)[:, None] * matmul(vectors.T, right))


@_apply.defjvp
def _apply_jvp(fn: Function, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """df(A) = V (Γ ∘ Vᵀ dA V) Vᵀ, with Γᵢⱼ the divided difference of f between λᵢ and λⱼ.

    Unlike the derivative of the eigenvectors, this is finite where eigenvalues coincide.
    Daleckii and Krein's formula: Higham 2008, Functions of Matrices, section 3.2.
    """
    _, values, vectors, parameter, right = primals
    d_matrix, _, _, d_parameter, d_right = tangents
    heights, slopes = jax.jvp(lambda v: fn(v, parameter), (values,), (jnp.ones_like(values),))
    _, d_heights = jax.jvp(lambda p: fn(values, p), (parameter,), (d_parameter,))
    gaps = values[:, None] - values
    close = jnp.abs(gaps) <= jnp.finfo(values.dtype).eps ** (1 / 3) * values
    chords = (heights[:, None] - heights) / jnp.where(close, 1, gaps)
    differences = jnp.where(close, (slopes[:, None] + slopes) / 2, chords)
    rotated = matmul(vectors.T, right)
    change = (
        matmul(differences * matmul(vectors.T, matmul(d_matrix, vectors)), rotated)
        + d_heights[:, None] * rotated
        + heights[:, None] * matmul(vectors.T, d_right)
    )
    return _apply(fn, *primals), matmul(vectors, change)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _trace(fn: Function, matrix: Any, values: Any, vectors: Any, parameter: Any, right: Any) -> Any:
    return matmul(fn(values, parameter), (vectors * matmul(right, vectors)).sum(0))


@_trace.defjvp
def _trace_jvp(fn: Function, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    product, change = _apply_jvp(fn, primals, tangents)
    return product.trace(), change.trace()
