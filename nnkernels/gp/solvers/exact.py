"""Solves with K + noise by factoring it, singular or not, and adds no jitter."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, branch, error_if, is_in_host_memory
from nnkernels.gp import cholesky as factor
from nnkernels.gp.solvers.base import (
    Problem,
    Solution,
    Solver,
    from_precision,
    gaussian_evidence,
)
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.memory import require_memory
from nnkernels.precision import resolve_dtype
from nnkernels.spectrum import INDEFINITE, decompose, is_zero, mean_over_copies, rounding_level

PROBES = 2
SINGULAR = "The kernel matrix is singular, so the targets have no density. Raise noise_var."
TOO_LARGE = (
    "Give the GP solver=nk.ConjugateGradients(), which is exact and stores no such matrix, or the "
    "faster approximation nk.VFE()."
)


class Cholesky(Solver):
    """Exact to rounding, in n³ / 3 operations and 8 n² bytes."""

    def solve(self, problem: Problem, anchor: Any) -> Factored:
        (kernel, x, y, noise), concrete = problem, is_in_host_memory(problem)
        # A sum or a product holds its parts' matrices while it combines them.
        lean = concrete and isinstance(kernel, TiledKernel)
        require_room(problem, 1.1 if lean else 3, "Exact inference on")
        if concrete and (solution := _in_place(problem)):
            return solution
        gram, regular = kernel(x), False
        if not concrete:
            fixed, fixed_noise = jax.lax.stop_gradient((gram, noise))
            trial = factor.cholesky(fixed, fixed_noise)
            regular = _is_regular(trial, fixed.diagonal(), fixed_noise, gram.dtype)
            if not problem.traced and regular:
                return Factored(x, jnp.asarray(factor.solve(trial, y)), trial, False, False)
        return repaired(problem, gram, regular)


def repaired(problem: Problem, gram: jax.Array, regular: Any = False) -> Factored:
    """The solution from a kernel matrix that may be singular."""
    _, x, y, noise = problem
    require_memory(
        5 * gram.size * y.dtype.itemsize,
        "Under jit or grad, or with a singular kernel matrix, this solve",
        "Use fewer rows, or call it plainly with a larger noise_var.",
    )
    repair = branch(
        regular,
        lambda: _Repair(gram.astype(y.dtype), y),
        lambda: _repair(gram, problem.noises, x, y),
    )
    upper = factor.cholesky(error_if(repair.gram, repair.indefinite, INDEFINITE), noise)
    weights = jnp.asarray(factor.solve(upper, repair.targets))
    return Factored(x, weights, upper, repair.singular, repair.rounded_away)


class Factored(Solution):
    """UᵀU = A.

    If A is singular, U factors A + cP instead, where P projects on A's null space. No kernel
    column has a part in that space, so predictions are those of the pseudo-inverse: the limit of
    vanishing noise. `rounded_away` says that this would misstate the mean for the targets.
    """

    upper: jax.Array
    singular: Any
    _rounded_away: Any

    @property
    def method(self) -> str:
        return "Cholesky"

    @property
    def rounded_away(self) -> Any:
        return self._rounded_away

    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        whitened = jnp.asarray(
            factor.whiten(self.upper, (np.asarray(cross) if is_in_host_memory(cross) else cross).T)
        )
        return whitened, whitened

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        return jnp.asarray(factor.solve(self.upper, cross.T))

    def log_evidence(self, problem: Problem) -> jax.Array:
        return error_if(_evidence(self, problem.residual), self.singular, SINGULAR)

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        require_room(problem, 2, "Leaving out each of")
        return error_if(_held_out(self), self.singular, SINGULAR)


def _in_place(problem: Problem) -> Factored | None:
    """The solution from a single matrix in memory, unless that is singular."""
    kernel, x, y, noise = problem
    matrix = kernel.upper_triangle(x)
    own = matrix.diagonal().copy()
    upper = factor.factor_in_place(matrix.astype(y.dtype, copy=False), noise)
    if not _is_regular(upper, own, noise, own.dtype):
        return None
    weights, kept = jax.device_put((factor.solve(upper, y), upper))
    return Factored(x, weights, kept, False, False)


def require_room(problem: Problem, matrices: float, doing: str) -> None:
    n, itemsize = len(problem.residual), problem.residual.dtype.itemsize
    require_memory(matrices * n * n * itemsize, f"{doing} {n:,} rows", TOO_LARGE)


@jax.jit
def _evidence(solution: Factored, y: jax.Array) -> jax.Array:
    fit = (y * solution.weights).sum()
    return gaussian_evidence(fit, factor.log_determinant(solution.upper), y.shape)


@jax.jit
def _held_out(solution: Factored) -> tuple[jax.Array, jax.Array]:
    root = factor.whiten(solution.upper, jnp.eye(len(solution.upper)))
    return from_precision(solution.weights, (root**2).sum(0))


def _is_regular(upper: Any, own: Any, noise: Any, source: np.dtype) -> Any:
    solve = functools.partial(factor.solve, upper)
    return is_regular(solve, factor.succeeded(upper), own, noise, source)


def is_regular(solve: Callable, factored: Any, own: Any, noise: Any, source: np.dtype) -> Any:
    """Whether A, scaled to a unit diagonal, has its least eigenvalue clear of rounding.

    Cholesky often succeeds on a singular matrix, and its pivots need not show it. Two steps of
    inverse iteration do. They are spared if the noise alone is enough.
    """
    n, own, dtype = len(own), own + noise, resolve_dtype()
    level = rounding_level(n, 1, n, source, dtype)

    def probed() -> Any:
        scales = abs(own[:, None]) ** 0.5
        vectors: Any = np.random.default_rng(0).standard_normal((n, PROBES)).astype(dtype)
        for _ in range(2):
            unit = vectors / jnp.linalg.norm(vectors, axis=0)
            vectors = jnp.multiply(scales, solve(scales * unit))
        return (1 / jnp.linalg.norm(vectors, axis=0) > level).all()

    return branch((noise > 2 * level * own).all(), lambda: factored, probed)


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
