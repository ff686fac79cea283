"""What the posterior and `fit` ask of a solver."""

import abc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, error_if, is_traced
from nnkernels.kernels.base import Kernel
from nnkernels.precision import matmul

OBJECTIVES = ("marginal_likelihood", "leave_one_out")
KEPT_BYTES = 2**31  # kernel values up to this size are stored, not computed again
LOG_2PI = math.log(2 * math.pi)

type Folder = str | Path | None


class Problem(NamedTuple):
    """Regression with mean 0 and A = kernel(x) + diag(noise). `residual` is (n, outputs)."""

    kernel: Kernel
    x: Inputs
    residual: jax.Array
    noise: Any  # a number, or one for each row

    @property
    def noises(self) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(self.noise, self.residual.dtype), len(self.residual))

    @property
    def traced(self) -> bool:
        return is_traced(self)


class Solution(eqx.Module):
    """With z the `support`: mean(x) = k(x, z) weights, and cov = k(x, x') - k(x, z) C k(z, x')."""

    support: Inputs
    weights: jax.Array

    @property
    def method(self) -> str | None:
        """How A weights = residual was solved, if the solver is exact."""
        return None

    @abc.abstractmethod
    def explained(self, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
        """L and R, with a column for each row of `cross`, such that LᵀR = cross C crossᵀ."""

    @abc.abstractmethod
    def log_evidence(self, problem: Problem) -> jax.Array:
        """log p(residual), or what stands in for it."""

    @abc.abstractmethod
    def held_out(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """Each row's error and variance, noise included, when it is predicted from the others."""

    def smoother(self, problem: Problem, x: Inputs, cross: jax.Array) -> jax.Array:
        """Each training row's weight in the mean, with a column for each row of x."""
        raise TypeError(f"{type(self).__name__} does not give the weights of training rows.")

    def evidence_stderr(self, problem: Problem) -> Any:
        return 0.0

    @property
    def rounded_away(self) -> Any:
        """Whether rounding in the kernel has made the mean wrong."""
        return False

    def mean(self, x: Inputs, cross: Callable[[], jax.Array]) -> jax.Array:
        """The mean at x. `cross()` gives k(x, support)."""
        return matmul(cross(), self.weights)


class Solver(eqx.Module):
    """The base class of solvers, which hold settings and nothing of the data."""

    adapts: ClassVar[bool] = False  # its anchor depends on the hyperparameters
    reach: ClassVar[float] = math.inf  # the factor by which they may change under one anchor
    resolution: ClassVar[float] = 1e-6  # the least change in its objective that means anything

    def anchor(self, problem: Problem) -> Any:
        """What stays put while `fit` varies the hyperparameters, such as inducing points."""
        return None

    def shared_out(self, kernel: Kernel, rows: int) -> Kernel:
        """The kernel as predictions compute it, which may be on other machines."""
        return kernel

    def in_tiles(self, kernel: Kernel, x1: Inputs, x2: Inputs, store: Folder) -> Any:
        """The matrix for a posterior's mean if it is stored or on a cluster, and otherwise None."""
        if store is not None:
            raise ValueError(f"store needs the solver nk.Exact, not {type(self).__name__}.")

    def is_slow(self, problem: Problem) -> bool:
        """Whether these hyperparameters would cost too much to try at a venture."""
        return False

    @abc.abstractmethod
    def solve(self, problem: Problem, anchor: Any) -> Solution:
        """What the posterior predicts from."""

    def objective(self, problem: Problem, anchor: Any, name: str) -> jax.Array:
        """What `fit` maximises. Only its value and its gradient are used."""
        solution = self.solve(problem, anchor)
        if name == "marginal_likelihood":
            return solution.log_evidence(problem)
        return held_out_density(*solution.held_out(problem)).sum()

    def noisy(self, problem: Problem) -> Problem:
        """The problem, for approximate solvers, which divide by the noise."""
        message = (
            f"{type(self).__name__} is approximate, and needs a noise_var above 0 in every row. "
            "The default solver and ConjugateGradients take 0."
        )
        noise = problem.noise
        bad = (jnp.min(noise) if is_traced(noise) else jax.device_get(noise)) <= 0
        return problem._replace(noise=error_if(noise, jnp.any(bad), message))


def gaussian_evidence(fit: Any, log_determinant: Any, shape: tuple[int, ...]) -> jax.Array:
    """-(yᵀ A⁻¹ y + log det A + n log 2π) / 2, summed over the columns of a y of this shape."""
    return -(fit + shape[1] * log_determinant + math.prod(shape) * LOG_2PI) / 2


def from_precision(weights: Any, precision: Any) -> tuple[Any, Any]:
    """`held_out` from A⁻¹ y and A⁻¹'s diagonal. Rasmussen and Williams 2006, equation 5.12."""
    return weights / precision[:, None], 1 / precision


def held_out_density(error: Any, var: Any) -> Any:
    """Each row's log density, in NumPy or in JAX."""
    log = var.__array_namespace__().log
    return -(error**2 / var[:, None] + log(var[:, None]) + LOG_2PI).sum(1) / 2
