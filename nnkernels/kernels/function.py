"""Any function of two sets of inputs, as a kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    as_input_pair,
    as_inputs,
    as_pytree,
    count_rows,
    is_traced,
    require_finite,
    row_blocks,
)
from nnkernels.kernels.base import Kernel
from nnkernels.memory import require_matrix_room
from nnkernels.precision import resolve_dtype
from nnkernels.progress import track

BLOCK_ROWS = 256
DIAGONAL_BLOCK_ROWS = 16


class FunctionKernel(Kernel):
    """The kernel whose (n1, n2) matrix is `fn(x1, x2)`.

    `fn` gets blocks of rows, so its own memory stays bounded. Under `jit` or `grad` it gets all
    rows at once. It need not be written in JAX, unless you want derivatives in the inputs.

    >>> print(FunctionKernel(lambda a, b: a @ b.T).diag([[1.0, 2.0], [3.0, 4.0]]))
    [ 5. 25.]
    """

    fn: Callable[[Inputs, Inputs], Any]

    def __init__(self, fn: Callable[[Inputs, Inputs], Any]):
        self.fn = as_pytree(fn, "FunctionKernel's fn")

    def __call__(self, x1: Inputs, x2: Inputs | None = None) -> jax.Array:
        x1, x2 = as_input_pair(x1, x2)
        x2 = x1 if x2 is None else x2
        require_matrix_room(count_rows(x1), count_rows(x2), 2 * resolve_dtype().itemsize)
        if is_traced(self, x1, x2):
            return self._block(x1, x2)
        rows, columns = row_blocks(x1, BLOCK_ROWS), row_blocks(x2, BLOCK_ROWS)
        strips = (jnp.hstack([self._block(row, column) for column in columns]) for row in rows)
        return jnp.vstack(list(track(strips, len(rows), "Kernel rows")))

    def diag(self, x: Inputs) -> jax.Array:
        x = as_inputs(x, "x")
        if is_traced(self, x):
            singles = jax.tree.map(lambda leaf: leaf[:, None], x)
            return jax.vmap(self._block)(singles, singles)[:, 0, 0]
        return jnp.hstack(
            [self._block(b, b).diagonal() for b in row_blocks(x, DIAGONAL_BLOCK_ROWS)]
        )

    def _block(self, x1: Inputs, x2: Inputs) -> jax.Array:
        expected, given = (count_rows(x1), count_rows(x2)), jax.tree.map(_widened, (x1, x2))
        try:
            block = self.fn(*given)
        except jax.errors.TracerArrayConversionError:  # NumPy code, which the host must run
            result = jax.ShapeDtypeStruct(expected, resolve_dtype())
            block = jax.pure_callback(
                lambda *both: np.asarray(self.fn(*jax.tree.map(np.asarray, both)), result.dtype),
                result,
                *given,
                vmap_method="sequential",
            )
        if (found := getattr(block, "shape", type(block).__name__)) != expected:
            raise ValueError(f"fn must return an array of shape {expected}, not {found}.")
        block = jnp.asarray(block, jnp.float32 if block.dtype == jnp.float32 else resolve_dtype())
        return require_finite(block, "fn returned NaN or infinity.", ValueError)


def _widened(array: Any) -> jax.Array:
    """Integers stay integers, since they may be indices, but wide enough not to wrap around."""
    if array.dtype.kind in "iu":
        return jnp.asarray(array, int)
    return jnp.asarray(array, bool if array.dtype == bool else resolve_dtype())
