"""Predictive means and variances."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, any_not_finite, count_rows, error_if, row_blocks
from nnkernels.gp.spectrum import INDEFINITE
from nnkernels.progress import track

BLOCK_ENTRIES = 2**24  # of the kernel between training and test inputs, held at a time
NEGATIVE_BY_ROUNDING = 1e-2  # the share of a prior variance that an ill-conditioned solve can lose


class Prediction(NamedTuple):
    """The mean and the variance of the latent function, without noise. Both are shaped like y."""

    mean: jax.Array
    var: jax.Array

    @property
    def std(self) -> jax.Array:
        return jnp.sqrt(self.var)


def in_blocks(fn: Callable[[Inputs], Any], x_test: Inputs, x: Inputs, axis: int = 0) -> Any:
    """`fn(x_test)`, taken over blocks of rows so that memory does not grow with their number."""
    blocks = row_blocks(x_test, max(1, BLOCK_ENTRIES // count_rows(x)))
    parts = list(track(map(fn, blocks), len(blocks), "Predicting"))
    return finite(jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts))


def finite(result: Any) -> Any:
    message = "The result overflows its number type. Scale the targets or the kernel."
    return error_if(result, any_not_finite(result), message, OverflowError)


def nonnegative(var: jax.Array, prior_var: jax.Array) -> jax.Array:
    """A variance less the rounding errors that took it below 0."""
    return error_if(var, (var < -NEGATIVE_BY_ROUNDING * prior_var).any(), INDEFINITE).clip(0)


def for_each_output(var: jax.Array, y: jax.Array) -> jax.Array:
    """The variance that all outputs share, with y's axis of outputs if it has one."""
    return var if y.ndim == 1 else jnp.repeat(var[..., None], y.shape[1], axis=-1)
