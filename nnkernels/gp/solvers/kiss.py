"""KISS-GP: the data observe values that are interpolated from a grid, so K becomes W K_grid Wᵀ.

Wilson and Nickisch 2015, arXiv:1503.01057. Small grids are solved directly, from WᵀW and Wᵀy alone:
Yadav, Sheldon and Musco 2021, arXiv:2101.11751.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_count, branch, error_if, example_shape
from nnkernels.gp import cholesky as factor
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.solvers import inducing
from nnkernels.gp.solvers.base import Problem, Solution, Solver, from_precision, gaussian_evidence
from nnkernels.gp.solvers.grid import STENCIL, Grid, Stencils, Toeplitz
from nnkernels.gp.solvers.iterative import Iterated, estimated_evidence, low_rank_preconditioner
from nnkernels.gp.solvers.krylov import System
from nnkernels.gp.solvers.sparse import TOO_SHARP
from nnkernels.memory import require_memory
from nnkernels.precision import matmul

FIRST_SIDES = {1: 256, 2: 24, 3: 8}  # by the number of features
LARGEST_DIRECT, LARGEST_CHOSEN = 4096, 2**21  # nodes
ERROR_SHARE = 0.01
TOLERANCE, STEPS, PROBES = 1e-7, 20_000, 8
RANK, PRECONDITIONER_ENTRIES = 64, 2**22


class KISS(Solver):
    """For stationary kernels on up to three features.

    `grid` is the number of nodes along each axis, or one for each. By default they are doubled
    until interpolation adds under 1% to the variance that the data leave at a node.
    """

    adapts = True
    reach = 4.0
    resolution = 1e-3
    grid: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, grid: int | Sequence[int] | None = None):
        sides = None if grid is None else np.ravel(grid).tolist()
        self.grid = None if sides is None else tuple(as_count(s, "grid", STENCIL) for s in sides)

    def anchor(self, problem: Problem) -> tuple[Grid, Stencils, jax.Array | None, Inputs]:
        """The grid, W, and one of two things.

        A small grid gets H with HᵀH = Wᵀ diag(mean noise / noise) W, and a large one the pivots of
        its preconditioner.
        """
        grid, n = self._grid(problem, LARGEST_CHOSEN), len(problem.residual)
        if grid is None:
            raise ValueError(
                f"This kernel is too rough, or the noise too small, for {LARGEST_CHOSEN:,} nodes. "
                "Use a smoother kernel, or accept a larger error by giving the grid: KISS(1000)."
            )
        require_memory(
            16 * n * STENCIL ** len(grid.shape) + 100 * (n + grid.size * 2 ** len(grid.shape)),
            f"KISS with {n:,} rows and {grid.size:,} nodes",
            "Use a smaller grid, or nk.VFE().",
        )
        stencils = grid.stencils(problem.x)
        if grid.size > LARGEST_DIRECT:
            rank = int(np.clip(PRECONDITIONER_ENTRIES // n, 1, RANK))
            return grid, stencils, None, inducing.choose(problem.kernel, problem.x, rank)
        return grid, stencils, _root(stencils.gram(problem.noises.mean() / problem.noises)), None

    def is_slow(self, problem: Problem) -> bool:
        return self.grid is None and self._grid(problem, LARGEST_DIRECT // 2) is None

    def solve(self, problem: Problem, anchor: Any) -> OnGrid:
        (grid, stencils, root, pivots), problem = anchor, self.noisy(problem)
        points, y = grid.points, problem.residual
        if root is None:
            toeplitz = grid.toeplitz(problem.kernel)
            system = _system(problem, toeplitz, stencils, pivots)
            inner = Iterated(problem.x, system.solve(y), system, PROBES, "a grid")
            weights = stencils.scatter(inner.weights)
            return _Large(points, weights, grid, toeplitz(weights), stencils, inner)
        small = _solve_directly(problem.kernel(points), y, problem.noises, grid, stencils, root)
        return error_if(small, ~factor.succeeded(small.upper), TOO_SHARP)

    def objective(self, problem: Problem, anchor: Any, name: str) -> jax.Array:
        grid, stencils, root, pivots = anchor
        if root is not None or name != "marginal_likelihood":
            return super().objective(problem, anchor, name)
        system = _system(problem, grid.toeplitz(problem.kernel), stencils, pivots)
        return estimated_evidence(system, problem.residual, PROBES)[0]

    def _grid(self, problem: Problem, largest: int) -> Grid | None:
        problem, shape = self.noisy(problem), example_shape(problem.x)
        if not problem.kernel.is_stationary or len(shape) > 1 or shape[0] not in FIRST_SIDES:
            raise ValueError(
                "KISS needs a stationary kernel, such as RBF, Matern or Periodic, and inputs with "
                f"at most three features; these have shape {shape}. nk.VFE() takes any."
            )
        n, features = problem.x.shape
        if self.grid is not None:
            if len(self.grid) not in (1, features):
                raise ValueError(f"grid has {len(self.grid)} sides, but x has {features} features.")
            return Grid.around(problem.x, self.grid * (features // len(self.grid)))
        if problem.traced:
            raise ValueError("Under jit or grad, KISS needs the size of its grid: KISS(1000).")
        sides, noise = np.full(features, FIRST_SIDES[features]), float(np.min(problem.noise))
        while sides.prod() <= largest:
            grid = Grid.around(problem.x, tuple(sides.tolist()))
            errors = grid.errors(problem.kernel)
            if errors.sum() <= ERROR_SHARE * noise * min(1, grid.size / n):
                return grid
            sides[errors.argmax()] *= 2
        return None


class OnGrid(Solution):
    """Inside the grid the mean is interpolated, which takes no kernel entries."""

    grid: Grid
    node_means: jax.Array
    stencils: Stencils

    def mean(self, x: Inputs, cross: Callable[[], jax.Array]) -> jax.Array:
        inside, interpolated = self.grid.holds(x), self.grid.stencils(x).gather(self.node_means)
        return branch(
            inside.all(),
            lambda: interpolated,
            lambda: jnp.where(inside[:, None], interpolated, matmul(cross(), self.weights)),
        )

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        toeplitz, units = self.grid.toeplitz(problem.kernel), jnp.eye(len(cross))
        interpolated = toeplitz(self.grid.stencils(x).scatter(units))
        return self.solved(problem, jnp.where(self.grid.holds(x), interpolated, cross.T))

    @abc.abstractmethod
    def solved(self, problem: Problem, values: jax.Array) -> jax.Array:
        """A⁻¹ W `values`, which are at the nodes."""


class _Small(OnGrid):
    """The data are as good as one observation of H u for each node, with UᵀU = H K Hᵀ + noise."""

    root: jax.Array
    upper: jax.Array
    evidence: jax.Array

    @jax.jit
    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        whitened = factor.whiten(self.upper, matmul(self.root, cross.T))
        return whitened, whitened

    def solved(self, problem: Problem, values: jax.Array) -> jax.Array:
        weights = matmul(self.root.T, factor.solve(self.upper, matmul(self.root, values)))
        rest = values - self.grid.toeplitz(problem.kernel)(weights)
        return self.stencils.gather(rest) / problem.noises[:, None]

    def log_evidence(self, problem: Problem) -> jax.Array:
        return self.evidence

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        prior, noises = problem.kernel(self.support), problem.noises
        whitened, _ = self.explained(prior)
        var = self.stencils.sandwich(prior - matmul(whitened.T, whitened))
        error = problem.residual - self.stencils.gather(self.node_means)
        return from_precision(error / noises[:, None], (1 - var / noises) / noises)


class _Large(OnGrid):
    inner: Iterated

    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        def through(row: Any) -> jax.Array:
            return self.stencils.scatter(self.inner.system.solve(self.stencils.gather(row.T)))

        return cross.T, in_blocks(through, cross, self.inner.support, axis=1)

    def solved(self, problem: Problem, values: jax.Array) -> jax.Array:
        return self.inner.system.solve(self.stencils.gather(values))

    def log_evidence(self, problem: Problem) -> jax.Array:
        return self.inner.log_evidence(problem)

    def evidence_stderr(self, problem: Problem) -> Any:
        return self.inner.evidence_stderr(problem)

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return self.inner.held_out(problem)


class _Product(eqx.Module):
    stencils: Stencils
    toeplitz: Toeplitz

    def __call__(self, v: jax.Array) -> jax.Array:
        return self.stencils.gather(self.toeplitz(self.stencils.scatter(v)))


def _system(problem: Problem, toeplitz: Toeplitz, stencils: Stencils, pivots: Inputs) -> System:
    preconditioner = low_rank_preconditioner(problem, pivots)
    return System(_Product(stencils, toeplitz), problem.noises, preconditioner, TOLERANCE, STEPS)


@jax.jit
def _root(gram: jax.Array) -> jax.Array:
    """Nodes far from all data make the matrix singular. They get a negligible observation of 0."""
    return factor.cholesky(gram, 100 * jnp.finfo(gram.dtype).eps * gram.diagonal().max())


@jax.jit
def _solve_directly(
    prior: Any, y: Any, noises: Any, grid: Grid, stencils: Stencils, root: jax.Array
) -> _Small:
    noise = noises.mean()
    targets = factor.whiten(root, stencils.scatter(y * (noise / noises)[:, None]))
    upper = factor.cholesky(matmul(root, matmul(prior, root.T)), noise)
    solved = factor.solve(upper, targets)
    fit = (y**2 / noises[:, None]).sum() - (targets**2).sum() / noise + (targets * solved).sum()
    volume = jnp.log(noises).sum() - grid.size * jnp.log(noise) + factor.log_determinant(upper)
    weights, evidence = matmul(root.T, solved), gaussian_evidence(fit, volume, y.shape)
    return _Small(
        grid.points, weights, grid, matmul(prior, weights), stencils, root, upper, evidence
    )
