"""Infinitely wide networks under gradient descent on the cross-entropy."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from nnkernels.checks import (
    Inputs,
    Scalar,
    as_count,
    as_inputs_like,
    as_momentum,
    as_scale,
    as_steps,
    as_training_set,
    join_rows,
    require_finite,
)
from nnkernels.dynamics.closed_form import as_outputs, require_gaussian_outputs
from nnkernels.gp.prediction import in_blocks
from nnkernels.gp.process import GP
from nnkernels.kernels.network import NNGP, NTK
from nnkernels.layers.base import Layer
from nnkernels.losses import as_probabilities, mean_loss
from nnkernels.precision import matmul
from nnkernels.progress import track

STEPS_AT_A_TIME = 256


class CrossEntropyDescent(eqx.Module):
    """Infinitely wide classifiers under `optax.sgd(learning_rate, momentum, nesterov)`.

    Their logits stay f₀(x) + Θ(x, X) α, where the optimiser moves α along the loss's gradient in
    the training logits. That has no closed form, so each step costs one product with Θ(X, X).
    Lee et al. 2019, arXiv:1902.06720.

    `y` holds labels from 0 to `outputs` - 1, or probabilities. One output is a sigmoid's logit. `t`
    is a whole number of steps, or an array of them whose axes then lead.
    """

    net: Layer
    x: Inputs
    y: jax.Array
    ntk: jax.Array
    learning_rate: Scalar
    momentum: Scalar
    nesterov: bool = eqx.field(static=True)
    dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(
        self,
        net: Layer,
        x: Inputs,
        y: ArrayLike,
        *,
        outputs: int,
        learning_rate: Scalar,
        momentum: Scalar = 0.0,
        nesterov: bool = False,
        dtype: DTypeLike | None = None,
    ):
        self.net, self.nesterov, self.dtype = net, nesterov, dtype
        self.learning_rate = as_scale(learning_rate, "learning_rate", positive=True)
        self.momentum = as_momentum(momentum)
        self.x, targets = as_training_set(x, y)
        self.y = as_probabilities(targets, as_count(outputs, "outputs"))
        if self.y.size != len(self.y) * outputs:
            raise ValueError(f"y has shape {self.y.shape}, but outputs is {outputs}.")
        require_gaussian_outputs(self, net, self.x, dtype)
        self.ntk = NTK(net, dtype=dtype)(self.x).astype(self.y.dtype)

    def evolve(self, x_test: Inputs, start: ArrayLike, start_test: ArrayLike, t: Any) -> jax.Array:
        """The logits at `x_test` of the one network whose logits begin as f₀(x) and f₀(x_test)."""
        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        start = as_outputs(start, "start", self.x, self.y)
        start_test = as_outputs(start_test, "start_test", x_test, self.y)
        return self._logits(x_test, start[None], start_test[None], t).squeeze(np.ndim(t))

    def sample(self, key: jax.Array, x_test: Inputs, count: int, t: Any) -> jax.Array:
        """The logits at `x_test` of `count` networks from random starts, on an axis after t's."""
        x_test, n = as_inputs_like(x_test, "x_test", self.x, "x"), len(self.y)
        both = join_rows(self.x, x_test)
        count, outputs = as_count(count, "count"), self.y.size // n
        draws = GP(NNGP(self.net, dtype=self.dtype), 0).sample(key, both, count * outputs)
        starts = draws.reshape(count, outputs, -1).mT.reshape(count, -1, *self.y.shape[1:])
        return self._logits(x_test, starts[:, :n], starts[:, n:], t)

    def _logits(self, x_test: Inputs, starts: jax.Array, starts_test: jax.Array, t: Any) -> Any:
        times = as_steps(t, "t")
        stops = sorted({*times, *range(0, max(times, default=0), STEPS_AT_A_TIME)})
        weights, kept = jnp.zeros_like(starts), {}
        state = weights, self._optimizer().init(weights)
        for done, stop in track(zip([0, *stops], stops, strict=False), len(stops), "Descending"):
            state = require_finite(_advance(self, starts, state, stop - done))
            if stop in times:
                kept[stop] = state[0]
        weights, ntk = jnp.array([kept[time] for time in times]), NTK(self.net, dtype=self.dtype)

        def change(block: Inputs) -> jax.Array:
            return jax.vmap(functools.partial(_times_each, ntk(block, self.x)))(weights)

        logits = starts_test + in_blocks(change, x_test, self.x, axis=2)
        return logits.reshape(*np.shape(t), *starts_test.shape)

    def _optimizer(self) -> optax.GradientTransformation:
        return optax.sgd(self.learning_rate, self.momentum, self.nesterov)


def _times_each(matrix: jax.Array, weights: jax.Array) -> jax.Array:
    """The matrix times each network's weights, as one product."""
    columns = jnp.moveaxis(weights, 1, 0)
    product = matmul(matrix, columns.reshape(len(columns), -1))
    return jnp.moveaxis(product.reshape(-1, *columns.shape[1:]), 0, 1)


@jax.jit
def _advance(descent: CrossEntropyDescent, starts: jax.Array, state: Any, steps: int) -> Any:
    slope = jax.vmap(jax.grad(lambda logits: mean_loss("cross_entropy", logits, descent.y)))

    def step(_: int, state: Any) -> Any:
        weights, own = state
        updates, own = descent._optimizer().update(
            slope(starts + _times_each(descent.ntk, weights)), own
        )
        return weights + updates, own

    return jax.lax.fori_loop(0, steps, step, state)
