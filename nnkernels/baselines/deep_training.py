"""Deep kernel learning, stopped and calibrated on rows that it does not train on."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from nnkernels import metrics
from nnkernels.baselines.deep_objectives import DeepObjective, ExactLikelihood, VariationalBound
from nnkernels.baselines.loop import Training, annealed, descend
from nnkernels.baselines.rows import HELD_OUT, hold_out
from nnkernels.checks import Inputs, as_count, as_key, take_rows
from nnkernels.gp import hyperparameters
from nnkernels.gp.classification import Classifier
from nnkernels.gp.hyperparameters import Space, as_arguments, plain
from nnkernels.gp.model import CONVERGED, OUT_OF_STEPS, FitResult, NotConverged
from nnkernels.gp.process import GP, USUAL_NOISE_SHARE
from nnkernels.gp.solvers.automatic import Exact
from nnkernels.gp.solvers.exact import Cholesky
from nnkernels.gp.solvers.sparse import SVI
from nnkernels.kernels.base import InputMapped, Kernel, KernelProduct, KernelSum
from nnkernels.kernels.deep import DeepKernel
from nnkernels.kernels.tuning import Glimpse
from nnkernels.memory import require_memory

NETWORK_RATE, HYPERPARAMETER_RATE, WEIGHT_DECAY = 1e-3, 2e-2, 1.0
SCORING_ROWS = 2048  # of the training rows, that a held-out score is conditioned on
STILL_GAINING = 0.05  # for each entry of y, over the last quarter of the steps


def train_deep_kernel[M: (GP, Classifier)](
    model: M,
    x: Inputs,
    y: ArrayLike,
    *,
    key: jax.Array,
    steps: int = 2000,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    held_out: float = HELD_OUT,
    fixed: str | Iterable[str] = (),
    guess: bool = True,
    watch: Callable[[int, M], None] | None = None,
    checkpoint: str | Path | None = None,
) -> M:
    """A GP or Classifier whose `DeepKernel` has learned its network and all hyperparameters.

    With the default solver the objective is the exact marginal likelihood, and with `SVI` the
    variational bound. Both overfit (Ober et al. 2021, arXiv:2102.12108), so held-out rows choose
    the step to keep and, for regression, one factor on all variances.

    Args:
        batch_size: by default all rows for the exact likelihood, and the solver's for SVI.
        optimizer: it gets {"network": ..., "hyperparameters": ...}. By default it is AdamW.
        held_out: that share of the rows. With 0, the last step is kept as it is.
        fixed: as in `GP.fit`.
        guess: start the hyperparameters from the data, and not from the model's own values.
        watch: called with the step and the model, about twenty times.
        checkpoint: a file to save to as training goes. If it is there, training resumes from it.
    """
    if not isinstance(model, GP | Classifier) or not isinstance(model.kernel, DeepKernel):
        raise TypeError(
            "model must be a GP or a Classifier whose kernel is a DeepKernel. Put sums and "
            "products of kernels inside that, as its base."
        )
    x, y = model.training_set(x, y)
    split_key, key = jax.random.split(as_key(key))
    train, held = hold_out(len(y), held_out, int(jax.random.bits(split_key, dtype=np.uint32)))
    start, space = _started(model, x, y, train, fixed, guess)
    objective = _objective(start, space, x, y, train, batch_size)
    rescaled = isinstance(model, GP) and _amplitudes_are_free(start, space)

    def assembled(params: Any) -> Any:
        found = objective.model(jax.device_get(params))
        return hyperparameters.assign(found, plain(found.hyperparameters))

    def validated(params: Any) -> tuple[float, float]:
        return _validate(assembled(params), x, np.asarray(y), train[:SCORING_ROWS], held, rescaled)

    def finished(params: Any) -> Any:
        found = assembled(params)
        own: Any = model.kernel
        kernel = dataclasses.replace(found.kernel, dtype=own.dtype)
        return dataclasses.replace(found, kernel=kernel, solver=model.solver)

    run = descend(
        objective,
        *objective.start(),
        optimizer=optimizer or _default_optimizer(as_count(steps, "steps")),
        steps=steps,
        key=key,
        score=(lambda params: validated(params)[0]) if len(held) else None,
        watch=watch and (lambda step, params: watch(step, finished(params))),
        checkpoint=checkpoint,
    )
    trained, result = finished(run.best), _result(run, len(train) * y.size // len(y))
    if len(held) and rescaled:
        trained = _with_variances_times(trained, validated(run.best)[1])
    if not result.converged:
        warnings.warn(result.message, NotConverged, stacklevel=2)
    return dataclasses.replace(trained, fit_result=result)


def _started(
    model: Any, x: Inputs, y: Any, train: np.ndarray, fixed: Any, guess: bool
) -> tuple[Any, Space]:
    """The model that training starts from, and the space of its free hyperparameters."""
    data, model = Glimpse.of(*take_rows((x, y), train)), model.for_data(x, y)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(model.kernel.params["params"]))
    kernel = dataclasses.replace(model.kernel, dtype=dtype).for_inputs(data.x).with_scale()
    model = dataclasses.replace(model, kernel=kernel, fit_result=None)
    free = hyperparameters.free_names(model, fixed)
    if guess:
        guessed = model.guess(data).hyperparameters
        # New features explain nothing. With too little noise, the network would scatter them until
        # the kernel is white noise too, and there no gradient leads back.
        guessed["noise_var"] = guessed.get("noise_var", 0) / USUAL_NOISE_SHARE
        model = hyperparameters.assign(model, {name: guessed[name] for name in free})
    if isinstance(model, GP) and not np.all(model.noise_var):
        raise ValueError("Deep kernel learning needs a noise_var above 0 in every row.")
    return model, Space(model, free, data, per_layer=False)


def _objective(
    model: Any, space: Space, x: Inputs, y: Any, train: np.ndarray, batch_size: int | None
) -> DeepObjective:
    solver = model.solver
    if not isinstance(solver, Exact | Cholesky | SVI):
        raise ValueError(
            f"Deep kernel learning needs the default solver or SVI, not {type(solver).__name__}. "
            "The trained kernel works with any."
        )
    if batch_size is None:
        batch_size = solver.batch_size if isinstance(solver, SVI) else len(train)
    size = min(as_count(batch_size, "batch_size"), len(train))
    if isinstance(solver, SVI):
        points = solver.inducing_points(model.kernel, take_rows(x, train))
        model = dataclasses.replace(model, solver=SVI(points))
        return VariationalBound(as_arguments(model), space, x, y, train, size, points)
    cure = "Give a batch_size, or the GP solver=nk.SVI()."
    require_memory(64 * size**2, f"The exact likelihood's gradient on {size:,} rows", cure)
    return ExactLikelihood(as_arguments(model), space, x, y, train, size)


def _amplitudes_are_free(model: GP, space: Space) -> bool:
    return all(
        h.name in space.starts for h in hyperparameters.find(model) if h.field in h.owner.amplitudes
    )


def _validate(
    model: Any, x: Inputs, y: np.ndarray, train: Any, held: Any, rescaled: bool
) -> tuple[float, float]:
    """The log density of the held-out rows, under the best factor on the variances, and that."""
    posterior = model.on_rows(train).condition(*take_rows((x, y), train))
    x_held = take_rows(x, held)
    if isinstance(model, Classifier):
        labels = y[held] if y.ndim == 1 else y[held].argmax(1)
        return metrics.log_density(labels, posterior.probabilities(x_held)), 1.0
    mean, latent = map(np.asarray, posterior.predict(x_held))
    var = (latent.T + model.on_rows(held).noise_var).T
    factor = (float(np.mean((y[held] - mean) ** 2 / var)) or 1.0) if rescaled else 1.0
    return metrics.log_density(y[held], mean, factor * var), factor


def _with_variances_times(gp: Any, factor: float) -> Any:
    """The posterior mean stays as it is."""
    kernel = gp.kernel.map_parts(lambda base: _times(base, factor))
    return dataclasses.replace(gp, kernel=kernel, noise_var=factor * gp.noise_var)


def _times(kernel: Kernel, factor: float) -> Kernel:
    """`factor * kernel`, under the same names for its hyperparameters wherever that can be."""
    if isinstance(kernel, KernelProduct):
        side = "first" if kernel.first.has_scale else "second"
        return eqx.tree_at(
            lambda k: getattr(k, side), kernel, replace_fn=lambda k: _times(k, factor)
        )
    if isinstance(kernel, KernelSum | InputMapped):
        return kernel.map_parts(lambda part: _times(part, factor))
    if len(kernel.amplitudes) != 1:
        return factor * kernel
    return eqx.tree_at(lambda k: getattr(k, *k.amplitudes), kernel, replace_fn=lambda a: factor * a)


def _result(run: Training, entries: int) -> FitResult:
    """Converged means that the last quarter gained little: on held-out rows, if there are any."""
    losses = run.losses[: run.steps_taken]
    eighths = [-part.mean() for part in np.array_split(losses, min(8, len(losses)))]
    if np.isfinite(run.scores).any():
        gain = run.scores.max() - run.scores[: 3 * len(run.scores) // 4].max(initial=-math.inf)
    else:
        gain = eighths[-1] - eighths[-3] if len(eighths) > 2 else math.inf
    outcome = CONVERGED if gain < STILL_GAINING else OUT_OF_STEPS
    return FitResult.of(entries * eighths[-1], outcome, run.steps_taken)


@functools.cache  # the same object spares a compilation
def _default_optimizer(steps: int) -> optax.GradientTransformation:
    """The length-scale makes up for any size of the features, so the weight decay can be strong."""
    adam = optax.adamw(annealed(NETWORK_RATE, steps), b2=0.99, weight_decay=WEIGHT_DECAY)
    parts = {
        "network": optax.chain(optax.clip_by_global_norm(1.0), adam),
        "hyperparameters": optax.adam(annealed(HYPERPARAMETER_RATE, steps)),
    }
    return optax.partition(parts, {name: name for name in parts})
