"""The exact objectives and their gradients, from one inverse and one pass over the kernel's tiles.

The slope in the matrix A has a closed form, so JAX need only pull it back through the kernel. That
is done a tile at a time, so that a new number of rows compiles nothing.
Rasmussen and Williams 2006, Gaussian Processes for Machine Learning, section 5.4.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from nnkernels.checks import Inputs, take_rows
from nnkernels.gp import hyperparameters
from nnkernels.gp.cholesky import factor_in_place, solve, succeeded
from nnkernels.gp.fitting.task import Evaluation, Task
from nnkernels.gp.means import mean_at
from nnkernels.gp.solvers.base import from_precision, gaussian_evidence, held_out_density
from nnkernels.gp.solvers.exact import SINGULAR, require_room
from nnkernels.kernels.base import Combined, Kernel, ScaledKernel
from nnkernels.kernels.known import KnownMatrix
from nnkernels.loops import even_size, padded_blocks, shared_size
from nnkernels.precision import resolve_dtype
from nnkernels.progress import ONE_THREAD, threaded_map
from nnkernels.spectrum import INDEFINITE, rounding_level

TILE, TILE_STEP = 256, 16


class ExactObjective:
    """If the noise is free, it is raised by what keeps A clear of rounding."""

    def __init__(self, gp: Any, task: Task):
        self.task, self.y, n = task, np.asarray(task.y).reshape(len(task.y), -1), len(task.y)
        require_room(gp.problem(task.x, task.y), 4, "Fitting exactly to")
        self.gp = dataclasses.replace(gp, kernel=_cached(gp.kernel, "kernel", task))
        side = shared_size(n) if n <= TILE else -(-even_size(n, TILE) // TILE_STEP) * TILE_STEP
        self.rows, self.real = padded_blocks(n, side)
        self.blocks = [jax.device_put(take_rows(task.x, rows)) for rows in self.rows]

    def anchored(self, gp: Any) -> ExactObjective:
        return self

    def score(self, values: dict[str, Any]) -> float:
        return self._evaluate(values, slopes=False).value

    def __call__(self, values: dict[str, Any]) -> Evaluation:
        return self._evaluate(values, slopes=True)

    def _evaluate(self, values: dict[str, Any], slopes: bool) -> Evaluation:
        gp, x = hyperparameters.assign(self.gp, values), self.task.x
        gram = gp.kernel.upper_triangle(x)
        y = self.y - np.asarray(mean_at(gp.mean, x, self.y.shape[1]))
        matrix, diagonal = gram.astype(y.dtype, copy=False), np.diag_indices(len(y))
        level = float(rounding_level(len(y), 1, len(y), gram.dtype, y.dtype))
        floor, largest = 4 * level * ("noise_var" in values), matrix[diagonal].argmax()
        noise = gp.noise_var + floor * matrix[largest, largest]
        own, lower = matrix[diagonal] + noise, factor_in_place(matrix, noise).T
        if not succeeded(lower) or (lower[diagonal] ** 2 <= level * own).any():
            raise ValueError(INDEFINITE if floor else SINGULAR)
        weights = np.asarray(solve(lower.T, y))
        value = gaussian_evidence((y * weights).sum(), 2 * np.log(lower[diagonal]).sum(), y.shape)
        marginal = self.task.options.objective == "marginal_likelihood"
        if marginal and not slopes:
            return Evaluation(float(value), {}, noise)

        # LAPACK's potri, which JAX lacks, takes a third of the work of solving for the identity.
        upper = scipy.linalg.get_lapack_funcs("potri", [lower])(lower, True, True)[0].T
        if (upper[diagonal] * own * level >= 1).any():
            raise ValueError(SINGULAR)
        if marginal:
            in_matrix, in_y = _marginal_slopes(upper, weights), -weights
        else:
            value, in_matrix, in_y = _leave_one_out(upper, weights)
        if not slopes:
            return Evaluation(float(value), {}, noise)
        in_noise = in_matrix[diagonal]
        in_matrix[largest, largest] += floor * in_noise.sum()
        found = self._pull_back(gp, values, in_matrix, -in_y)
        if "noise_var" in values:
            found["noise_var"] = in_noise if np.ndim(noise) else in_noise.sum()
        return Evaluation(float(value), found, noise)

    def _pull_back(self, gp: Any, values: Any, in_matrix: np.ndarray, in_mean: np.ndarray) -> Any:
        """The slopes in the kernel's and the mean's values. Only the upper triangle is read."""
        values = {name: value for name, value in values.items() if name != "noise_var"}
        parts, side = {"kernel": gp.kernel, "mean": gp.mean}, self.rows.shape[1]

        def tile(at: tuple[Any, Any]) -> Any:
            (i, j), block = at, functools.partial(_block, side, *at)
            weights, on_diagonal = block(in_matrix), self.real[i] * (i == j)
            rows = weights.diagonal() * on_diagonal, in_mean[self.rows[i]] * on_diagonal[:, None]
            own = jax.tree.map(
                lambda part: KnownMatrix(block(part.matrix)) if _is_known(part) else part,
                parts,
                is_leaf=_is_known,
            )
            weights = np.triu(weights, 1) if i == j else weights
            slopes = _tile_slopes(values, own, self.blocks[i], self.blocks[j], weights, *rows)
            return jax.device_get(slopes)

        places = zip(*np.triu_indices(len(self.rows)), strict=True)
        shares = list(threaded_map(tile, places)) if values else []
        return {name: sum(share[name] for share in shares) for name in values}


def _marginal_slopes(upper: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(ααᵀ - outputs A⁻¹) / 2, over the upper triangle of A⁻¹."""
    syrk = scipy.linalg.get_blas_funcs("syrk", [upper])
    return syrk(0.5, weights, -weights.shape[1] / 2, upper.T, lower=True, overwrite_c=True).T


