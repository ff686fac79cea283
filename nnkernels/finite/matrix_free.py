"""Products with an empirical NTK, and its top eigenvalues, without the matrix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, eigsh

from nnkernels.checks import Inputs, require_finite, row_blocks
from nnkernels.finite.model import Model

BLOCK_ROWS = 128
SMALLEST_ITERATIVE = 20  # ARPACK needs this many products anyway


def full_product(
    model: Model, x1: Inputs, x2: Inputs, v: jax.Array, block: int = BLOCK_ROWS
) -> jax.Array:
    """J(x1) J(x2)ᵀ v for v shaped (n2, outputs): one backward pass, then one forward.

    The loops stay in Python, since XLA's convolutions are ten times slower inside its own.
    """
    step = [jnp.zeros_like(leaf) for leaf in model.trained]
    for x, part in row_blocks((x2, v), block):
        step = _pulled(model, x, part, step)
    return jnp.concatenate([_pushed(model, x, step) for x in row_blocks(x1, block)])


def mean_product(model: Model, x1: Inputs, x2: Inputs, v: jax.Array, outputs: int) -> jax.Array:
    """The mean over outputs of Jₒ(x1) Jₒ(x2)ᵀ v, for v shaped (n2,)."""

    def share(output: int) -> jax.Array:
        return full_product(model, x1, x2, v[:, None] * (np.arange(outputs) == output))[:, output]

    return functools.reduce(jnp.add, map(share, range(outputs))) / outputs


@jax.jit
def _pulled(model: Model, x: Inputs, v: jax.Array, total: list) -> list:
    outputs, pull_back = jax.vjp(lambda trained: model.outputs(trained, x), model.trained)
    return jax.tree.map(jnp.add, total, pull_back(v.astype(outputs.dtype))[0])


@jax.jit
def _pushed(model: Model, x: Inputs, step: list) -> jax.Array:
    _, change = jax.jvp(lambda trained: model.outputs(trained, x), (model.trained,), (step,))
    return change.astype(model.dtype)


def top_eigenvalues(
    product: Callable, shape: tuple[int, ...], count: int, dtype: Any
) -> np.ndarray:
    """The largest, first, of a semi-definite map on arrays of this shape, by Lanczos iteration."""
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
