"""Ensembles of finite networks, trained with Optax."""

import functools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    as_choice,
    as_count,
    as_inputs_like,
    as_key,
    as_optimizer,
    as_steps,
    as_training_set,
    error_if,
    is_traced,
    require_finite,
    row_blocks,
    take_rows,
)
from nnkernels.finite.descent import History, Recipe, Run, predictor, train
from nnkernels.finite.matrix_free import full_product, top_eigenvalues
from nnkernels.finite.model import Apply, Model
from nnkernels.layers.evaluation import find, require_flat
from nnkernels.losses import LOSSES, as_probabilities, largest_curvature
from nnkernels.memory import affordable_workers, require_memory, size_in_bytes, temporary_bytes
from nnkernels.progress import threaded_map, track

DIVERGED = 100  # a final loss this many times the first is on its way to infinity


class DivergenceError(FloatingPointError):
    """Training diverged. `max_learning_rate` is the largest that is stable at the start."""

    def __init__(self, max_learning_rate: float):
        super().__init__(max_learning_rate)
        self.max_learning_rate = max_learning_rate

    def __str__(self) -> str:
        return (
            "Training diverged. Lower the learning rate: at their start, these networks are stable "
            f"under full-batch gradient descent up to a rate of {self.max_learning_rate:.3g}. "
            "Small batches, narrow networks and optimisers such as Adam may need less."
        )


class Ensemble(eqx.Module):
    """Trained networks. `losses` has shape (members, steps + 1), and starts before training.

    `initial_params` and `params` hold the members' Flax variables, stacked on a leading axis.
    `history` holds what was recorded, if anything was.
    """

    recipe: Recipe = eqx.field(static=True)
    x: Inputs
    y: jax.Array
    initial_params: Any
    params: Any
    losses: jax.Array
    history: History | None

    @property
    def model(self) -> nn.Module:
        return self.recipe.apply.__self__  # type: ignore[attr-defined]

    def predict(self, x_test: Inputs) -> jax.Array:
        """Each member's outputs, with shape (members, m) or (members, m, outputs), like y."""
        return self._outputs(self.params, x_test)

    def predict_initial(self, x_test: Inputs) -> jax.Array:
        """Each member's outputs before training."""
        return self._outputs(self.initial_params, x_test)

    def _may_mix_examples(self, params: Any, x_test: Inputs) -> bool:
        if is_traced(self, x_test):
            return True
        first = Model(self.recipe.apply, take_rows(params, 0), dtype=_dtype(params))
        return bool(first.mixes_examples(x_test))

    def _outputs(self, params: Any, x_test: Inputs) -> jax.Array:
        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        blocks = row_blocks(x_test, max(self.recipe.batch_size, 32))  # that many fit in training
        if len(blocks) > 1 and self._may_mix_examples(params, x_test):
            blocks = [x_test]  # examples that interact must stay one batch
        given = self.recipe.apply, self.recipe.taylor_degree, self.initial_params, params
        outputs = jnp.concatenate([_apply_each(*given, block) for block in blocks], 1)
        return require_finite(outputs.reshape(*outputs.shape[:2], *self.y.shape[1:]))


