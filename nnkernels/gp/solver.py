"""Solves with K + noise_var I, singular or not, and adds no jitter."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from nnkernels.checks import Inputs, Scalar, branch, error_if, is_traced
from nnkernels.gp.cholesky import cholesky
from nnkernels.memory import require_memory
from nnkernels.spectrum import INDEFINITE, decompose, is_zero, mean_over_copies, rounding_level

PROBES = 2


class Repair(NamedTuple):
    gram: jax.Array
    targets: jax.Array
    singular: Any = False
    indefinite: Any = False
    rounded_away: Any = False


class CholeskySolver(eqx.Module):
    """UᵀU = A = K + noise_var I.

    If A is singular, U factors A + cP instead, where P projects on A's null space. No kernel
    column has a part in that space, so predictions are those of the pseudo-inverse: the limit of
    vanishing noise. `rounded_away` says that this would misstate the mean for the targets y.
    """

    upper: jax.Array
    weights: jax.Array  # A⁻¹ y
    singular: Any
    rounded_away: Any

    def __init__(self, gram: jax.Array, noise_var: Scalar, x: Inputs, y: jax.Array):
        fixed_gram, fixed_noise = jax.lax.stop_gradient((gram, noise_var))
        trial = cholesky(fixed_gram, fixed_noise)
        regular = _is_regular(trial, fixed_gram, fixed_noise)
        if not is_traced(gram, noise_var) and regular:
            self.upper, self.singular, self.rounded_away = trial, False, False
            self.weights = _solve(trial, y)
            return
        require_memory(
            5 * trial.nbytes,
            "Under jit or grad, or with a singular kernel matrix, this solve",
            "Use fewer rows, or call it plainly with a larger noise_var.",
        )
        repair = branch(
            regular, lambda: Repair(gram.astype(y.dtype), y), lambda: _repair(gram, noise_var, x, y)
        )
        self.upper = cholesky(error_if(repair.gram, repair.indefinite, INDEFINITE), noise_var)
        self.weights = _solve(self.upper, repair.targets)
        self.singular, self.rounded_away = repair.singular, repair.rounded_away

    @jax.jit
    def whiten(self, right: jax.Array) -> jax.Array:
        """U⁻ᵀ right."""
        return solve_triangular(self.upper.T, right.astype(self.upper.dtype), lower=True)

    def log_determinant(self) -> jax.Array:
        return error_if(
            2 * jnp.log(self.upper.diagonal()).sum(),
            self.singular,
            "The kernel matrix is singular, so the targets have no density. Raise noise_var.",
        )


@jax.jit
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


@jax.jit
def _repair(gram: jax.Array, noise_var: Scalar, x: Inputs, y: jax.Array) -> Repair:
    identity = jnp.eye(len(gram), dtype=y.dtype)
    spectrum = decompose(gram + noise_var * identity, gram.dtype)
    largest = jax.lax.stop_gradient(spectrum.values[-1])
    filled = gram + jnp.where(largest > 0, largest, 1) * spectrum.apply(is_zero, (), identity)
    singular = spectrum.values[0] == 0
    # Rounding would leak the differences between copies into the nearly singular directions.
    targets = jnp.where(singular, mean_over_copies(x, y), y)
    return Repair(filled, targets, singular, spectrum.indefinite, spectrum.rounds_away(x, y))
