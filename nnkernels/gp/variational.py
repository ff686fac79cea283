"""Natural-gradient steps on the variational bound, for any likelihood.

Khan and Lin 2017, arXiv:1703.04265.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.gp.solvers.sparse import Sites


def local_terms(
    expected: Callable, rows: Any, mean: jax.Array, var: jax.Array
) -> tuple[jax.Array, ...]:
    """Each row's expected log likelihood, and the precision and shift of the Gaussian like it."""
    values, pull_back = jax.vjp(lambda *f: expected(rows, *f), mean, var)
    in_mean, in_var = pull_back(jnp.ones_like(values))
    precision = (-2 * in_var / mean.shape[1]).clip(0)
    return values, precision, in_mean + precision[:, None] * mean


@jax.jit
def blend(old: Sites, new: Sites, share: Any) -> Sites:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)