def train_ensemble(
    model: nn.Module,
    x: Inputs,
    y: ArrayLike,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    members: int,
    key: jax.Array,
    loss: str = "squared",
    batch_size: int | None = None,
    taylor_degree: int | None = None,
    record: Iterable[int] = (),
    x_test: Inputs | None = None,
    drift_rows: int = 32,
) -> Ensemble:
    """Train independent copies of a Flax model, such as `net.finite(width)`.

    Args:
        loss: "squared" is half the squared error, averaged over examples and outputs. With
            `optax.sgd(rate)` it compares with `GradientFlow` at t = rate x steps. "cross_entropy"
            takes labels or probabilities as y.
        batch_size: by default all rows. Each epoch is shuffled, and leaves out a last part batch.
        taylor_degree: train each network's expansion about its start; 1 linearises it.
        record: the numbers of steps, besides 0, after which `history` gets an entry.
        x_test: the inputs whose predictions are recorded, by default `x`.
        drift_rows: kernel drift is recorded on this many first rows of `x`, or not at all for 0.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Flax module, like net.finite(512), not {type(model)}.")
    (x, y), key, steps = as_training_set(x, y), as_key(key), as_count(steps, "steps", 0)
    batchwise = find(getattr(model, "net", ()), "batchwise")  # such a twin has no NTK to drift
    recipe = Recipe(
        model.init,
        model.apply,
        as_optimizer(optimizer),
        as_choice(loss, "loss", LOSSES),
        steps,
        len(y) if batch_size is None else min(as_count(batch_size, "batch_size"), len(y)),
        None if taylor_degree is None else as_count(taylor_degree, "taylor_degree"),
        _recorded_steps(record, steps),
        0 if batchwise else as_count(drift_rows, "drift_rows", 0),
    )
    if x_test is not None and not recipe.recorded:
        raise ValueError("x_test is for recorded predictions. Pass the steps as `record` too.")
    x_test = x if x_test is None else as_inputs_like(x_test, "x_test", x, "x")
    y, keys = _targets(recipe, x, y), jax.random.split(key, as_count(members, "members"))
    runs = _train_each(recipe, x, y, x_test, keys)
    diverged = ~(runs.growth <= DIVERGED).all()
    if not is_traced(diverged) and diverged:
        raise DivergenceError(_max_learning_rate(recipe, x, y, runs.initial))
    losses = error_if(runs.losses, diverged, "Training diverged. Lower the learning rate.")
    history = runs.history
    if history is not None:
        predictions = history.predictions.reshape(*history.predictions.shape[:3], *y.shape[1:])
        history = history._replace(steps=np.array(recipe.recorded), predictions=predictions)
    return Ensemble(recipe, x, y, runs.initial, runs.trained, losses, require_finite(history))


def _recorded_steps(record: Iterable[int], steps: int) -> tuple[int, ...]:
    if not isinstance(record, Iterable):
        raise TypeError(f"record must list numbers of steps, like [10, 100], not {record!r}.")
    wanted = set(as_steps([*record], "record"))
    if max(wanted, default=0) > steps:
        raise ValueError(f"record asks for step {max(wanted)}, but training has {steps}.")
    return tuple(sorted(wanted | {0})) if wanted else ()


def _targets(recipe: Recipe, x: Inputs, y: jax.Array) -> jax.Array:
    batch = take_rows(x, slice(recipe.batch_size))
    variables = jax.eval_shape(recipe.init, jax.random.key(0), batch)
    if "params" not in variables:
        raise ValueError("The model has no parameters to train.")
    try:
        output = jax.eval_shape(recipe.apply, variables, batch)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            "The model must run as model.apply(variables, x), without changing its variables. Give "
            'Dropout deterministic=not self.has_rng("dropout"), and BatchNorm '
            "use_running_average=True."
        ) from error
    require_flat(output.shape[1:-1], "Training")
    if output.shape[:1] != (recipe.batch_size,):
        raise ValueError(
            f"For {recipe.batch_size} examples, the outputs have shape {output.shape}."
        )
    shape = (len(y), *output.shape[1:])
    if recipe.loss == "cross_entropy":
        y = as_probabilities(y, output.size // recipe.batch_size)
    if shape not in (y.shape, (*y.shape, 1)):
        raise ValueError(
            f"The model's outputs have shape {shape}, but y has shape {y.shape}. "
            "Set `outputs` in net.finite to the number of columns in y. Class labels need the "
            'shape (n,) and loss="cross_entropy", or else nk.data.one_hot.'
        )
    return y


def _train_each(recipe: Recipe, x: Inputs, y: jax.Array, x_test: Inputs, keys: jax.Array) -> Run:
    """One compiled program serves all members, which run on a thread each."""
    if is_traced(x, y, x_test, keys):
        return jax.lax.map(functools.partial(train, recipe, x, y, x_test), keys)
    lowered = train.lower(recipe, x, y, x_test, keys[0])
    what = f"Training {len(keys)} such networks on {recipe.batch_size:,} rows a step"
    cure = "Use a smaller width or batch_size, or a few members at a time with different keys."
    require_memory(2 * len(keys) * size_in_bytes(lowered.out_info), what, cure)
    compiled = lowered.compile()
    workers = affordable_workers(temporary_bytes(compiled), what, cure)
    runs = threaded_map(lambda key: jax.device_get(compiled(x, y, x_test, key)), keys, workers)
    finished = track(runs, len(keys), "Training networks")
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *finished)


def _max_learning_rate(recipe: Recipe, x: Inputs, y: jax.Array, initial: Any) -> float:
    """2 / λ, for the largest eigenvalue λ of any member's Gauss-Newton matrix at the start."""
    members, shape = len(jax.tree.leaves(initial)[0]), (len(y), y.size // len(y))
    dtype = _dtype(initial)

    def largest(member: int) -> float:
        model = Model(recipe.apply, take_rows(initial, member), dtype=dtype)
        product = functools.partial(full_product, model, x, x, block=recipe.batch_size)
        return top_eigenvalues(product, shape, 1, dtype)[0]

    top = max(track(map(largest, range(members)), members, "Finding a stable learning rate"))
    return float(2 / (top * largest_curvature(recipe.loss, y)))


def _dtype(variables: Any) -> Any:
    return jnp.result_type(jnp.float32, *jax.tree.leaves(variables["params"]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_each(apply: Apply, degree: int | None, initial: Any, params: Any, x: Inputs) -> Any:
    return jax.lax.map(lambda own: predictor(apply, own[0], degree)(own[1], x), (initial, params))
