"""Infinitely wide networks under gradient descent on the squared error, in continuous time."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from nnkernels.checks import Inputs
from nnkernels.dynamics.closed_form import ClosedForm
from nnkernels.layers.base import Layer


class GradientFlow(ClosedForm):
    """Infinitely many infinitely wide networks, trained on (x, y) from random parameters.

    The loss is half the squared error, averaged over all N entries of y, and the time t is learning
    rate x steps. A network that starts as f₀ becomes

        f_t(x) = f₀(x) + W(x)ᵀ (y - f₀(X)),  with  W(x) = Θ⁻¹ (I - exp(-Θ t / N)) Θ(X, x).

    f₀ is a Gaussian process with the NNGP kernel K, so f_t is one too. One eigendecomposition of Θ
    serves all times. `t` is a number, infinity included, or an array whose axes then lead.
    Lee et al. 2019, arXiv:1902.06720, section 2.

    >>> import nnkernels as nk
    >>> flow = nk.GradientFlow(nk.Dense(), [[1.0]], [2.0])
    >>> print(flow.predict([[1.0]], t=[0, 1, float("inf")]).mean.round(3).T)
    [[0.    1.264 2.   ]]
    """

    def __init__(self, net: Layer, x: Inputs, y: ArrayLike, *, dtype: DTypeLike | None = None):
        super().__init__(net, x, y, dtype=dtype)

    def _duration(self, t: jax.Array) -> jax.Array:
        return t

    def _parameter(self, t: jax.Array) -> jax.Array:
        return t / self.y.size

    @staticmethod
    def _gain(values: jax.Array, parameter: jax.Array) -> jax.Array:
        return flow_gain(values, parameter)


def flow_gain(values: jax.Array, time: jax.Array) -> jax.Array:
    """(1 - exp(-λ time)) / λ, or 0 where λ is. The time may be infinite."""
    ended = jnp.isinf(time)
    learnt = -jnp.expm1(-values * jnp.where(ended, 0, time))
    return jnp.where(ended, values > 0, learnt) / jnp.where(values > 0, values, 1)
