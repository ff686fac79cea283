"""The base class of activations."""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.signal import ChannelMean, Signal, require_gaussian
from nnkernels.limit.steps import Pointwise, Steps

Pair = tuple[jax.Array, jax.Array]


class ActivationLayer(Layer):
    """The base class of activations. A subclass gives φ as `__call__`, and `dual`."""

    odd: ClassVar[bool] = False  # an odd function of a centred Gaussian has mean zero
    elementwise: ClassVar[bool] = True  # in the finite form, no unit sees another
    channelwise = True

    @abc.abstractmethod
    def __call__(self, x: jax.Array) -> jax.Array:
        """φ(x)."""

    @abc.abstractmethod
    def dual(self, cov: jax.Array, first: Any, second: Any) -> Pair:
        """E[φ(u) φ(v)] and E[φ'(u) φ'(v)], given Cov(u, v) and the `statistics` of u and v."""

    def statistics(self, var: jax.Array) -> Any:
        """What `dual` needs of one input's variance, computed once an input. By default, `var`."""
        return var

    @property
    def zero_mean(self) -> bool:
        return self.odd

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        require_gaussian(signal)
        mean = ChannelMean.ZERO if self.zero_mean else ChannelMean.OTHER
        return (Pointwise(self),), replace(signal, gaussian=False, mean=mean)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return self(x).astype(x.dtype)


def with_slope(expectation: Callable[[jax.Array], jax.Array], cov: jax.Array) -> Pair:
    """E[φφ] and E[φ'φ'], which is its derivative in the covariance. Price 1958."""
    return jax.jvp(expectation, (cov,), (jnp.ones_like(cov),))


def clipped(value: jax.Array, bound: Any) -> jax.Array:
    """`value` within ±bound, with its slope intact, since mere rounding can take it past."""
    return jax.lax.stop_gradient(jnp.clip(value, -bound, bound)) + (
        value - jax.lax.stop_gradient(value)
    )


def deviation(var: jax.Array) -> Pair:
    """The standard deviation and its inverse. Without variance both are 0, with slope 0."""
    silent = var <= 0
    std = jnp.sqrt(jnp.where(silent, 1, var))
    return jnp.where(silent, 0, std), jnp.where(silent, 0, 1 / std)


def cosine_and_margin(cov: jax.Array, first: Pair, second: Pair) -> Pair:
    """cos θ and 1 - |cos θ|, given the `deviation` of each input."""
    cosine = cov * (first[1] * second[1])
    # θ has infinite slope at ±1, where a rounding error would cost half the digits.
    margin = 1 - jnp.abs(cosine)
    return cosine, jnp.where(margin < 8 * jnp.finfo(cov.dtype).eps, 0, margin)
