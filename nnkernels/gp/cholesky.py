"""The Cholesky factorisation, by the fastest route for the matrix at hand."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from nnkernels.checks import is_traced
from nnkernels.memory import aligned_empty
from nnkernels.precision import resolve_dtype
from nnkernels.progress import track

BLOCK = 2048  # OpenBLAS can crash when it factors a very large matrix in one call


def cholesky(matrix: jax.Array, shift: Any = 0.0) -> jax.Array:
    """The upper triangular U with UᵀU = matrix + diag(shift). If there is none, U ends in NaN."""
    dtype = resolve_dtype()
    if is_traced(matrix, shift) or jax.default_backend() != "cpu":
        return jnp.linalg.cholesky(matrix + shift * jnp.eye(len(matrix), dtype=dtype), upper=True)
    upper = aligned_empty(matrix.shape, dtype)
    upper[...] = matrix
    upper[np.diag_indices(len(upper))] += np.asarray(shift)
    with contextlib.suppress(np.linalg.LinAlgError):
        return jax.device_put(factor_in_place(upper))
    return jnp.full(matrix.shape, jnp.nan)


def factor_in_place(matrix: np.ndarray) -> np.ndarray:
    """U, over the matrix. If there is none, NumPy's LinAlgError."""
    starts = range(0, len(matrix), BLOCK)
    for start in track(starts, len(starts), "Cholesky factor"):
        rows, rest = slice(start, start + BLOCK), slice(start + BLOCK, None)
        if start:
            matrix[rows, start:] -= matrix[:start, rows].T @ matrix[:start, start:]
        corner = scipy.linalg.cholesky(
            matrix[rows, rows].T, lower=True, overwrite_a=True, check_finite=False
        ).T
        matrix[rows, :start], matrix[rows, rows] = 0, corner
        if start + BLOCK < len(matrix):
            matrix[rows, rest] = scipy.linalg.solve_triangular(
                corner, matrix[rows, rest], trans="T", check_finite=False
            )
    return matrix


def succeeded(upper: jax.Array) -> jax.Array:
    return jnp.isfinite(upper[-1, -1])


@jax.jit
def solve(upper: jax.Array, right: jax.Array) -> jax.Array:
    """(UᵀU)⁻¹ right."""
    # LAPACK stores by columns, so it takes the transpose without a copy.
    return jax.scipy.linalg.cho_solve((upper.T, True), right)


@jax.jit
def whiten(upper: jax.Array, right: jax.Array) -> jax.Array:
    """U⁻ᵀ right."""
    return jax.scipy.linalg.solve_triangular(upper.T, right.astype(upper.dtype), lower=True)


@jax.jit
def log_determinant(upper: jax.Array) -> jax.Array:
    return 2 * jnp.log(upper.diagonal()).sum()
