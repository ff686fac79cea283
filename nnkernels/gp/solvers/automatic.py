"""The default solver: exact at every size, by whichever method the memory allows."""

from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_constant, is_traced
from nnkernels.gp import cholesky as factor
from nnkernels.gp.solvers.base import (
    Folder,
    Problem,
    Solution,
    Solver,
    gaussian_evidence,
)
from nnkernels.gp.solvers.exact import TOO_LARGE, Cholesky, is_regular, repaired
from nnkernels.gp.solvers.iterative import ConjugateGradients, Recomputed, held_out_by_solving
from nnkernels.kernels.base import Kernel
from nnkernels.memory import free_bytes, free_host_bytes
lazy from nnkernels.scale.computed import ComputedMatrix, SharedOut
lazy from nnkernels.scale.tiled import TiledMatrix
lazy from nnkernels.scale.writing import gram

LARGEST_SQUARE = 16_384  # rows; beyond, half of a square matrix is too much memory to waste
LARGEST_UNAIDED = 250_000  # rows; beyond, each step of conjugate gradients takes many minutes
USABLE_SHARE = 0.9  # of the free memory
SPARE_PANELS = 3  # for the factorisation's temporaries


class Exact(Solver):
    """Cholesky on one triangle while that fits in memory, and conjugate gradients beyond.

    Args:
        store: a folder for the training set's kernel matrix, as `nk.gram` writes it. A run that
            is interrupted goes on from there, and no entry is computed twice.
        client: a Dask client, or its scheduler's address, for all kernel entries.
        memory: the bytes that it may use. By default, 90% of what is free.
    """

    store: Folder = eqx.field(static=True, default=None, kw_only=True)
    client: Any = eqx.field(static=True, default=None, kw_only=True)
    memory: float | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.memory is not None:
            as_constant(self.memory, "memory")
        if not isinstance(self.store, str | Path | None):
            raise TypeError(f"store must be a folder's path, not {self.store!r}.")

    def shared_out(self, kernel: Kernel, rows: int) -> Kernel:
        several = rows > LARGEST_SQUARE and jax.local_device_count() > 1
        return SharedOut(kernel, self.client) if several or self.client is not None else kernel

    def solve(self, problem: Problem, anchor: Any) -> Solution:
        (kernel, x, y, _), n = problem, len(problem.residual)
        unaided = self.store is None and self.client is None
        if problem.traced or (unaided and self._suits_a_square(n, y.dtype.itemsize)):
            return Cholesky().solve(problem, anchor)
        panel = min(n, factor.BLOCK)
        needed = (n * (n + panel) / 2 + SPARE_PANELS * n * panel) * y.dtype.itemsize
        room = self.memory or USABLE_SHARE * free_host_bytes()
        fits = needed <= room
        if not fits and unaided and n > LARGEST_UNAIDED:
            raise MemoryError(
                f"Exact inference on {n:,} rows needs {needed / 1e9:,.1f} GB, or else days of "
                f"iterations. {TOO_LARGE} nk.Exact(store=..., client=...) takes more."
            )
        matrix = self._matrix(kernel, x, None, self.store)
        if fits:
            return _by_panels(problem, matrix) or _singular(problem, matrix, room)
        solver, source = ConjugateGradients(), "recomputed" if self.store is None else "stored"
        product = _TileProduct(matrix, Recomputed(kernel, x))
        problem = problem._replace(kernel=self.shared_out(kernel, n))
        return solver.iterate(problem, solver.anchor(problem), product, f"{source} tiles")

    def in_tiles(self, kernel: Kernel, x1: Inputs, x2: Inputs, store: Folder) -> TiledMatrix | None:
        is_local = store is None and (self.client is None or is_traced(kernel, x1, x2))
        return None if is_local else self._matrix(kernel, x1, x2, store)

    def _matrix(self, kernel: Kernel, x1: Inputs, x2: Inputs | None, store: Folder) -> TiledMatrix:
        if store is None:
            return ComputedMatrix(kernel, x1, x2, self.client)
        return gram(kernel, x1, x2, out=store, client=self.client)

    def _suits_a_square(self, n: int, itemsize: int) -> bool:
        room = n * n * itemsize * 3
        if self.memory is None and n <= factor.BLOCK:
            return True
        small = n <= LARGEST_SQUARE or (
            jax.default_backend() != "cpu" and jax.local_device_count() == 1
        )
        return small and room <= (self.memory or USABLE_SHARE * free_bytes())


class _TileProduct(eqx.Module):
    matrix: Any = eqx.field(static=True)
    under_trace: Recomputed

    def __call__(self, v: jax.Array) -> jax.Array:
        return self.under_trace(v) if is_traced(v) else jnp.asarray(self.matrix @ v)


class Panelled(Solution):
    """UᵀU = A, where only the bands of rows on and above the diagonal are held."""

    panels: list[Any]

    @property
    def method(self) -> str:
        return "Cholesky on one triangle"

    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        whitened = jnp.asarray(factor.whiten_by_panels(self.panels, cross.T))
        return whitened, whitened

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        return jnp.asarray(factor.solve_by_panels(self.panels, cross.T))

    def log_evidence(self, problem: Problem) -> jax.Array:
        y, own = problem.residual, jnp.concatenate([panel.diagonal() for panel in self.panels])
        return gaussian_evidence((y * self.weights).sum(), 2 * jnp.log(own).sum(), y.shape)

    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return held_out_by_solving(self)


def _by_panels(problem: Problem, matrix: TiledMatrix) -> Panelled | None:
    """The solution, unless the matrix is singular."""
    y, noises = np.asarray(problem.residual), np.asarray(problem.noises)
    panels = matrix.upper_panels(factor.BLOCK, y.dtype)
    own = np.concatenate([panel.diagonal() for panel in panels])
    for panel in panels:
        panel[np.diag_indices(len(panel))] += noises[-panel.shape[1] :][: len(panel)]

    def solve(right: Any) -> Any:
        return factor.solve_by_panels(panels, right)

    if factor.factor_panels(panels) and is_regular(solve, True, own, noises, matrix.dtype):
        return Panelled(problem.x, jnp.asarray(solve(y)), panels)
    return None


def _singular(problem: Problem, matrix: TiledMatrix, room: float) -> Solution:
    if (needed := 6 * len(matrix) ** 2 * problem.residual.dtype.itemsize) > room:
        raise MemoryError(
            f"The kernel matrix is singular, and such a solve needs {needed / 1e9:,.1f} GB. Raise "
            "noise_var, or drop repeated rows."
        )
    return repaired(problem, jnp.asarray(matrix[:]))
