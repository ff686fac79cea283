"""Exact inference from products with the kernel matrix, which need never be stored."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_constant, as_count, branch, is_traced, take_rows
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.solvers import inducing
from nnkernels.gp.solvers.base import (
    KEPT_BYTES,
    Problem,
    Solution,
    Solver,
    from_precision,
    gaussian_evidence,
)
from nnkernels.gp.solvers.exact import SINGULAR
from nnkernels.gp.solvers.krylov import Preconditioner, System
from nnkernels.kernels.base import Kernel
from nnkernels.loops import even_size, fold, padded_blocks
from nnkernels.memory import require_memory
from nnkernels.precision import matmul
from nnkernels.spectrum import mean_over_copies

BLOCK = 2048


class ConjugateGradients(Solver):
    """Exact to a relative residual of `tolerance`, or else an error.

    Args:
        rank: of the pivoted Cholesky factor that preconditions it.
        probes: random vectors for the log-determinant, whose estimate has no bias.
        steps: the most products with the kernel matrix that one solve may take.
        stored_bytes: a kernel matrix up to this size is kept. A larger one is computed anew, block
            by block, for each product.
    """

    adapts = True
    resolution = 1e-2
    tolerance: float = eqx.field(static=True, default=1e-8)
    rank: int = eqx.field(static=True, default=500)
    probes: int = eqx.field(static=True, default=16)
    steps: int = eqx.field(static=True, default=2000)
    stored_bytes: float = eqx.field(static=True, default=KEPT_BYTES)

    def __check_init__(self) -> None:
        if as_constant(self.tolerance, "tolerance") >= 1:
            raise ValueError(f"tolerance is relative, so must be below 1, not {self.tolerance}.")
        as_constant(self.stored_bytes, "stored_bytes", positive=False)
        for name, least in {"rank": 1, "probes": 2, "steps": 1}.items():
            as_count(getattr(self, name), name, least)

    def anchor(self, problem: Problem) -> Inputs:
        return inducing.choose(problem.kernel, problem.x, self.rank)

    def solve(self, problem: Problem, anchor: Inputs) -> Iterated:
        product = self._product(problem)
        source = "a matrix in memory" if isinstance(product, _InMemory) else "recomputed tiles"
        return self.iterate(problem, anchor, product, source)

    def iterate(self, problem: Problem, anchor: Inputs, product: Callable, source: str) -> Iterated:
        """The solution, given the product with the kernel matrix and a word on where that is."""
        system, y, noises = self._system(problem, anchor, product), problem.residual, problem.noises
        # Copies of a row with no noise must agree, or there is no solution to converge to.
        negligible = noises.min() < system.preconditioner.rest.min() * _least_rest(y.dtype)
        targets = branch(negligible, lambda: mean_over_copies((problem.x, noises), y), lambda: y)
        return Iterated(problem.x, system.solve(targets), system, self.probes, source)

    def objective(self, problem: Problem, anchor: Inputs, name: str) -> jax.Array:
        if name != "marginal_likelihood":
            return super().objective(problem, anchor, name)
        system = self._system(problem, anchor, self._product(problem))
        return estimated_evidence(system, problem.residual, self.probes)[0]

    def _product(self, problem: Problem) -> Callable:
        kernel, x, y, _ = problem
        stored = len(y) ** 2 * y.dtype.itemsize <= self.stored_bytes
        return _InMemory(kernel(x).astype(y.dtype)) if stored else Recomputed(kernel, x)

    def _system(self, problem: Problem, anchor: Inputs, product: Callable) -> System:
        preconditioner = low_rank_preconditioner(problem, anchor)
        return System(product, problem.noises, preconditioner, self.tolerance, self.steps)


class Iterated(Solution):
    system: System
    probes: int = eqx.field(static=True)
    source: str = eqx.field(static=True)

    @property
    def method(self) -> str:
        return f"conjugate gradients over {self.source}"

    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        return cross.T, self.system.solve(cross.T.astype(self.weights.dtype))

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        return self.explained(cross)[1]

    def log_evidence(self, problem: Problem) -> jax.Array:
        return estimated_evidence(self.system, problem.residual, self.probes)[0]

    def evidence_stderr(self, problem: Problem) -> Any:
        return estimated_evidence(self.system, problem.residual, self.probes)[1]

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return held_out_by_solving(self)


def held_out_by_solving(solution: Solution) -> tuple[jax.Array, jax.Array]:
    """`held_out` for an exact solution. A⁻¹'s diagonal takes a solve for every row."""
    rows = np.arange(len(solution.weights))

    def diagonal(block: np.ndarray) -> jax.Array:
        units = jax.nn.one_hot(block, len(rows), dtype=solution.weights.dtype)
        return jnp.multiply(*solution.explained(units)).sum(0)

    return from_precision(solution.weights, in_blocks(diagonal, rows, rows))


