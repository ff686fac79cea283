"""A Gaussian process given its training data."""

import math

import equinox as eqx
import jax
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_inputs_like,
    as_key,
    as_scale,
    as_training_set,
    count_rows,
    require_finite,
)
from nnkernels.gp import gaussian
from nnkernels.gp.prediction import Prediction, for_each_output, in_blocks, nonnegative, trusted
from nnkernels.gp.solver import CholeskySolver
from nnkernels.kernels.base import Kernel
from nnkernels.memory import require_memory
from nnkernels.precision import matmul


class Posterior(eqx.Module):
    """What `GP.condition` returns. With A = K(X, X) + noise_var I:

    mean(x) = K(x, X) A⁻¹ y, and cov(x, x') = K(x, x') - K(x, X) A⁻¹ K(X, x').
    All outputs share the one factorisation of A, and so the covariance.
    Rasmussen and Williams 2006, Gaussian Processes for Machine Learning, section 2.2.
    """

    kernel: Kernel
    x: Inputs
    y: jax.Array
    solver: CholeskySolver

    def __init__(self, kernel: Kernel, noise_var: Scalar, x: Inputs, y: ArrayLike):
        self.kernel = kernel
        self.x, self.y = as_training_set(x, y)
        require_memory(
            2 * len(self.y) ** 2 * self.y.dtype.itemsize,
            f"Exact inference on {len(self.y):,} rows",
            "Condition on a subset of the rows: memory grows as the square of their number.",
        )
        noise_var = as_scale(noise_var, "noise_var")  # a gradient step may have changed it
        self.solver = CholeskySolver(kernel(self.x), noise_var, self.x, self.y)

    def predict(self, x_test: Inputs) -> Prediction:
        """The mean and the latent variance. Add `noise_var` for that of a new observation."""

        def at(block: Inputs) -> tuple[jax.Array, jax.Array]:
            cross, prior_var = self.kernel(block, self.x), self.kernel.diag(block)
            mean, explained = _moments(self.solver, cross)
            var = nonnegative(prior_var - explained, prior_var)
            return mean, for_each_output(var, self.y)

        mean, var = in_blocks(at, self._checked(x_test), self.x)
        return Prediction(mean, var, self.solver.rounded_away)

    def mean(self, x_test: Inputs) -> jax.Array:
        """The mean alone, which costs n operations a test input where the variance costs n²."""
        x_test, weights = (
            self._checked(x_test),
            trusted(self.solver.weights, self.solver.rounded_away),
        )
        return in_blocks(lambda block: matmul(self.kernel(block, self.x), weights), x_test, self.x)

    def cov(self, x_test: Inputs) -> jax.Array:
        """The (m, m) covariance of the latent function at m test inputs."""
        return self._joint(x_test)[1]

    def sample(self, key: jax.Array, x_test: Inputs, count: int = 1) -> jax.Array:
        """Draws of the latent function, with shape (count, m) or (count, m, outputs)."""
        mean, cov = self._joint(x_test)
        return gaussian.draw(as_key(key), trusted(mean, self.solver.rounded_away), cov, count)

    def log_marginal_likelihood(self) -> jax.Array:
        """log p(y) = -(yᵀ A⁻¹ y + log det A + n log 2π) / 2, summed over the outputs."""
        outputs = self.y.size // len(self.y)
        fit, volume = (self.y * self.solver.weights).sum(), outputs * self.solver.log_determinant()
        return require_finite(-(fit + volume + self.y.size * math.log(2 * math.pi)) / 2)

    def _joint(self, x_test: Inputs) -> tuple[jax.Array, jax.Array]:
        x_test = self._checked(x_test)
        gaussian.require_covariance_room(count_rows(x_test))
        cross, prior = self.kernel(x_test, self.x), self.kernel(x_test)
        whitened = self.solver.whiten(cross.T)
        cov = gaussian.semidefinite(prior - matmul(whitened.T, whitened), prior.diagonal())
        return require_finite((matmul(cross, self.solver.weights), cov))

    def _checked(self, x_test: Inputs) -> Inputs:
        return as_inputs_like(x_test, "x_test", self.x, "x")


@jax.jit
def _moments(solver: CholeskySolver, cross: jax.Array) -> tuple[jax.Array, ...]:
    """The mean, and the part of the prior variance that the data explain."""
    return matmul(cross, solver.weights), (solver.whiten(cross.T) ** 2).sum(0)
