"""Predictive means and variances."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, count_rows, error_if, require_finite, row_blocks
from nnkernels.progress import track
from nnkernels.spectrum import INDEFINITE, ROUNDED_AWAY, square_root

BLOCK_ENTRIES = 2**24  # of the kernel between training and test inputs, held at a time
NEGATIVE_BY_ROUNDING = 1e-2  # the share of a prior variance that an ill-conditioned solve can lose


class Prediction(eqx.Module):
    """The `mean` and the variance `var` of the latent function, without noise, shaped like y.

    The variance does not depend on the targets, so it is there even if they allow no mean.
    """

    _mean: jax.Array
    var: jax.Array
    _rounded_away: Any = False

    @property
    def mean(self) -> jax.Array:
        return trusted(self._mean, self._rounded_away)

    @property
    def std(self) -> jax.Array:
        """The root of `var`."""
        return square_root(self.var)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.mean, self.var))


class WeightedRows(NamedTuple):
    """For each query, the numbers of the rows that carry its prediction, the weightiest first."""

    rows: Any
    weights: Any


def trusted(mean: jax.Array, rounded_away: Any) -> jax.Array:
    return error_if(mean, rounded_away, f"{ROUNDED_AWAY} Or raise noise_var.")


def in_blocks(fn: Callable[[Inputs], Any], x_test: Inputs, x: Inputs, axis: int = 0) -> Any:
    """`fn(x_test)`, taken over blocks of rows so that memory does not grow with their number."""
    blocks = row_blocks(x_test, max(1, BLOCK_ENTRIES // count_rows(x)))
    parts = list(track(map(fn, blocks), len(blocks), "Predicting"))
    return require_finite(jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts))


def nonnegative(var: jax.Array, prior_var: jax.Array) -> jax.Array:
    """A variance less the rounding errors that took it below 0."""
    clipped, negative = _clipped(var, prior_var)
    return error_if(clipped, negative, INDEFINITE)


@jax.jit  # one compilation for each new size, not four
def _clipped(var: jax.Array, prior_var: jax.Array) -> tuple[jax.Array, jax.Array]:
    return var.clip(0), (var < -NEGATIVE_BY_ROUNDING * prior_var).any()


def for_each_output(var: jax.Array, y: jax.Array) -> jax.Array:
    """The variance that all outputs share, with y's axis of outputs if it has one."""
    return var if y.ndim == 1 else jnp.repeat(var[..., None], y.shape[1], axis=-1)
