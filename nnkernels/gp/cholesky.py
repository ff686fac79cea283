"""The Cholesky factorisation and its solves, by the fastest route for the matrix at hand.

On a CPU, concrete matrices go straight to LAPACK, since JAX would copy them and compile each size.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from nnkernels.checks import is_in_host_memory, is_traced
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.progress import track

# OpenBLAS can crash when it factors a very large matrix in one call.
BLOCK, BLOCKS_IN_ONE_CALL = 2048, 5


def cholesky(matrix: Any, shift: Any = 0.0) -> jax.Array:
    """The upper triangular U with UᵀU = matrix + diag(shift). If there is none, U ends in NaN."""
    dtype = resolve_dtype()
    if is_in_host_memory(matrix, shift):
        return jax.device_put(factor_in_place(np.triu(np.asarray(matrix, dtype)), shift))
    return jnp.linalg.cholesky(matrix + shift * jnp.eye(len(matrix), dtype=dtype), upper=True)


def factor_in_place(matrix: np.ndarray, shift: Any) -> np.ndarray:
    """Like `cholesky`, but it takes an upper triangle, and overwrites it."""
    matrix[np.diag_indices(len(matrix))] += np.asarray(shift)
    size = BLOCK if len(matrix) > BLOCKS_IN_ONE_CALL * BLOCK else len(matrix)
    if not factor_panels([matrix[top : top + size, top:] for top in range(0, len(matrix), size)]):
        matrix[-1, -1] = np.nan
    return matrix


def factor_panels(panels: Sequence[np.ndarray]) -> bool:
    """Overwrite bands of rows, each from the diagonal on, with U's, if there is a U."""
    potrf = scipy.linalg.get_lapack_funcs("potrf", panels[:1])
    steps = [(i, j) for i in range(len(panels)) for j in range(i + 1)]
    for i, j in track(steps, len(steps), "Cholesky factor"):
        panel, (height, width) = panels[i], panels[i].shape
        if j < i:
            above = panels[j][:, -width:]
            panel -= above[:, :height].T @ above
            continue
        # LAPACK stores by columns, so it takes the transpose without a copy.
        lower, failed = potrf(
            panel[:, :height].T, lower=True, overwrite_a=True, clean=len(panels) > 1
        )
        if failed:
            return False
        panel[:, :height] = lower.T
        if width > height:
            panel[:, height:] = whiten(lower.T, panel[:, height:])
    return True


def whiten_by_panels(panels: Sequence[Any], right: Any) -> Any:
    """U⁻ᵀ right."""
    (arrays, right), parts = _arrays_for(panels, right), []
    for panel in panels:
        parts.append(whiten(panel[:, : len(panel)], right[: len(panel)]))
        right = right[len(panel) :] - panel[:, len(panel) :].T @ parts[-1]
    return arrays.concatenate(parts)


def solve_by_panels(panels: Sequence[Any], right: Any) -> Any:
    """(UᵀU)⁻¹ right."""
    arrays, whitened = _arrays_for(panels, whiten_by_panels(panels, right))
    solved = whitened[:0]
    for panel in reversed(panels):
        rest = whitened[-panel.shape[1] :][: len(panel)] - panel[:, len(panel) :] @ solved
        linalg, lower, rest = _route(panel[:, : len(panel)], rest)
        own = linalg.solve_triangular(lower, rest, trans=1, lower=True, check_finite=False)
        solved = arrays.concatenate([own, solved])
    return solved


def _arrays_for(panels: Sequence[Any], right: Any) -> tuple[Any, Any]:
    """Panels stay on the host, since they may not fit an accelerator."""
    return (jnp, right) if is_traced(panels, right) else (np, np.asarray(right))


def succeeded(upper: Any) -> Any:
    return (
        np.isfinite(np.asarray(upper)[-1, -1])
        if is_in_host_memory(upper)
        else jnp.isfinite(upper[-1, -1])
    )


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
    in_numpy = isinstance(upper, np.ndarray) and not is_traced(right)
    if in_numpy or is_in_host_memory(upper, right):
        return scipy.linalg, np.asarray(upper).T, np.asarray(right, upper.dtype)
    return jax.scipy.linalg, upper.T, right.astype(upper.dtype)
