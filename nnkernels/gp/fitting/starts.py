"""Tunes a model: picks starting values, searches from the best, and keeps the best result."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from nnkernels.checks import Inputs, as_count, is_traced, require_finite
from nnkernels.gp import hyperparameters
from nnkernels.gp.fitting.task import FAILURES, Options, Task
from nnkernels.gp.model import Model, NotConverged
from nnkernels.gp.solvers.sparse import SVI
from nnkernels.kernels.tuning import Glimpse
from nnkernels.progress import track
lazy from nnkernels.gp.fitting import lbfgs, minibatch

FEW_ROWS = 500  # up to here restarts are cheap, and local maxima common
LARGEST_FOR_ONE_THREAD = 1000
RANDOM_STARTS = 4  # that are scored for each search
DRAWS = 64  # for one guess, before they repeat


def fit[M: Model](model: M, x: Inputs, y: Any, options: Options) -> M:
    """`best_of`, with a warning if that did not converge."""
    fitted = best_of(model, x, y, options)
    assert fitted.fit_result is not None
    if not fitted.fit_result.converged:
        warnings.warn(fitted.fit_result.message, NotConverged, stacklevel=3)
    return fitted


def best_of[M: Model](model: M, x: Inputs, y: Any, options: Options) -> M:
    if is_traced(model, x, y):
        raise TypeError("fit compiles its own objective, and cannot run under jit, grad or vmap.")
    as_count(options.steps, "steps")
    by_batches, restarts = isinstance(model.solver, SVI), options.restarts
    if restarts is None:
        restarts = 2 if len(y) <= FEW_ROWS and not by_batches else 0
    kernel = model.kernel.per_layer() if options.per_layer else model.kernel
    kernel = (kernel.per_feature(x) if options.per_feature else kernel).for_inputs(x)
    model = dataclasses.replace(model, kernel=kernel.with_scale(), fit_result=None)
    rng = np.random.default_rng(as_count(options.seed, "seed", 0))
    free = hyperparameters.free_names(model, options.fixed)
    task = Task(x, y, options, free, Glimpse.of(x, y), rng)
    search = minibatch.Search(model, task) if by_batches else lbfgs.Search(model, task)
    starts = list(_starts(model, task, RANDOM_STARTS * (as_count(restarts, "restarts", 0) + 1)))
    scored, failures = [], []
    for start in track(starts, len(starts), "Starting values"):
        try:
            scored.append((require_finite(search.score(start)), start))
        except FAILURES as failure:
            failures.append(failure)
    if not scored:
        raise failures[0]
    chosen = [start for _, start in sorted(scored, key=lambda pair: -pair[0])[: restarts + 1]]
    results = track(map(search.run, chosen), len(chosen), "Restarts")
    with blas_threads_for(len(y)):
        return max(results, key=lambda result: result.fit_result.objective)


def blas_threads_for(rows: int) -> Any:
    """BLAS's idle threads spin, which on small matrices costs the kernel more than they save."""
    return threadpool_limits(1 if rows <= LARGEST_FOR_ONE_THREAD else None, "blas")


def _starts[M: Model](model: M, task: Task, random: int) -> Iterator[M]:
    """A guess, the model at that guess's scale, the model itself, and random guesses."""
    own = hyperparameters.values(model)

    def taking(source: M, names: Iterable[str]) -> dict[str, Any]:
        found = hyperparameters.values(source)
        return own | {name: found[name] for name in names}

    scales = task.free & {
        h.name for h in hyperparameters.find(model) if h.field in h.owner.amplitudes
    }
    central = model.guess(task.data)
    candidates = [
        taking(central, task.free),
        taking(central, scales | {name for name in task.free if name.startswith("mean.")}),
    ]
    if all(np.any(own[name]) for name in scales):  # a factor cannot move a scale away from 0
        candidates.append(own)
    # A Latin hypercube, so that even a few guesses cover each value's whole range.
    strata = task.rng.random((random, DRAWS)).argsort(0)
    cube = (strata + task.rng.random(strata.shape)) / random
    guesses = (model.guess(task.data._replace(draws=itertools.cycle(row))) for row in cube)
    candidates += [
        taking(guess, task.free) for guess in guesses if not guess.is_slow(task.x, task.y)
    ]
    distinct = {b"".join(np.asarray(v, float).tobytes() for v in c.values()): c for c in candidates}
    return (hyperparameters.assign(model, hyperparameters.plain(c)) for c in distinct.values())
