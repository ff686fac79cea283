"""Solves with K + noise by factoring it, singular or not, and adds no jitter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, branch, error_if, is_traced
from nnkernels.gp import cholesky as factor
from nnkernels.gp.solvers.base import (
    Problem,
    Solution,
    Solver,
    from_precision,
    gaussian_evidence,
)
from nnkernels.memory import require_memory
from nnkernels.spectrum import INDEFINITE, decompose, is_zero, mean_over_copies, rounding_level

PROBES = 2
SINGULAR = "The kernel matrix is singular, so the targets have no density. Raise noise_var."
TOO_LARGE = (
    "Give the GP solver=nk.ConjugateGradients(), which is exact and stores no such matrix, or the "
    "faster approximation nk.VFE()."
)


class Cholesky(Solver):
    """The default: exact to rounding, in n³ / 3 operations and 16 n² bytes."""

    def solve(self, problem: Problem, anchor: Any) -> "Factored":
        require_room(problem, 2, "Exact inference on")
        gram, noise, y = problem.kernel(problem.x), problem.noise, problem.residual
        fixed_gram, fixed_noise = jax.lax.stop_gradient((gram, noise))
        trial = factor.cholesky(fixed_gram, fixed_noise)
        regular = _is_regular(trial, fixed_gram, fixed_noise)
        if not is_traced(gram, noise) and regular:
            return Factored(problem.x, factor.solve(trial, y), trial, False, False)
        require_memory(
            5 * trial.nbytes,
            "Under jit or grad, or with a singular kernel matrix, this solve",
            "Use fewer rows, or call it plainly with a larger noise_var.",
        )
        repair = branch(
            regular,
            lambda: _Repair(gram.astype(y.dtype), y),
            lambda: _repair(gram, problem.noises, problem.x, y),
        )
        upper = factor.cholesky(error_if(repair.gram, repair.indefinite, INDEFINITE), noise)
        weights = factor.solve(upper, repair.targets)
        return Factored(problem.x, weights, upper, repair.singular, repair.rounded_away)


class Factored(Solution):
    """UᵀU = A.

    If A is singular, U factors A + cP instead, where P projects on A's null space. No kernel
    column has a part in that space, so predictions are those of the pseudo-inverse: the limit of
    vanishing noise. `erased` says that this would misstate the mean for the targets.
    """

    support: Inputs
    weights: jax.Array
    upper: jax.Array
    singular: Any
    erased: Any

    @property
    def rounded_away(self) -> Any:
        return self.erased

    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        whitened = _whiten_rows(self.upper, cross)
        return whitened, whitened

    def log_evidence(self, problem: Problem) -> jax.Array:
        return error_if(_evidence(self, problem.residual), self.singular, SINGULAR)

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        require_room(problem, 2, "Leaving out each of")
        return error_if(_held_out(self), self.singular, SINGULAR)


def require_room(problem: Problem, matrices: int, doing: str) -> None:
    n, itemsize = len(problem.residual), problem.residual.dtype.itemsize
    require_memory(matrices * n * n * itemsize, f"{doing} {n:,} rows", TOO_LARGE)


@jax.jit
def _whiten_rows(upper: jax.Array, cross: jax.Array) -> jax.Array:
    return factor.whiten(upper, cross.T)


@jax.jit
def _evidence(solution: Factored, y: jax.Array) -> jax.Array:
    fit = (y * solution.weights).sum()
    return gaussian_evidence(fit, factor.log_determinant(solution.upper), y.shape)


@jax.jit
def _held_out(solution: Factored) -> tuple[jax.Array, jax.Array]:
    root = factor.whiten(solution.upper, jnp.eye(len(solution.upper)))
    return from_precision(solution.weights, (root**2).sum(0))


@jax.jit
def _is_regular(upper: jax.Array, gram: jax.Array, noise: Any) -> jax.Array:
    """Whether A, scaled to a unit diagonal, has its least eigenvalue clear of rounding.

    Cholesky often succeeds on a singular matrix, and its pivots need not show it. Two steps of
    inverse iteration do. They are spared if the noise alone is enough.
    """
    n = len(upper)
    level, own = rounding_level(n, 1, n, gram.dtype, upper.dtype), gram.diagonal() + noise

    def probed() -> jax.Array:
        scales = jnp.sqrt(own)[:, None]
        vectors = jnp.asarray(np.random.default_rng(0).standard_normal((n, PROBES)), upper.dtype)
        for _ in range(2):
            unit = vectors / jnp.linalg.norm(vectors, axis=0)
            vectors = scales * factor.solve(upper, scales * unit)
        return (1 / jnp.linalg.norm(vectors, axis=0) > level).all()

    return jax.lax.cond((noise > 2 * level * own).all(), lambda: factor.succeeded(upper), probed)


class _Repair(NamedTuple):
    gram: jax.Array
    targets: jax.Array
    singular: Any = False
    indefinite: Any = False
    rounded_away: Any = False


@jax.jit
def _repair(gram: jax.Array, noises: jax.Array, x: Inputs, y: jax.Array) -> _Repair:
    identity, rows = jnp.eye(len(gram), dtype=y.dtype), (x, noises)
    spectrum = decompose(gram + noises * identity, gram.dtype)
    largest = jax.lax.stop_gradient(spectrum.values[-1])
    filled = gram + jnp.where(largest > 0, largest, 1) * spectrum.apply(is_zero, (), identity)
    singular = spectrum.values[0] == 0
    # Rounding would leak the differences between copies into the nearly singular directions.
    targets = jnp.where(singular, mean_over_copies(rows, y), y)
    return _Repair(filled, targets, singular, spectrum.indefinite, spectrum.rounds_away(rows, y))
