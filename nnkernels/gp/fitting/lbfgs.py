"""Maximises a GP's objective on all rows, by L-BFGS.

SciPy's optimiser has bounds, compiles nothing, and lets the objective call LAPACK. Optax's does
none of these.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy.optimize

from nnkernels.checks import any_not_finite
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting.exact import ExactObjective
from nnkernels.gp.fitting.task import FAILURES, Evaluation, Task
from nnkernels.gp.hyperparameters import as_arguments, plain
from nnkernels.gp.model import CONVERGED, OUT_OF_STEPS, STUCK, FitResult
from nnkernels.gp.solvers.automatic import Exact
from nnkernels.gp.solvers.exact import Cholesky
from nnkernels.progress import track

ROUNDS = 20  # of choosing a solver's anchor, such as its inducing points, and searching
ROUND_GAIN = 1e-3  # for each entry of y, which earns another round
HISTORY = 30
NEGLIGIBLE_GAIN = 0.5  # in the objective: a likelihood ratio that no test would notice


class Search:
    def __init__(self, gp: Any, task: Task):
        self.task, self.gp = task, as_arguments(gp)
        exact = isinstance(gp.solver, Exact | Cholesky)
        self.objective = ExactObjective(gp, task) if exact else _SolverObjective(self.gp, task)

    def score(self, gp: Any) -> float:
        values = {name: v for name, v in gp.hyperparameters.items() if name in self.task.free}
        return self.objective.anchored(gp).score(values) + self._log_prior(values)[0]

    def run(self, gp: Any) -> Any:
        evaluations = 0
        for _ in range(ROUNDS if gp.solver.adapts else 1):
            gp, seen, outcome = self._climb(gp)
            evaluations += len(seen)
            if not max(seen) - seen[0] > max(NEGLIGIBLE_GAIN, ROUND_GAIN * self.task.y.size):
                break
        else:
            outcome = OUT_OF_STEPS if gp.solver.adapts else outcome
        return dataclasses.replace(gp, fit_result=FitResult.of(max(seen), outcome, evaluations))

    def _log_prior(self, values: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        if (log_prior := self.task.options.log_prior) is None:
            return 0.0, dict.fromkeys(values, 0.0)
        return jax.device_get(_prior_and_slopes(as_arguments(values), self.gp, log_prior))

    def _climb(self, gp: Any) -> tuple[Any, list[float], int]:
        """The best GP for one anchor, all values of the objective on the way, and the outcome."""
        space, entries = self.task.space(gp), self.task.y.size
        objective = self.objective.anchored(gp)
        seen: list[float] = []
        best: dict[str, Any] = {}

        def loss(t: np.ndarray) -> tuple[float, np.ndarray]:
            """For one entry of y, so that the first step has a sensible length."""
            values = plain(space.at(t))
            with contextlib.suppress(*FAILURES if seen else ()):
                found, (prior, prior_slopes) = objective(values), self._log_prior(values)
                value = found.value + prior
                slope = space.slope(values, found.slopes) + space.slope(values, prior_slopes)
                if any_not_finite((value, slope)):
                    raise FloatingPointError("The objective or its gradient is not finite.")
                if value > max(seen, default=-math.inf):
                    best.update(values, noise_var=found.noise)
                seen.append(value)
                return -value / entries, -slope / entries
            seen.append(-math.inf)
            return 1 - seen[0] / entries, 0 * t  # the line search cannot handle infinity

        near = np.minimum(space.limits, math.log(gp.solver.reach))
        limits = np.where(np.isfinite(space.limits), near, np.inf)
        outcome = _minimise(loss, limits, self.task.options.steps, gp.solver.resolution, entries)
        return hyperparameters.assign(gp, plain(best)), seen, outcome


def _minimise(loss: Any, limits: np.ndarray, steps: int, resolution: float, entries: int) -> int:
    start = np.zeros(len(limits))
    if not len(start):
        loss(start)
        return CONVERGED
    tolerances = {"ftol": resolution / entries, "gtol": math.sqrt(resolution) / entries}
    with contextlib.closing(track(range(steps), steps, "Fitting")) as ticks:
        found = scipy.optimize.minimize(
            loss,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(-limits, limits),
            callback=lambda _: next(ticks, None),
            options={"maxiter": steps, "maxcor": HISTORY, **tolerances},
        )
    if found.status == 1:
        return OUT_OF_STEPS
    # Where rounding is felt SciPy's verdict can err either way, so ask what gain is still expected.
    slope = found.jac * ((found.x > -limits) | (found.jac < 0))  # a value may well go to 0
    remaining = entries * slope @ found.hess_inv.matvec(slope) / 2
    return CONVERGED if remaining < NEGLIGIBLE_GAIN else STUCK


class _SolverObjective(NamedTuple):
    """Any solver's objective, compiled whole with its gradient."""

    gp: Any
    task: Task
    anchor: Any = None

    def anchored(self, gp: Any) -> _SolverObjective:
        return self._replace(anchor=gp.solver.anchor(gp.problem(self.task.x, self.task.y)))

    def score(self, values: dict[str, Any]) -> float:
        return self(values).value

    def __call__(self, values: dict[str, Any]) -> Evaluation:
        given = self.gp, self.task.x, self.task.y, self.anchor, self.task.options.objective
        value, slopes = jax.device_get(_value_and_slopes(as_arguments(values), *given))
        return Evaluation(float(value), slopes, values.get("noise_var", self.gp.noise_var))


@eqx.filter_jit
@jax.value_and_grad
def _value_and_slopes(values: Any, gp: Any, x: Any, y: Any, anchor: Any, name: str) -> jax.Array:
    gp = hyperparameters.assign(gp, values)
    return gp.solver.objective(gp.problem(x, y), anchor, name)


@eqx.filter_jit
@jax.value_and_grad
def _prior_and_slopes(values: Any, gp: Any, log_prior: Any) -> jax.Array:
    return log_prior(hyperparameters.assign(gp, values))
