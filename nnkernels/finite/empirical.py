"""The NNGP and the NTK of any Flax module or JAX function, at given parameters."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from nnkernels.checks import (
    Inputs,
    as_count,
    as_input_pair,
    as_inputs,
    as_rows,
    count_rows,
    error_if,
    require_finite,
    take_rows,
)
from nnkernels.finite import matrix_free
from nnkernels.finite.model import Apply, Model, Selection
from nnkernels.finite.tangents import ModelJob, Rows, Survey, TangentJob, survey
from nnkernels.kernels.base import Kernel
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.limit import tiles
from nnkernels.limit.jobs import Job
from nnkernels.memory import require_matrix_room
from nnkernels.precision import matmul
from nnkernels.progress import CORES, track

INTERACTING = (
    "apply gives an example other outputs in a batch than alone, so it defines no kernel of two "
    "inputs. Turn dropout off, and give Flax's BatchNorm use_running_average=True."
)


class EmpiricalNTK(Kernel):
    """Θ(x, x') = meanₒ ∇fₒ(x) · ∇fₒ(x'), for f = `apply(params, x)` and its outputs o.

    `trainable` limits the gradient to some parameters: it is a name in their path, such as
    "Dense_0" or "Dense_0/kernel", a list of names, or a function of the path that says yes or no.

    >>> line = lambda params, x: x @ params["w"] + params["b"]
    >>> print(EmpiricalNTK(line, {"w": jnp.ones((2, 1)), "b": 0.0})([[1.0, 2.0], [0.0, 3.0]]))
    [[ 6.  7.]
     [ 7. 10.]]
    """

    model: Model

    def __init__(
        self,
        apply: Apply,
        params: Any,
        *,
        trainable: Selection = None,
        dtype: DTypeLike | None = None,
    ):
        self.model = Model(apply, params, trainable, dtype)
        if not self.model.trained:
            raise ValueError("There is no floating-point parameter to take the gradient in.")

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        return self._mean_over_outputs(tiles.pairwise, *as_input_pair(x1, x2))

    def diag(self, x: Inputs) -> jax.Array:
        return self._mean_over_outputs(tiles.diagonal, as_inputs(x, "x"))

    def full(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        """∇fᵢ(x) · ∇fⱼ(x') for all pairs of outputs, with shape (n1, n2, outputs, outputs)."""
        x1, x2 = as_input_pair(x1, x2)
        x1, found = self._surveyed(x1, x2)
        n1, n2 = count_rows(x1), count_rows(x1 if x2 is None else x2)
        groups, group, outputs = found.groups, found.group, found.outputs
        require_matrix_room(n1, n2, 2 * outputs**2 * self.model.dtype.itemsize)

        def in_each_group(x: Inputs) -> Rows:
            numbers = np.arange(count_rows(x) * groups)
            return Rows(take_rows(x, numbers // groups), numbers % groups)

        job = TangentJob(self.model, True, _tile_side(max(n1, n2) * groups), found)
        blocks = tiles.pairwise(job, in_each_group(x1), None if x2 is None else in_each_group(x2))
        blocks = blocks.reshape(n1, groups, n2, groups, group, group).transpose(0, 2, 1, 4, 3, 5)
        return blocks.reshape(n1, n2, groups * group, -1)[..., :outputs, :outputs]

    def matvec(
        self, v: ArrayLike, x1: Inputs, x2: Inputs | None = None, *, full: bool = False
    ) -> jax.Array:
        """Θ(x1, x2) v without the matrix. `v` is (n2,) or, for the `full` kernel, (n2, outputs)."""
        x1, x2 = as_input_pair(x1, x2)
        product, shape = self._product(x1, x1 if x2 is None else x2, full)
        vector = as_rows(v, "v")
        if vector.shape != shape:
            raise ValueError(f"v must have shape {shape}, not {vector.shape}.")
        return require_finite(product(vector.astype(self.model.dtype)))

    def top_eigenvalues(self, x: Inputs, count: int = 1, *, full: bool = False) -> np.ndarray:
        """The `count` largest of Θ(x, x), from products with it. This does not run under `jit`."""
        x, count = jax.device_put(as_inputs(x, "x")), as_count(count, "count")
        return matrix_free.top_eigenvalues(*self._product(x, x, full), count, self.model.dtype)

    def _product(self, x1: Inputs, x2: Inputs, full: bool) -> tuple[Any, tuple[int, ...]]:
        """The map from v to Θ v, and the shape of v."""
        given = self.model, _separable(self.model, x1, x2), x2
        n2, outputs = count_rows(x2), _count_outputs(self.model, x1)
        if full:
            return functools.partial(matrix_free.full_product, *given), (n2, outputs)
        return functools.partial(matrix_free.mean_product, *given, outputs=outputs), (n2,)

    def _surveyed(self, x: Inputs, other: Inputs | None = None) -> tuple[Inputs, Survey]:
        x = _separable(self.model, x, other)
        return x, survey(self.model, take_rows(x, slice(1)))

    def _mean_over_outputs(self, drive: Any, x: Inputs, *others: Inputs | None) -> jax.Array:
        x, found = self._surveyed(x, *others)
        sets = x, *others
        side = _tile_side(max(count_rows(rows) for rows in sets if rows is not None))
        job = TangentJob(self.model, False, side, found)

        def in_group(group: int) -> jax.Array:
            rows = (x if x is None else Rows(x, np.full(count_rows(x), group)) for x in sets)
            return drive(job, *rows)

        shares = track(map(in_group, range(found.groups)), found.groups, "Groups of outputs")
        return functools.reduce(jnp.add, (share / found.outputs for share in shares))


class EmpiricalNNGP(TiledKernel):
    """K(x, x') = meanₒ fₒ(x) fₒ(x'), for f = `apply(params, x)` and its outputs o."""

    model: Model

    def __init__(self, apply: Apply, params: Any, *, dtype: DTypeLike | None = None):
        self.model = Model(apply, params, dtype=dtype)

    def full(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        """fᵢ(x) fⱼ(x') for all pairs of outputs, with shape (n1, n2, outputs, outputs)."""
        x1, x2 = as_input_pair(x1, x2)
        return tiles.pairwise(self.job(x1, x2, full=True), x1, x2)[0]

    def job(self, x: Inputs, other: Inputs | None = None, full: bool = False) -> Job:
        model = error_if(self.model, self.model.mixes_examples(x, other), INTERACTING)
        rows = max(count_rows(x), count_rows(x if other is None else other))
        return _OutputJob(model, full, _tile_side(rows), _count_outputs(model, x))


_outputs = jax.jit(lambda model, x: model.outputs(model.trained, x).astype(model.dtype))


def _count_outputs(model: Model, x: Inputs) -> int:
    return _outputs.eval_shape(model, take_rows(x, slice(1))).size


def _separable(model: Model, x: Inputs, other: Inputs | None) -> Inputs:
    return error_if(x, model.mixes_examples(x, other), INTERACTING)


def _tile_side(rows: int) -> int:
    """A power of two, so that few sizes are compiled, which leaves every core a few tiles."""
    return min(256, 2 ** max(0, (rows // (2 * CORES)).bit_length() - 1))


class _OutputJob(ModelJob):
    outputs: int = eqx.field(static=True)

    @property
    def working_entries(self) -> int:
        return self.outputs**2 if self.full else 1

    @property
    def prepared_entries(self) -> int:
        return self.outputs

    def prepare(self, x: Inputs) -> jax.Array:
        return _outputs(self.model, x)

    def pair(self, first: jax.Array, second: jax.Array) -> tuple[jax.Array]:
        if self.full:
            return (first[:, None, :, None] * second[:, None],)
        return (matmul(first, second.T) / self.outputs,)