def _leave_one_out(upper: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """The log density of each row given the others, and its slopes in A and in y."""
    inverse = upper + np.triu(upper, 1).T
    error, var = from_precision(weights, inverse.diagonal())
    in_y, in_precision = -inverse @ error, (error**2 + var[:, None]).sum(1) / 2
    mixed = in_y @ weights.T
    in_matrix = -(inverse * in_precision) @ inverse - (mixed + mixed.T) / 2
    return held_out_density(error, var).sum(), in_matrix, in_y


def _block(side: int, i: int, j: int, matrix: np.ndarray) -> np.ndarray:
    part = matrix[i * side : (i + 1) * side, j * side : (j + 1) * side]
    block = np.zeros((side, side), matrix.dtype)
    block[: len(part), : part.shape[1]] = part
    return block


@functools.partial(jax.jit, compiler_options=ONE_THREAD)
@jax.grad
def _tile_slopes(
    values: Any, parts: Any, first: Inputs, second: Inputs, above: Any, own: Any, in_mean: Any
) -> jax.Array:
    parts = hyperparameters.assign(parts, values)
    kernel, mean = parts["kernel"], mean_at(parts["mean"], first, in_mean.shape[1])
    terms = 2 * above * kernel(first, second), own * kernel.diag(first), in_mean * mean
    return sum(map(jnp.sum, terms), jnp.zeros((), resolve_dtype()))


def _is_known(node: Any) -> bool:
    return isinstance(node, KnownMatrix)


def _cached(kernel: Kernel, name: str, task: Task) -> Kernel:
    """A part that has nothing to tune is computed only once."""
    if not any(free.startswith(f"{name}.") for free in task.free):
        return KnownMatrix(np.asarray(kernel(task.x)))
    parts = {Combined: ("first", "second"), ScaledKernel: ("kernel",)}
    fields = next((fields for kind, fields in parts.items() if isinstance(kernel, kind)), ())
    new = {field: _cached(getattr(kernel, field), f"{name}.{field}", task) for field in fields}
    return dataclasses.replace(kernel, **new) if new else kernel
