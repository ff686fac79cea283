"""A Gaussian process given its training data."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import (
    Inputs,
    as_count,
    as_inputs_like,
    as_key,
    count_rows,
    require_finite,
    row_blocks,
    take_rows,
)
from nnkernels.gp import gaussian
from nnkernels.gp.means import mean_at
from nnkernels.gp.prediction import (
    Prediction,
    WeightedRows,
    for_each_output,
    in_blocks,
    nonnegative,
    trusted,
)
from nnkernels.gp.solvers.base import Folder, Problem, Solution
from nnkernels.kernels.base import Kernel
from nnkernels.memory import require_memory
from nnkernels.precision import matmul


class Report(NamedTuple):
    method: str
    residual: float
    rows: int


class Posterior(eqx.Module):
    """What `gp.condition` returns, whatever the solver. With A = K(X, X) + diag(noise_var):

    mean(x) = m(x) + K(x, X) A⁻¹ (y - m(X)), and cov(x, x') = K(x, x') - K(x, X) A⁻¹ K(X, x').
    All outputs share the one solution, and so the covariance.
    Rasmussen and Williams 2006, Gaussian Processes for Machine Learning, section 2.2.
    """

    prior: Any
    y: jax.Array
    problem: Problem
    solution: Solution

    @property
    def kernel(self) -> Kernel:
        return self.problem.kernel

    @property
    def x(self) -> Inputs:
        return self.problem.x

    def predict(self, x_test: Inputs, *, noise: bool = False) -> Prediction:
        """The mean and the latent variance or, with `noise`, the variance of a new observation."""
        if noise and np.ndim(self.problem.noise):
            raise ValueError("Each training row has its own noise, so add that of the test rows.")

        def at(block: Inputs) -> tuple[jax.Array, jax.Array]:
            cross, prior_var = self._cross(block), self.kernel.diag(block)
            var = nonnegative(_less(prior_var, *self.solution.explained(cross)), prior_var)
            return self._mean(block, cross), var + self.problem.noise if noise else var

        return self._prediction(*in_blocks(at, self._checked(x_test), self.solution.support))

    def mean(self, x_test: Inputs, *, store: Folder = None) -> jax.Array:
        """The mean alone, which costs n operations a test input where the variance costs n².

        `store` is a folder that keeps the kernel between the test and the training inputs.
        """
        x_test, support = self._checked(x_test), self.solution.support
        if (cross := self.prior.solver.in_tiles(self.kernel, x_test, support, store)) is None:
            mean = in_blocks(self._mean, x_test, support)
        else:
            mean = require_finite(
                self._with_prior(x_test, jnp.asarray(cross @ self.solution.weights))
            )
        return trusted(mean, self.solution.rounded_away)

    def cov(self, x_test: Inputs) -> jax.Array:
        """The (m, m) covariance of the latent function at m test inputs."""
        return self._joint(x_test)[1]

    def sample(self, key: jax.Array, x_test: Inputs, count: int = 1) -> jax.Array:
        """Draws of the latent function, with shape (count, m) or (count, m, outputs)."""
        mean, cov = self._joint(x_test)
        return gaussian.draw(as_key(key), trusted(mean, self.solution.rounded_away), cov, count)

    def weights(self, x_test: Inputs) -> jax.Array:
        """W, shaped (m, n), with mean(x_test) = m(x_test) + W (y - m(X)). Some are negative."""
        x_test, n = self._checked(x_test), len(self.y)
        require_memory(16 * n * count_rows(x_test), "These weights", "top_rows takes any number.")
        return in_blocks(self._weights, x_test, self._widest)

    def top_rows(self, x_test: Inputs, count: int = 10) -> WeightedRows:
        """For each test input, the `count` training rows whose `weights` are largest in size."""
        count = min(as_count(count, "count"), len(self.y))

        def at(block: Inputs) -> WeightedRows:
            rows = jax.lax.top_k(abs(weights := self._weights(block)), count)[1]
            return WeightedRows(rows, jnp.take_along_axis(weights, rows, 1))

        return in_blocks(at, self._checked(x_test), self._widest)

    def leave_one_out(self, *, noise: bool = False) -> Prediction:
        """Like `predict`, at each training row given all the others, in closed form."""
        error, var = require_finite(self.solution.held_out(self.problem))
        latent = (var - self.problem.noise).clip(0)
        return self._prediction(self.y - error.reshape(self.y.shape), var if noise else latent)

    def log_marginal_likelihood(self) -> jax.Array:
        """log p(y) = -(yᵀ A⁻¹ y + log det A + n log 2π) / 2, summed over the outputs.

        Variational solvers give a lower bound, and iterative ones an estimate.
        """
        return require_finite(self.solution.log_evidence(self.problem))

    def log_marginal_likelihood_stderr(self) -> jax.Array:
        """The standard error of an iterative solver's estimate, or else 0."""
        return jnp.asarray(self.solution.evidence_stderr(self.problem))

    def report(self, rows: int = 1000) -> Report:
        """Which exact method was used, and ‖A weights - y‖ / ‖y‖ on this many random rows.

        Their kernel entries are computed anew, so the residual also checks a stored matrix.
        """
        if (method := self.solution.method) is None:
            raise TypeError(
                f"{type(self.prior.solver).__name__} is approximate: it has no residual."
            )
        n, weights = len(self.y), self.solution.weights
        chosen = np.sort(np.random.default_rng(0).permutation(n)[: as_count(rows, "rows")])
        x, targets = take_rows(self.x, chosen), self.problem.residual[chosen]
        fitted = in_blocks(lambda block: matmul(self._cross(block), weights), x, self.x)
        # With Dropout, a row with itself is not the same as two copies of it.
        copies = [self.kernel(*[block] * 2).diagonal() for block in row_blocks(x, 8)]
        own = self.problem.noises[chosen] + self.kernel.diag(x) - jnp.concatenate(copies)
        miss = jnp.linalg.norm(fitted + own[:, None] * weights[chosen] - targets)
        return Report(method, float(miss / (jnp.linalg.norm(targets) or 1)), len(chosen))

    def _cross(self, x: Inputs) -> jax.Array:
        return self.prior.solver.shared_out(self.kernel, len(self.y))(x, self.solution.support)

    def _mean(self, x: Inputs, cross: jax.Array | None = None) -> jax.Array:
        find = functools.partial(self._cross, x)
        return self._with_prior(x, self.solution.mean(x, find if cross is None else lambda: cross))

    def _with_prior(self, x: Inputs, mean: jax.Array) -> jax.Array:
        if self.prior.mean is not None:
            mean += mean_at(self.prior.mean, x, mean.shape[1])
        return mean.reshape(-1, *self.y.shape[1:])

    def _weights(self, x: Inputs) -> jax.Array:
        weights = self.solution.smoother(self.problem, x, self._cross(x))
        return trusted(weights.T, self.solution.rounded_away)

    @property
    def _widest(self) -> Inputs:
        return max(self.x, self.solution.support, key=count_rows)

    def _prediction(self, mean: jax.Array, var: jax.Array) -> Prediction:
        return Prediction(mean, for_each_output(var, self.y), self.solution.rounded_away)

    def _joint(self, x_test: Inputs) -> tuple[jax.Array, jax.Array]:
        x_test = self._checked(x_test)
        gaussian.require_covariance_room(count_rows(x_test))
        cross, prior = self._cross(x_test), self.kernel(x_test)
        left, right = self.solution.explained(cross)
        cov = gaussian.semidefinite(prior - matmul(left.T, right), prior.diagonal())
        return require_finite((self._mean(x_test, cross), cov))

    def _checked(self, x_test: Inputs) -> Inputs:
        return as_inputs_like(x_test, "x_test", self.x, "x")


@jax.jit
def _less(prior_var: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    return prior_var - (left * right).sum(0)
