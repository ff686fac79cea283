"""The Gaussian process prior."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    as_choice,
    as_inputs,
    as_key,
    as_scale,
    as_training_set,
    count_rows,
    varies,
)
from nnkernels.gp import gaussian
from nnkernels.gp.fitting.starts import fit
from nnkernels.gp.fitting.task import Options
from nnkernels.gp.means import Mean, as_mean, checked_mean, mean_at
from nnkernels.gp.model import FitResult, Model
from nnkernels.gp.posterior import Posterior
from nnkernels.gp.solvers.automatic import Exact
from nnkernels.gp.solvers.base import OBJECTIVES, Problem, Solver, held_out_density
from nnkernels.kernels.base import Kernel, as_kernel
from nnkernels.kernels.tuning import Glimpse
from nnkernels.precision import resolve_dtype

USUAL_NOISE_SHARE = 0.1  # of the targets' variance


class GP(Model):
    """y = f(x) + ε, where f has `mean` and covariance `kernel`, and ε has variance `noise_var`.

    `noise_var` is absolute, may be 0, and may have an entry for each training row. `mean` is a
    number, a function or a `Mean`; by default it is 0. The default `solver` is exact.

    >>> import nnkernels as nk
    >>> posterior = nk.GP(nk.NNGP(nk.Dense()), noise_var=0).condition([[1], [2]], [1, 2])
    >>> print(posterior.mean([[3]]).round(6))
    [3.]
    """

    shared = amplitudes = ("noise_var",)
    kernel: Kernel
    noise_var: Any
    mean: Mean | None
    solver: Solver
    fit_result: FitResult | None

    def __init__(
        self,
        kernel: Kernel,
        noise_var: Any,
        *,
        mean: Any = None,
        solver: Solver | None = None,
        fit_result: FitResult | None = None,
    ):
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be a solver, such as nk.VFE(500), not {solver!r}.")
        self.kernel, self.mean = as_kernel(kernel), as_mean(mean)
        self.noise_var = as_scale(noise_var, "noise_var", vector=True)
        self.solver, self.fit_result = solver or Exact(), fit_result

    def condition(self, x: Inputs, y: ArrayLike) -> Posterior:
        """The posterior given targets of shape (n,) or (n, outputs)."""
        x, y = as_training_set(x, y)
        as_scale(self.noise_var, "noise_var", vector=True)  # a gradient step may have changed it
        problem = self.problem(x, y)
        return Posterior(self, y, problem, self.solver.solve(problem, self.solver.anchor(problem)))

    def log_marginal_likelihood(self, x: Inputs, y: ArrayLike) -> jax.Array:
        """log p(y | x), summed over the outputs."""
        return self.condition(x, y).log_marginal_likelihood()

    def sample(self, key: jax.Array, x: Inputs, count: int = 1) -> jax.Array:
        """Draws of f from the prior, shaped (count, n) or, if the mean is, (count, n, outputs)."""
        x = as_inputs(x, "x")
        gaussian.require_covariance_room(count_rows(x))
        prior = self.kernel(x).astype(resolve_dtype())
        cov = gaussian.semidefinite(prior, prior.diagonal())
        mean = jnp.zeros(len(cov), cov.dtype) if self.mean is None else checked_mean(self.mean, x)
        return gaussian.draw(as_key(key), mean, cov, count)

    def fit(
        self,
        x: Inputs,
        y: ArrayLike,
        *,
        objective: str = "marginal_likelihood",
        fixed: str | Iterable[str] = (),
        per_feature: bool = False,
        per_layer: bool = False,
        log_prior: Callable[[GP], Any] | None = None,
        restarts: int | None = None,
        steps: int = 1000,
        seed: int = 0,
    ) -> GP:
        """A GP with tuned hyperparameters, whose `fit_result` says how the search ended.

        Args:
            objective: "marginal_likelihood", or "leave_one_out" for the held-out log density.
            fixed: parts of the names in `gp.hyperparameters` to keep, such as "noise_var".
            per_feature: give each feature a length-scale, in a network's kernel too.
            per_layer: tune each layer's w_std and b_std, and not one factor for each of the two.
            log_prior: a JAX function of the GP, which is added to the objective.
            restarts: further searches, from the next best of many starting values. By default
                there are two for up to 500 rows, and otherwise none.
            steps: the most iterations of one search.
        """
        objective = as_choice(objective, "objective", OBJECTIVES)
        options = Options(
            objective, log_prior, steps, fixed, per_feature, per_layer, restarts, seed
        )
        x, y = as_training_set(x, y)
        return fit(self.for_data(x, y), x, y, options)

    def for_data(self, x: Inputs, y: Any) -> Self:
        self.problem(x, y)  # refuses a noise or a mean of the wrong shape
        return dataclasses.replace(
            self, mean=None if self.mean is None else self.mean.for_data(x, y)
        )

    def problem(self, x: Inputs, y: jax.Array) -> Problem:
        if np.shape(self.noise_var) not in ((), (len(y),)):
            raise ValueError(
                f"noise_var has {len(self.noise_var)} entries, but x has {len(y)} rows."
            )
        y = y.reshape(len(y), -1)
        residual = y if self.mean is None else y - mean_at(self.mean, x, y.shape[1])
        return Problem(self.kernel, x, residual, self.noise_var)

    def guess(self, data: Glimpse) -> Self:
        mean = None if self.mean is None else self.mean.guess(data)
        y = data.y - np.asarray(mean_at(mean, data.x, data.y.shape[1]))
        size = float(np.mean(y**2)) or 1.0
        variance = float(y.var(0).mean()) if varies(y).any() else size
        pattern = np.asarray(self.noise_var) + (not np.any(self.noise_var))
        noise = pattern / pattern.mean() * variance * data.factor(1e-3, 0.5, USUAL_NOISE_SHARE)
        kernel = self.kernel.guess(data._replace(y=y), size)
        return dataclasses.replace(self, kernel=kernel, noise_var=noise, mean=mean)

    def is_slow(self, x: Inputs, y: Any) -> bool:
        return self.solver.is_slow(self.problem(x, y))

    def on_rows(self, rows: np.ndarray) -> Self:
        noise = self.noise_var[rows] if np.ndim(self.noise_var) else self.noise_var
        return dataclasses.replace(self, noise_var=noise)

    def observations(self, x: Inputs, y: Any, rows: Any) -> Any:
        problem = self.on_rows(rows).problem(x, y)
        return problem.residual, problem.noises

    def expected_log_likelihood(self, rows: Any, mean: Any, var: Any) -> Any:
        y, noise = rows
        return held_out_density(y - mean, noise) - y.shape[1] * var / (2 * noise)
