"""Infinitely wide networks under discrete steps with momentum on the squared error."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from nnkernels.checks import Inputs, Scalar, as_momentum, as_scale, error_if, is_traced
from nnkernels.dynamics.closed_form import ClosedForm, stable_rate
from nnkernels.layers.base import Layer
from nnkernels.precision import matmul

STEP_BITS = 40


class GradientDescent(ClosedForm):
    """Like `GradientFlow`, for `optax.sgd(learning_rate, momentum, nesterov)`. `t` counts steps.

    Along an eigenvector of Θ the update is an affine map of two numbers, so any number of steps is
    a power of a 3 x 3 matrix. Lee et al. 2019, arXiv:1902.06720.

    >>> import nnkernels as nk
    >>> descent = nk.GradientDescent(nk.Dense(), [[1.0]], [2.0], learning_rate=0.5)
    >>> print(descent.predict([[1.0]], t=[1, 2, 3]).mean.T)
    [[1.   1.5  1.75]]
    """

    learning_rate: Scalar
    momentum: Scalar
    nesterov: bool = eqx.field(static=True)

    def __init__(
        self,
        net: Layer,
        x: Inputs,
        y: ArrayLike,
        *,
        learning_rate: Scalar,
        momentum: Scalar = 0.0,
        nesterov: bool = False,
        dtype: DTypeLike | None = None,
    ):
        rate = as_scale(learning_rate, "learning_rate", positive=True)
        self.momentum, self.nesterov = as_momentum(momentum), nesterov
        super().__init__(net, x, y, dtype=dtype)
        largest = self.max_learning_rate
        bound = "max_learning_rate" if is_traced(largest) else f"{largest:.4g}"
        message = f"Gradient descent diverges: the learning rate must stay below {bound}."
        self.learning_rate = error_if(rate, rate >= largest, message)

    @property
    def max_learning_rate(self) -> jax.Array:
        """2 N (1 + β) / λ_max(Θ) for momentum β, and that over 1 + 2β with Nesterov's."""
        rate = stable_rate(self.ntk_spectrum.values[-1], self.y.size, self.momentum)
        return rate / (1 + 2 * self.momentum * self.nesterov)

    def _duration(self, t: jax.Array) -> jax.Array:
        whole = jnp.isinf(t) | ((t == t.round()) & (t < 2.0**STEP_BITS))
        error = f"t counts steps, so must be a whole number below 2^{STEP_BITS}, or infinite."
        return error_if(t, ~whole.all(), error) * self.learning_rate / (1 - self.momentum)

    def _parameter(self, t: jax.Array) -> Any:
        # An update is these multiples of the gradient and of the last velocity.
        beta, rate = self.momentum, self.learning_rate / self.y.size
        weights = (1 + beta, beta * beta) if self.nesterov else (1.0, beta)
        return t, jnp.array([rate * weights[0], rate * weights[1], beta], t.dtype)

    @staticmethod
    def _gain(values: jax.Array, parameter: Any) -> jax.Array:
        steps, (push, carried, beta) = parameter
        one, zero = jnp.ones_like(values), jnp.zeros_like(values)
        # The change in (gain, velocity, 1), where the residual is 1 - λ gain. Without the identity
        # in it, a small λ keeps its digits.
        change = [
            [-push * values, carried * one, push * one],
            [-values, (beta - 1) * one, one],
            [zero, zero, zero],
        ]

        def double(carry: Any, bit: jax.Array) -> tuple[Any, None]:
            state, change = carry
            state += bit * matmul(change, state)
            return (state, 2 * change + matmul(change, change)), None

        ended = jnp.isinf(steps)
        powers = 2.0 ** jnp.arange(STEP_BITS, dtype=values.dtype)
        bits = jax.lax.stop_gradient(jnp.where(ended, 0, steps)) // powers % 2
        start = jnp.stack([zero, zero, one], -1)[..., None], jnp.array(change).transpose(2, 0, 1)
        gain = jax.lax.scan(double, start, bits)[0][0][:, 0, 0]
        return jnp.where(
            values > 0, jnp.where(ended, 1 / jnp.where(values > 0, values, 1), gain), 0
        )
