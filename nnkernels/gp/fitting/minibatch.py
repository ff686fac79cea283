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
from nnkernels.gp.means import mean_at
from nnkernels.gp.model import CONVERGED, OUT_OF_STEPS, FitResult
from nnkernels.gp.solvers.sparse import SVI
from nnkernels.gp.variational import Running
from nnkernels.kernels.base import Kernel
from nnkernels.progress import track

SCORED_ROWS = 1024
WARM_UP = 10  # steps in which only the belief moves
WINDOW = 20  # steps between checks of the bound, always on the same few batches
CHECKED_BATCHES = 3
LEAST_GAIN, CLEAR_GAIN = 1e-3, 1e-2  # for each row; the second undoes a stall
SLOW_DOWNS, SLOWER = 2, 0.3  # when the gain stops, both rates are cut
BELIEF_RATE = 0.3
POINT_RATE = 0.3  # of the learning rate, in standard deviations of the inputs
ADAM = optax.scale_by_adam(b1=0.8, b2=0.99)


class State(NamedTuple):
    position: tuple[jax.Array, jax.Array | None]  # of the hyperparameters, and of the points
    adam: Any
    running: Running


class Search:
    def __init__(self, model: Any, task: Task):
        if task.options.objective != "marginal_likelihood":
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
        outputs = y.size // len(y)
        running = Running.start(model.kernel, points, mean_at(model.mean, points, outputs), outputs)
        state = State(position, ADAM.init(position), running)
        constants = space, as_arguments(model), points, reach, self.task.options.log_prior

        size, rng = min(len(y), solver.batch_size), self.task.rng
        checked = rng.choice(len(y), (min(CHECKED_BATCHES, len(y) // size), size), replace=False)

        def step(rows: np.ndarray, *rates: float) -> tuple[State, float]:
            batch = *take_rows((x, y), rows), rows, np.asarray(float(len(y)))
            new, value = _step(state, batch, np.array(rates), *constants)
            if not math.isfinite(value):
                raise FloatingPointError("The fit diverged. Lower the solver's learning_rate.")
            return new, float(value)

        steps, patience = self.task.options.steps, 1 if size == len(y) else 2
        best, stalls, values = -math.inf, 0, []
        for index in track(range(1 - WARM_UP, steps + 1), WARM_UP + steps, "Fitting"):
            pace, rows = SLOWER ** (stalls // patience), rng.choice(len(y), size, replace=False)
            state, value = step(rows, pace * solver.learning_rate * (index > 0), pace * BELIEF_RATE)
            values.append(value)
            if index >= 0 and index % WINDOW == 0:
                bound = np.mean([step(rows, 0.0, 0.0)[1] for rows in checked])
                stalls += int(bound < best + LEAST_GAIN) - int(bound > best + CLEAR_GAIN)
                best, stalls = max(best, bound), max(stalls, 0)
                if stalls > SLOW_DOWNS * patience:
                    break

        t, offsets = jax.device_get(state.position)
        tuned = hyperparameters.assign(model, hyperparameters.plain(space.at(t)))
        if moves:
            solver = SVI(points + reach * offsets, solver.batch_size, solver.learning_rate)
        outcome = CONVERGED if stalls > SLOW_DOWNS * patience else OUT_OF_STEPS
        result = FitResult.of(len(y) * np.mean(values[-WINDOW:]), outcome, len(values))
        return dataclasses.replace(tuned, solver=solver, fit_result=result)


def _has_input_slopes(kernel: Kernel, points: Inputs) -> bool:
    if not eqx.is_array(points):
        return False
    try:
        jax.eval_shape(jax.grad(lambda z: kernel(z).sum()), points[:2])
    except TypeError, ValueError:  # integers, or a kernel in NumPy
        return False
    return True


@eqx.filter_jit
def _step(
    state: State,
    batch: Any,
    rates: Any,
    space: Space,
    template: Any,
    points: Inputs,
    reach: Any,
    log_prior: Any,
) -> tuple[State, jax.Array]:
    """The next state, and the bound for each row as this batch estimates it."""
    x, y, rows, n = batch

    def bound(position: Any) -> tuple[jax.Array, Any]:
        model = hyperparameters.assign(template, space.at(position[0]))
        moved = points if reach is None else points + reach * position[1]
        inducing = moved, lambda z: mean_at(model.mean, z, y.size // len(y))
        seen = x, model.observations(x, y, rows)
        value, learned = state.running.step(model, inducing, seen, n, rates[1])
        return value + (0 if log_prior is None else log_prior(model) / n), learned

    (value, learned), slope = jax.value_and_grad(bound, has_aux=True)(state.position)
    direction, adam = ADAM.update(slope, state.adam)
    adam = jax.tree.map(lambda new: new * (rates[0] > 0), adam)  # the warm-up's slopes are wild
    t, offsets = jax.tree.map(lambda p, d: p + rates[0] * d, state.position, direction)
    position = t.clip(-space.limits, space.limits), offsets
    return State(position, adam, learned), value
