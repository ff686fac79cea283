"""Functions of a positive semi-definite matrix, from one eigendecomposition."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nnkernels.checks import error_if
from nnkernels.precision import matmul

# f(eigenvalues, parameter), entry by entry.
Function: TypeAlias = Callable[[jax.Array, Any], jax.Array]

INDEFINITE = (
    "The kernel is not positive semi-definite on these inputs, by more than rounding explains. "
    "Check the kernel, or compute it in float64."
)
UNRESOLVED = (
    "float32 cannot carry this solve: the kernel matrix has eigenvalues as small as its rounding "
    "errors. Use float64, which needs JAX's 64-bit mode, or add more noise."
)
FLOAT32_GAP = 100


def rounding_level(n: int, diagonal: Any, norm: Any, source: DTypeLike, solve: DTypeLike) -> Any:
    """The size of the eigenvalues that rounding, in the entries or in the solve, can produce."""
    return 16 * (jnp.finfo(source).eps * math.sqrt(n) * diagonal + jnp.finfo(solve).eps * norm)


class Spectrum(eqx.Module):
    """A = V diag(values) Vᵀ, where eigenvalues that are mere rounding are exactly 0.

    Attributes:
        indefinite: some eigenvalue was clearly negative.
        unresolved: the entries are float32, and no gap tells the zeros from the other eigenvalues.
    """

    matrix: jax.Array
    values: jax.Array
    vectors: jax.Array
    indefinite: jax.Array
    unresolved: jax.Array

    def apply(self, fn: Function, parameter: Any, right: jax.Array) -> jax.Array:
        """f(A) @ right."""
        return _apply(fn, self.matrix, self.values, self.vectors, parameter, right)

    def trace(self, fn: Function, parameter: Any, right: jax.Array) -> jax.Array:
        """tr(f(A) @ right). Under `vmap`, a further parameter costs only n operations."""
        return _trace(fn, self.matrix, self.values, self.vectors, parameter, right)


@functools.partial(jax.jit, static_argnames="source")
def decompose(matrix: jax.Array, source: DTypeLike) -> Spectrum:
    """The spectrum of a matrix whose entries were computed in the type `source`."""
    values, vectors = jnp.linalg.eigh(matrix)
    level = rounding_level(len(matrix), matrix.diagonal().max(), values[-1], source, matrix.dtype)
    indefinite = values[0] < -jnp.maximum(level, 1e-6 * values[-1])
    level = jnp.maximum(level, -2 * values[0])  # a negative eigenvalue shows the errors' true size
    null = values <= level
    crowded = null.any() & (~null & (values < FLOAT32_GAP * level)).any()
    unresolved = crowded & (jnp.dtype(source) == jnp.float32)
    return Spectrum(matrix, jnp.where(null, 0, values), vectors, indefinite, unresolved)


def require_solvable(value: Any, indefinite: Any, unresolved: Any) -> Any:
    return error_if(error_if(value, indefinite, INDEFINITE), unresolved, UNRESOLVED)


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
