"""The training of one network, as a single compiled loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nnkernels.checks import Inputs, take_rows
from nnkernels.estimates import relative_size
from nnkernels.finite.empirical import EmpiricalNTK
from nnkernels.finite.expansions import taylor_expand
from nnkernels.finite.model import Apply
from nnkernels.losses import mean_loss


class Recipe(NamedTuple):
    """All that decides the compiled program. It holds methods, as a module may have no hash."""

    init: Callable[..., Any]
    apply: Apply
    optimizer: Any
    loss: str
    steps: int
    batch_size: int
    taylor_degree: int | None
    recorded: tuple[int, ...]
    drift_rows: int


class History(NamedTuple):
    """What was recorded after each number of `steps`. Other arrays lead with (members, records).

    Attributes:
        predictions: the outputs on the test inputs.
        kernel_drift: ‖Θ - Θ₀‖ / ‖Θ₀‖ for the empirical NTK, in the Frobenius norm.
        weight_movement: ‖θ - θ₀‖ / ‖θ₀‖ for each parameter array, or ‖θ‖ if it starts at 0.
    """

    steps: Any
    predictions: jax.Array
    kernel_drift: jax.Array | None
    weight_movement: Any


class Run(NamedTuple):
    initial: Any
    trained: Any
    losses: jax.Array
    growth: jax.Array  # of the loss on all rows, from first to last
    history: History | None


def predictor(apply: Apply, initial: Any, taylor_degree: int | None) -> Apply:
    return apply if taylor_degree is None else taylor_expand(apply, initial, taylor_degree)


@functools.partial(jax.jit, static_argnums=0)
def train(recipe: Recipe, x: Inputs, y: jax.Array, x_test: Inputs, key: jax.Array) -> Run:
    size, batches = recipe.batch_size, len(y) // recipe.batch_size
    initial: Any = recipe.init(key, take_rows(x, slice(size)))
    apply = predictor(recipe.apply, initial, recipe.taylor_degree)
    optimizer = optax.with_extra_args_support(recipe.optimizer)
    dropout_key, order_key = jax.random.split(jax.random.fold_in(key, 1))

    def variables(params: Any) -> Any:
        return {**initial, **params}

    def loss(params: Any, batch: Any, index: Any) -> jax.Array:
        rngs = {"dropout": jax.random.fold_in(dropout_key, index)}
        return mean_loss(recipe.loss, apply(variables(params), batch[0], rngs=rngs), batch[1])

    def shuffled(epoch: Any) -> jax.Array:
        order = jax.random.permutation(jax.random.fold_in(order_key, epoch), len(y))
        return order[: batches * size].reshape(batches, size)

    def observe(params: Any) -> tuple:
        return _observe(apply, variables(params), initial, x, x_test, recipe.drift_rows)

    def step(carry: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        params, state, order, records = carry
        batch = x, y
        if order is not None:
            epoch, place = jnp.divmod(index, batches)
            order = jax.lax.cond(place == 0, shuffled, lambda _: order, epoch)
            batch = take_rows(batch, order[place])
        if records is not None:
            records = _recorded(
                records, lambda: observe(params), index == jnp.array(recipe.recorded)
            )
        at = functools.partial(loss, batch=batch, index=index)
        value, gradient = jax.value_and_grad(at)(params)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=at
        )
        # The last turn only measures.
        updates = jax.tree.map(lambda update: jnp.where(index < recipe.steps, update, 0), updates)
        return (optax.apply_updates(params, updates), state, order, records), value

    start, records = {"params": initial["params"]}, None  # batch statistics are not trained
    if recipe.recorded:
        slots, one = len(recipe.recorded), jax.eval_shape(observe, start)
        records = jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), one)
    carry = start, optimizer.init(start), shuffled(0) if size < len(y) else None, records
    (end, _, order, records), losses = jax.lax.scan(step, carry, jnp.arange(recipe.steps + 1))
    first, last = losses[0], losses[-1]
    if order is not None:  # one batch's loss says little

        def epoch_loss(params: Any) -> jax.Array:
            return jax.lax.map(lambda rows: loss(params, take_rows((x, y), rows), 0), order).mean()

        first, last = epoch_loss(start), epoch_loss(end)
    history = None if records is None else _history(*records)
    return Run(initial, variables(end), losses, last / jnp.where(first > 0, first, 1), history)


def _observe(apply: Apply, now: Any, initial: Any, x: Inputs, x_test: Inputs, rows: int) -> tuple:
    predictions = apply(now, x_test)
    dtype = jnp.promote_types(predictions.dtype, jnp.float32)
    kernel = EmpiricalNTK(apply, now, dtype=dtype)(take_rows(x, slice(rows))) if rows else None
    return predictions, kernel, jax.tree.map(_change, now["params"], initial["params"])


def _recorded(records: Any, observe: Any, slots: jax.Array) -> Any:
    """`records`, with an observation in the slot that is true, if one is."""

    def written() -> Any:
        return jax.tree.map(lambda old, new: old.at[slots.argmax()].set(new), records, observe())

    return jax.lax.cond(slots.any(), written, lambda: records)


def _history(predictions: jax.Array, kernels: jax.Array | None, movement: Any) -> History:
    drift = None if kernels is None else jax.vmap(_change, (0, None))(kernels, kernels[0])
    return History(None, predictions, drift, movement)


def _change(now: jax.Array, start: jax.Array) -> jax.Array:
    return relative_size(*jax.lax.stop_gradient((now - start, start)))
