"""The Cholesky factorisation and its solves, by the fastest route for the matrix at hand.

On a CPU, concrete matrices go straight to LAPACK, since JAX would copy them and compile each size.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from nnkernels.checks import is_traced
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.progress import track

# OpenBLAS can crash when it factors a very large matrix in one call.
BLOCK, BLOCKS_IN_ONE_CALL = 2048, 5


def on_host(*trees: Any) -> bool:
    return not is_traced(*trees) and jax.default_backend() == "cpu"


def cholesky(matrix: Any, shift: Any = 0.0) -> jax.Array:
    """The upper triangular U with UᵀU = matrix + diag(shift). If there is none, U ends in NaN."""
    dtype = resolve_dtype()
    if on_host(matrix, shift):
        return jax.device_put(factor_in_place(np.triu(np.asarray(matrix, dtype)), shift))
    return jnp.linalg.cholesky(matrix + shift * jnp.eye(len(matrix), dtype=dtype), upper=True)


def factor_in_place(matrix: np.ndarray, shift: Any) -> np.ndarray:
    """Like `cholesky`, but it takes an upper triangle, and overwrites it."""
    matrix[np.diag_indices(len(matrix))] += np.asarray(shift)
    size = BLOCK if len(matrix) > BLOCKS_IN_ONE_CALL * BLOCK else len(matrix)
    starts, potrf = range(0, len(matrix), size), scipy.linalg.get_lapack_funcs("potrf", [matrix])
    for start in track(starts, len(starts), "Cholesky factor"):
        rows, rest = slice(start, start + size), slice(start + size, None)
        if start:
            matrix[rows, start:] -= matrix[:start, rows].T @ matrix[:start, start:]
        # LAPACK stores by columns, so it takes the transpose without a copy.
        lower, failed = potrf(matrix[rows, rows].T, lower=True, overwrite_a=True, clean=start > 0)
        if failed:
            matrix[-1, -1] = np.nan
            break
        matrix[rows, rows] = lower.T
        if start + size < len(matrix):
            matrix[rows, rest] = whiten(lower.T, matrix[rows, rest])
    return matrix


def succeeded(upper: Any) -> Any:
    return np.isfinite(np.asarray(upper)[-1, -1]) if on_host(upper) else jnp.isfinite(upper[-1, -1])


def solve(upper: Any, right: Any) -> Any:
    """(UᵀU)⁻¹ right."""
    linalg, lower, right = _route(upper, right)
    return linalg.cho_solve((lower, True), right, check_finite=False)


def whiten(upper: Any, right: Any) -> Any:
    """U⁻ᵀ right."""
    linalg, lower, right = _route(upper, right)
    return linalg.solve_triangular(lower, right, lower=True, check_finite=False)


def inverse(upper: jax.Array) -> jax.Array:
    """(UᵀU)⁻¹, which has no derivative. LAPACK's own routine spares 3/4 of the operations."""
    if jax.default_backend() != "cpu":
        root = whiten(upper, jnp.eye(len(upper)))
        return matmul(root.T, root)

    def triangle(factor: Any) -> np.ndarray:
        lower = np.asarray(factor).T
        return scipy.linalg.get_lapack_funcs("potri", [lower])(lower, lower=True)[0].T

    half = jax.pure_callback(triangle, upper, upper, vmap_method="sequential")
    return half + jnp.triu(half, 1).T


def log_determinant(upper: jax.Array) -> jax.Array:
    return 2 * jnp.log(upper.diagonal()).sum()


def _route(upper: Any, right: Any) -> tuple[Any, Any, Any]:
    if on_host(upper, right):
        return scipy.linalg, np.asarray(upper).T, np.asarray(right, upper.dtype)
    return jax.scipy.linalg, upper.T, right.astype(upper.dtype)
