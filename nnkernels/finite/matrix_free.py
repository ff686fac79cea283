"""Products with an empirical NTK, and its top eigenvalues, without the matrix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, count_rows, require_finite
from nnkernels.finite.model import Model
from nnkernels.limit.traced import even_size, split

BLOCK_ROWS = 128
SMALLEST_ITERATIVE = 20  # ARPACK needs this many products anyway


@functools.partial(jax.jit, static_argnames="block")
def full_product(
    model: Model, x1: Inputs, x2: Inputs, v: jax.Array, block: int = BLOCK_ROWS
) -> jax.Array:
    """J(x1) J(x2)ᵀ v for v shaped (n2, outputs): one backward pass, then one forward."""
    n1, n2 = count_rows(x1), count_rows(x2)

    def at(x: Inputs) -> Callable:
        return lambda trained: model.outputs(trained, x).astype(model.dtype)

    def pull(total: list, part: Any) -> tuple[list, None]:
        (share,) = jax.vjp(at(part[0]), model.trained)[1](part[1])
        return jax.tree.map(jnp.add, total, share), None

    size = even_size(n2, block)
    parts = split(x2, size), jnp.pad(v, ((0, -n2 % size), (0, 0))).reshape(-1, size, v.shape[1])
    step, _ = jax.lax.scan(pull, jax.tree.map(jnp.zeros_like, model.trained), parts)
    blocks = split(x1, even_size(n1, block))
    changes = jax.lax.map(lambda x: jax.jvp(at(x), (model.trained,), (step,))[1], blocks)
    return changes.reshape(-1, v.shape[1])[:n1]


@functools.partial(jax.jit, static_argnames="outputs")
def mean_product(model: Model, x1: Inputs, x2: Inputs, v: jax.Array, outputs: int) -> jax.Array:
    """The mean over outputs of Jₒ(x1) Jₒ(x2)ᵀ v, for v shaped (n2,)."""

    def add(total: jax.Array, output: jax.Array) -> tuple[jax.Array, None]:
        alone = v[:, None] * (jnp.arange(outputs) == output)
        return total + full_product(model, x1, x2, alone)[:, output] / outputs, None

    return jax.lax.scan(add, jnp.zeros(count_rows(x1), v.dtype), jnp.arange(outputs))[0]


def top_eigenvalues(
    product: Callable, shape: tuple[int, ...], count: int, dtype: Any
) -> np.ndarray:
    """The largest, first, of a semi-definite map on arrays of this shape, by Lanczos iteration."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    size = int(np.prod(shape))
    if count > size:
        raise ValueError(f"count is {count}, but the matrix has only {size} eigenvalues.")

    def flat(v: np.ndarray) -> np.ndarray:
        return np.asarray(require_finite(product(v.reshape(shape).astype(dtype))), float).ravel()

    start = np.random.default_rng(0).normal(size=size)
    if size <= max(SMALLEST_ITERATIVE, 2 * count + 1):
        values = np.linalg.eigvalsh(np.stack([flat(column) for column in np.eye(size)]))
    elif flat(start).any():
        operator, tolerance = LinearOperator((size, size), flat, dtype=float), np.finfo(dtype).eps
        values = eigsh(operator, count, v0=start, tol=tolerance**0.75, return_eigenvectors=False)
    else:
        values = np.zeros(count)
    return np.sort(values)[::-1][:count].clip(0)
