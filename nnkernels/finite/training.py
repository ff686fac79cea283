"""Ensembles of finite networks, trained with Optax."""

import functools
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from nnkernels.checks import (
    Inputs,
    as_count,
    as_inputs_like,
    as_key,
    as_training_set,
    error_if,
    is_traced,
    require_finite,
    row_blocks,
)
from nnkernels.layers.evaluation import require_flat
from nnkernels.memory import require_memory, size_in_bytes
from nnkernels.progress import CORES, threaded_map, track

DIVERGED = 100  # a final loss this many times the first is on its way to infinity


class Ensemble(eqx.Module):
    """Trained networks. `losses` has shape (members, steps + 1), and starts before training.

    `initial_params` and `params` hold the members' Flax variables, stacked on a leading axis.
    """

    model: nn.Module = eqx.field(static=True)
    x: Inputs
    y: jax.Array
    initial_params: Any
    params: Any
    losses: jax.Array

    def predict(self, x_test: Inputs) -> jax.Array:
        """Each member's outputs, with shape (members, m) or (members, m, outputs), like y."""
        return self._outputs(self.params, x_test)

    def predict_initial(self, x_test: Inputs) -> jax.Array:
        """Each member's outputs before training."""
        return self._outputs(self.initial_params, x_test)

    def _outputs(self, params: Any, x_test: Inputs) -> jax.Array:
        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        blocks = row_blocks(x_test, max(len(self.y), 32))  # as many rows as fitted in training
        outputs = jnp.concatenate([_apply_each(self.model, params, block) for block in blocks], 1)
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
) -> Ensemble:
    """Train independent copies of a Flax model, such as `net.finite(width)`, on the full batch.

    The loss is half the squared error, averaged over examples and outputs. So with
    `optax.sgd(rate)`, the result compares with `GradientFlow` at t = rate x steps.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Flax module, like net.finite(512), not {type(model)}.")
    if not hasattr(optimizer, "update"):
        raise TypeError("optimizer must be an Optax optimiser, such as optax.sgd(0.1).")
    (x, y), key = as_training_set(x, y), as_key(key)
    steps, members = as_count(steps, "steps", 0), as_count(members, "members")
    output, params = jax.eval_shape(model.init_with_output, key, x)
    require_flat(output.shape[1:-1], "Training")
    if output.shape not in (y.shape, (*y.shape, 1)):
        raise ValueError(
            f"The model's outputs have shape {output.shape}, but y has shape {y.shape}. "
            "Set `outputs` in net.finite to the number of columns in y."
        )
    keys = jax.random.split(key, members)
    if is_traced(x, y, key):
        initial, trained, losses = jax.lax.map(
            lambda k: _train(model, optimizer, steps, x, y, k), keys
        )
    else:
        train = _train.lower(model, optimizer, steps, x, y, key).compile()
        working = getattr(train.memory_analysis(), "temp_size_in_bytes", 0)
        require_memory(
            4 * members * size_in_bytes(params) + min(members, CORES) * working,
            f"Training {members} such networks on {len(y):,} rows",
            "Use a smaller width, fewer rows, or a few members at a time with different keys.",
        )
        runs = threaded_map(lambda key: jax.block_until_ready(train(x, y, key)), keys)
        finished = track(runs, members, "Training networks")
        initial, trained, losses = jax.tree.map(lambda *leaves: jnp.stack(leaves), *finished)
    losses = error_if(
        losses,
        ~(jnp.isfinite(losses[:, -1]) & (losses[:, -1] <= DIVERGED * losses[:, 0])).all(),
        "Training diverged. Lower the learning rate: plain gradient descent needs less than "
        "GradientFlow(net, x, y).max_learning_rate, and narrow networks less still.",
        FloatingPointError,
    )
    return Ensemble(model, x, y, initial, trained, losses)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _train(
    model: nn.Module, optimizer: Any, steps: int, x: Inputs, y: jax.Array, key: jax.Array
) -> tuple[Any, Any, jax.Array]:
    def loss(params: Any, index: Any) -> jax.Array:
        output: Any = model.apply(params, x, rngs={"dropout": jax.random.fold_in(key, index)})
        return optax.l2_loss(output.reshape(y.shape), y.astype(output.dtype)).mean()

    def step(carry: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params, index)
        updates, state = optax.with_extra_args_support(optimizer).update(
            gradient, state, params, value=value, grad=gradient, value_fn=lambda p: loss(p, index)
        )
        return (optax.apply_updates(params, updates), state), value

    initial = model.init(key, x)
    (trained, _), losses = jax.lax.scan(step, (initial, optimizer.init(initial)), jnp.arange(steps))
    return initial, trained, jnp.append(losses, loss(trained, steps))


@functools.partial(jax.jit, static_argnums=0)
def _apply_each(model: nn.Module, params: Any, x: Inputs) -> Any:
    return jax.lax.map(lambda member: model.apply(member, x), params)
