"""Kernel ridge regression for many ridges at once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    as_inputs_like,
    as_scale,
    as_training_set,
    error_if,
    require_finite,
)
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.solvers.base import gaussian_evidence
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.memory import require_memory
from nnkernels.precision import matmul
from nnkernels.spectrum import INDEFINITE, decompose

SHARES = np.geomspace(1e-8, 1e2, 61)  # of the kernel's mean diagonal: the default ridges
TOO_SMALL = (
    "A ridge is so small that rounding in the kernel matrix would decide the result. Raise it, or "
    "use a GP with noise_var=0."
)


class RidgePath(eqx.Module):
    """K(x, X) (K(X, X) + λ I)⁻¹ y for each λ in `ridges`, from one eigendecomposition.

    That is the mean of a GP with noise_var = λ. Each attribute has an entry for each ridge.

    Attributes:
        leave_one_out_error: the mean squared error of each row, predicted from all the others.
        degrees_of_freedom: tr K (K + λ I)⁻¹, the effective number of parameters.
    """

    kernel: Kernel
    x: Inputs
    ridges: jax.Array
    weights: jax.Array
    leave_one_out_error: jax.Array
    degrees_of_freedom: jax.Array
    log_marginal_likelihood: jax.Array

    def __init__(self, kernel: Kernel, x: Inputs, y: ArrayLike, ridges: ArrayLike | None = None):
        self.kernel, (self.x, y) = as_kernel(kernel), as_training_set(x, y)
        require_memory(40 * len(y) ** 2, f"A ridge path on {len(y):,} rows", "Use fewer rows.")
        gram = self.kernel(self.x)
        spectrum = decompose(gram.astype(y.dtype), gram.dtype)
        values = error_if(spectrum.values, spectrum.indefinite, INDEFINITE)
        least = 10 * spectrum.level
        if ridges is None:
            ridges = jnp.maximum(SHARES * jnp.where(values.any(), values.mean(), 1), least)
        ridges = jnp.atleast_1d(as_scale(ridges, "ridges", positive=True, vector=True))
        self.ridges = error_if(ridges, (values[0] + ridges < least).any(), TOO_SMALL)
        weights, *scores = require_finite(_path(values, spectrum.vectors, y, self.ridges))
        self.weights = weights
        self.leave_one_out_error, self.degrees_of_freedom, self.log_marginal_likelihood = scores

    @property
    def best(self) -> jax.Array:
        """The place in `ridges` of the least leave-one-out error."""
        return self.leave_one_out_error.argmin()

    def predict(self, x_test: Inputs) -> jax.Array:
        """With shape (ridges, m) or (ridges, m, outputs)."""
        x_test, columns = as_inputs_like(x_test, "x_test", self.x, "x"), self.weights.swapaxes(0, 1)
        flat = columns.reshape(len(columns), -1)
        means = in_blocks(lambda block: matmul(self.kernel(block, self.x), flat), x_test, self.x)
        return means.reshape(-1, *columns.shape[1:]).swapaxes(0, 1)


@jax.jit
def _path(values: jax.Array, vectors: jax.Array, y: jax.Array, ridges: jax.Array) -> tuple:
    columns = y.reshape(len(y), -1)
    rotated, inverses = matmul(vectors.T, columns), 1 / (values + ridges[:, None])
    weights = matmul(vectors, inverses[..., None] * rotated)
    errors = weights / matmul(inverses, vectors.T**2)[..., None]
    fit, volume = matmul(inverses, rotated**2).sum(1), -jnp.log(inverses).sum(1)
    return (
        weights.reshape(len(ridges), *y.shape),
        (errors**2).mean((1, 2)),
        matmul(inverses, values),
        gaussian_evidence(fit, volume, columns.shape),
    )
