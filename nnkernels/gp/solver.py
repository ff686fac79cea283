"""Solves with K + noise_var I, singular or not, and adds no jitter."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from nnkernels.checks import Scalar, branch, error_if, is_traced
from nnkernels.gp.cholesky import cholesky
from nnkernels.gp.spectrum import decompose, require_solvable, rounding_level
from nnkernels.memory import require_memory

PROBES = 2


class CholeskySolver(eqx.Module):
    """UᵀU = A = K + noise_var I.

    If A is singular, U factors A + cP instead, where P projects on A's null space. No kernel
    column has a part in that space, so predictions are those of the pseudo-inverse: the limit of
    vanishing noise.
    """

    upper: jax.Array
    singular: Any

    def __init__(self, gram: jax.Array, noise_var: Scalar):
        fixed_gram, fixed_noise = jax.lax.stop_gradient((gram, noise_var))
        trial = cholesky(fixed_gram, fixed_noise)
        regular = _is_regular(trial, fixed_gram, fixed_noise)
        if not is_traced(gram, noise_var) and regular:
            self.upper, self.singular = trial, False
            return
        require_memory(
            5 * trial.nbytes,
            "This kernel matrix is singular, and its eigendecomposition",
            "Raise noise_var, or remove duplicate rows.",
        )
        untouched = (gram.astype(trial.dtype), False, False, False)
        filled, self.singular, *faults = branch(
            regular, lambda: untouched, lambda: _fill_null_space(gram, noise_var, trial.dtype)
        )
        self.upper = cholesky(require_solvable(filled, *faults), noise_var)

    @jax.jit
    def whiten(self, right: jax.Array) -> jax.Array:
        """U⁻ᵀ right."""
        return solve_triangular(self.upper.T, right.astype(self.upper.dtype), lower=True)

    @jax.jit
    def solve(self, right: jax.Array) -> jax.Array:
        """A⁻¹ right."""
        return _solve(self.upper, right)

    def log_determinant(self) -> jax.Array:
        return error_if(
            2 * jnp.log(self.upper.diagonal()).sum(),
            self.singular,
            "The kernel matrix is singular, so the targets have no density. Raise noise_var.",
        )


def _solve(upper: jax.Array, right: jax.Array) -> jax.Array:
    # LAPACK stores by columns, so it takes the transpose without a copy.
    return jax.scipy.linalg.cho_solve((upper.T, True), right)


@jax.jit
def _is_regular(upper: jax.Array, gram: jax.Array, noise_var: Scalar) -> jax.Array:
    """Whether A, scaled to a unit diagonal, has its least eigenvalue clear of rounding.

    Cholesky often succeeds on a singular matrix, and its pivots need not show it. Two steps of
    inverse iteration do.
    """
    n = len(upper)
    scales = jnp.sqrt(gram.diagonal() + noise_var)[:, None]
    vectors = jnp.asarray(np.random.default_rng(0).standard_normal((n, PROBES)), upper.dtype)
    for _ in range(2):
        vectors = scales * _solve(upper, scales * vectors / jnp.linalg.norm(vectors, axis=0))
    least = 1 / jnp.linalg.norm(vectors, axis=0)
    return (least > rounding_level(n, 1, n, gram.dtype, upper.dtype)).all()


@functools.partial(jax.jit, static_argnames="dtype")
def _fill_null_space(gram: jax.Array, noise_var: Scalar, dtype: DTypeLike) -> tuple[Any, ...]:
    identity = jnp.eye(len(gram), dtype=dtype)
    spectrum = decompose(gram + noise_var * identity, gram.dtype)
    projector = spectrum.apply(lambda values, _: (values == 0).astype(dtype), (), identity)
    largest = jax.lax.stop_gradient(spectrum.values[-1])
    filled = gram + jnp.where(largest > 0, largest, 1) * projector
    return filled, spectrum.values[0] == 0, spectrum.indefinite, spectrum.unresolved
