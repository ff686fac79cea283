"""Maximises the variational bound by mini-batches.

The belief about the inducing values takes natural-gradient steps, and all else takes Adam's.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from nnkernels.checks import Inputs, count_rows, take_rows
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting.task import Task
from nnkernels.gp.hyperparameters import Space, as_arguments
from nnkernels.gp.model import CONVERGED, OUT_OF_STEPS, FitResult
from nnkernels.gp.solvers.inducing import Basis
from nnkernels.gp.solvers.sparse import SVI, Sites
from nnkernels.gp.variational import blend, local_terms
from nnkernels.kernels.base import Kernel
from nnkernels.progress import track

SCORED_ROWS = 1024
WARM_UP = 10  # steps in which only the belief moves
WINDOW = 20  # steps, whose mean objective is compared with that of the window before
LEAST_GAIN = 2e-3  # for each row, in a window
SLOW_DOWNS, SLOWER = 2, 0.3  # when the gain stops, both rates are cut
BELIEF_RATE = 0.3
POINT_RATE = 0.3  # of the learning rate, in standard deviations of the inputs
ADAM = optax.scale_by_adam(b1=0.8, b2=0.99)


class State(NamedTuple):
    position: tuple[jax.Array, jax.Array | None]  # of the hyperparameters, and of the points
    adam: Any
    sites: Sites


class Search:
    def __init__(self, model: Any, task: Task):
        if task.goal.objective != "marginal_likelihood":
            raise ValueError("SVI climbs a bound on the marginal likelihood. For another, use VFE.")
        self.task, self.rows, n = task, (task.x, np.asarray(task.y)), len(task.y)
        self.sample = task.rng.choice(n, min(n, SCORED_ROWS), replace=False)

    def score(self, model: Any) -> float:
        few = model.on_rows(self.sample)
        return float(few.log_marginal_likelihood(*take_rows(self.rows, self.sample)))

    def run(self, model: Any) -> Any:
        (x, y), solver, space = self.rows, model.solver, self.task.space(model)
        points = solver.inducing_points(model.kernel, x)
        moves = count_rows(points) < len(y) and _has_input_slopes(model.kernel, points)
        reach = POINT_RATE * self.task.data.x.std(0) if moves else None
        position = jnp.zeros(space.size), jnp.zeros(points.shape) if moves else None
        state = State(
            position, ADAM.init(position), Sites.none(count_rows(points), y.size // len(y))
        )
        constants = space, as_arguments(model), points, reach, self.task.goal.log_prior

        steps, windows, cuts, values = self.task.goal.steps, [-math.inf], 0, []
        for index in track(range(-WARM_UP, steps), WARM_UP + steps, "Fitting"):
            rows = self.task.rng.choice(len(y), min(len(y), solver.batch_size), replace=False)
            rates = np.array([solver.learning_rate * (index >= 0), BELIEF_RATE]) * SLOWER**cuts
            batch = *take_rows((x, y), rows), rows, np.asarray(float(len(y)))
            state, value = _step(state, batch, rates, *constants)
            values.append(float(value))
            if not math.isfinite(values[-1]):
                raise FloatingPointError("The fit diverged. Lower the solver's learning_rate.")
            if index >= 0 and (index + 1) % WINDOW == 0:
                windows.append(np.mean(values[-WINDOW:]))
                if (cuts := cuts + (windows[-1] - windows[-2] < LEAST_GAIN)) > SLOW_DOWNS:
                    break

        t, offsets = jax.device_get(state.position)
        tuned = hyperparameters.assign(model, hyperparameters.plain(space.at(t)))
        if moves:
            solver = SVI(points + reach * offsets, solver.batch_size, solver.learning_rate)
        outcome = CONVERGED if cuts > SLOW_DOWNS else OUT_OF_STEPS
        result = FitResult.of(len(y) * np.mean(values[-WINDOW:]), outcome, len(values))
        return dataclasses.replace(tuned, solver=solver, fit_result=result)


def _has_input_slopes(kernel: Kernel, points: Inputs) -> bool:
    if not eqx.is_array(points):
        return False
    try:
        jax.eval_shape(jax.grad(lambda z: kernel(z).sum()), points[:2])
    except (TypeError, ValueError):  # integers, or a kernel in NumPy
        return False
    return True


@eqx.filter_jit
def _step(
    state: State,
    batch: Any,
    rates: jax.Array,
    space: Space,
    template: Any,
    points: Inputs,
    reach: Any,
    log_prior: Any,
) -> tuple[State, jax.Array]:
    """The next state, and the bound for each row as this batch estimates it."""
    (x, y, rows, n), belief = batch, state.sites.belief()

    def bound(position: Any) -> tuple[jax.Array, Sites]:
        model = hyperparameters.assign(template, space.at(position[0]))
        basis = Basis(model.kernel, points if reach is None else points + reach * position[1])
        features, missed = basis.features(model.kernel, x)
        mean, var = belief.at(features)
        seen = model.observations(x, y, rows)
        values, *own = local_terms(model.expected_log_likelihood, seen, mean, var + missed)
        prior = 0 if log_prior is None else log_prior(model)
        sites = Sites.of(features, *(term * n / len(y) for term in own))
        return values.mean() + (prior - belief.divergence()) / n, sites

    (value, sites), slope = jax.value_and_grad(bound, has_aux=True)(state.position)
    direction, adam = ADAM.update(slope, state.adam)
    adam = jax.tree.map(lambda new: new * (rates[0] > 0), adam)  # the warm-up's slopes are wild
    t, offsets = jax.tree.map(lambda p, d: p + rates[0] * d, state.position, direction)
    position = t.clip(-space.limits, space.limits), offsets
    return State(position, adam, blend(state.sites, sites, rates[1])), value
