"""neural-tangents' kernel arrays as the matrices that the native solvers and flows work on."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import as_rows, as_scale, error_if, is_traced, require_finite
from nnkernels.dynamics.closed_form import for_each_time
from nnkernels.dynamics.gradient_flow import flow_gain
from nnkernels.gp import cholesky as factor
from nnkernels.gp.solvers.base import Problem
from nnkernels.gp.solvers.exact import Cholesky, Factored
from nnkernels.kernels.known import KnownMatrix
from nnkernels.nt.arguments import Axes, as_axes, precision_of
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import INDEFINITE, ROUNDED_AWAY, Spectrum, decompose

ERASED = f"{ROUNDED_AWAY} Or raise diag_reg."


def as_matrix(kernel: Any) -> Any:
    """(n1, n2, a, a, b, b) as (n1 a b, n2 a b), in the widest type."""
    kernel = as_rows(kernel, "The kernel")
    if kernel.ndim % 2:
        raise ValueError(f"A kernel's axes come in pairs, but it has shape {kernel.shape}.")
    rows = kernel.transpose(*range(0, kernel.ndim, 2), *range(1, kernel.ndim, 2))
    return jnp.asarray(rows.reshape(math.prod(kernel.shape[::2]), -1), resolve_dtype())


def as_zipped(matrix: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    """The inverse of `as_matrix`, for a square one."""
    return matrix.reshape(2 * rows).transpose(np.arange(2 * len(rows)).reshape(2, -1).T.ravel())


class Columns:
    """Arrays shaped like y, as matrices with a column for each entry of the traced axes."""

    def __init__(self, y: Any, trace_axes: Axes):
        self.y = as_rows(y, "y_train")
        self.traced = as_axes(trace_axes, self.y.ndim)
        self.last = tuple(range(-len(self.traced), 0))
        self.sizes = tuple(self.y.shape[axis] for axis in self.traced)
        self.rows = tuple(np.delete(self.y.shape, self.traced).tolist())

    def of(self, values: Any) -> jax.Array:
        moved = jnp.moveaxis(jnp.asarray(values, resolve_dtype()), self.traced, self.last)
        return moved.reshape(-1, math.prod(self.sizes))

    def restored(self, matrix: jax.Array, kernel: Any) -> jax.Array:
        """For a matrix that has this kernel's rows."""
        self.require_fit(kernel)
        return jnp.moveaxis(matrix.reshape(*kernel.shape[::2], *self.sizes), self.last, self.traced)

    def shape(self, kernel: Any) -> tuple[int, ...]:
        self.require_fit(kernel)
        rows = iter(kernel.shape[::2])
        return tuple(
            n if axis in self.traced else next(rows) for axis, n in enumerate(self.y.shape)
        )

    def require_fit(self, kernel: Any) -> None:
        if kernel.shape[1::2] != self.rows:
            raise ValueError(
                f"y_train has shape {self.y.shape}, of which the axes {self.traced} are traced. A "
                f"kernel needs a pair of axes for each other one, but has shape {kernel.shape}."
            )


class Memo:
    """Keeps results that are plain arrays. One from inside a trace would not outlast that."""

    def __init__(self) -> None:
        self.kept: dict[Any, Any] = {}

    def __call__(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key in self.kept:
            return self.kept[key]
        value = compute()
        if not is_traced(value):
            self.kept[key] = value
        return value


def _kept(fn: Callable[[Any], Any]) -> Any:
    return property(lambda self: self.memo(fn, lambda: fn(self)))


class System:
    """A training kernel with its ridge, factored or decomposed when that is first needed."""

    def __init__(self, kernel: Any, columns: Columns, diag_reg: Any, is_absolute: bool):
        columns.require_fit(kernel)
        self.kernel, self.columns, self.dtype = kernel, columns, precision_of(kernel)
        self.diag_reg, self.is_absolute, self.memo = diag_reg, is_absolute, Memo()

    @_kept
    def matrix(self) -> jax.Array:
        return as_matrix(self.kernel)

    @_kept
    def ridge(self) -> Any:
        ridge = as_scale(self.diag_reg, "diag_reg")
        return ridge if self.is_absolute else ridge * self.matrix.diagonal().mean()

    @property
    def regularised(self) -> jax.Array:
        return self.matrix + self.ridge * jnp.eye(len(self.matrix))

    @_kept
    def factored(self) -> Factored:
        # Copies of an input give equal rows, so the rows can stand for the inputs.
        kernel, y = KnownMatrix(self.matrix.astype(self.dtype)), self.columns.of(self.columns.y)
        return Cholesky().solve(Problem(kernel, self.matrix, y, self.ridge), None)

    @_kept
    def spectrum(self) -> Spectrum:
        spectrum = decompose(self.regularised, self.dtype)
        return error_if(spectrum, spectrum.indefinite, INDEFINITE)

    def change(self, t: Any, residual: Any, cross: Any) -> jax.Array:
        """How far the outputs move by time t: at the test inputs or, without `cross`, at X."""
        if t is None and cross is None:
            return jnp.asarray(residual, self.dtype)
        left = self.regularised if cross is None else as_matrix(cross)
        shaped = self.kernel if cross is None else cross
        self.columns.require_fit(shaped)
        right = self.columns.of(residual)
        moved = self._each(
            t, right, lambda solved: self.columns.restored(matmul(left, solved), shaped)
        )
        return require_finite(moved.astype(self.dtype))

    def of_weights(self, t: Any, cross: Any, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`fn` of the matrix W at each time, where outputs move by Wᵀ times the residual."""
        if t is None and cross is None:
            return fn(jnp.eye(len(self.matrix)))
        return self._each(t, self.regularised if cross is None else as_matrix(cross).T, fn)

    def _each(self, t: Any, right: jax.Array, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        if t is None:
            solved = jnp.asarray(factor.solve(self.factored.upper, right))
            return fn(error_if(solved, self.factored.rounded_away, ERASED))
        times = (
            error_if(t, ~(t >= 0).all(), "t must be at least 0, and not NaN.") / self.columns.y.size
        )
        spectrum, times = self.spectrum, times.astype(right.dtype)
        return for_each_time(lambda time: fn(spectrum.apply(flow_gain, time, right)), times)