def low_rank_preconditioner(problem: Problem, points: Inputs) -> Preconditioner:
    (kernel, x, y, _), basis = problem, inducing.Basis(problem.kernel, points)
    require_memory(
        3 * len(y) * basis.size * y.dtype.itemsize,
        f"A preconditioner of rank {basis.size:,} for {len(y):,} rows",
        "Lower the rank, or use the solver nk.VFE().",
    )
    features, missed = in_blocks(lambda block: basis.features(kernel, block), x, points)
    return Preconditioner(features, _rest(features, missed, problem.noises))


def estimated_evidence(system: System, y: jax.Array, probes: int) -> tuple[jax.Array, jax.Array]:
    """log p(y), and its standard error."""
    try:
        terms, stderr = system.evidence_terms(y, probes)
    except ArithmeticError as error:
        if system.noise.min() > 0:
            raise
        raise ValueError(SINGULAR) from error
    return gaussian_evidence(terms, 0, y.shape), stderr / 2


class _InMemory(eqx.Module):
    matrix: jax.Array

    def __call__(self, v: jax.Array) -> jax.Array:
        return matmul(self.matrix, v)


class Recomputed(eqx.Module):
    """Products from the blocks of one triangle, each of which is used twice."""

    kernel: Kernel
    x: Inputs

    def __call__(self, v: jax.Array) -> jax.Array:
        n, traced = len(v), is_traced(self, v)
        rows, real = padded_blocks(n, even_size(n, BLOCK))
        blocks, parts = take_rows(self.x, rows), v[rows] * real[..., None]
        blocks = jax.tree.map(jnp.asarray, blocks) if traced else jax.device_get(blocks)

        def on_diagonal(total: jax.Array, i: Any) -> jax.Array:
            return _with_block(total, self.kernel(take_rows(blocks, i)), parts, i, i)

        def above(total: jax.Array, at: Any) -> jax.Array:
            block = self.kernel(*(take_rows(blocks, index) for index in at))
            return _with_block(total, block, parts, *at)

        total = fold(on_diagonal, 0 * parts, np.arange(len(rows)), traced, "Kernel blocks")
        total = fold(above, total, np.triu_indices(len(rows), 1), traced, "Kernel blocks")
        return total.reshape(-1, v.shape[1])[:n]


@jax.jit
def _with_block(total: jax.Array, block: jax.Array, parts: jax.Array, i: Any, j: Any) -> jax.Array:
    mirrored = matmul(parts[i].T, block).T * (i != j)
    return total.at[i].add(matmul(block, parts[j])).at[j].add(mirrored)


def _least_rest(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) ** 0.6


@jax.jit
def _rest(features: jax.Array, missed: jax.Array, noises: jax.Array) -> jax.Array:
    """The preconditioner's diagonal, with a floor that keeps Woodbury's identity accurate."""
    trace = (features**2).sum()
    return noises + missed.mean() + _least_rest(noises.dtype) * jnp.where(trace > 0, trace, 1)
