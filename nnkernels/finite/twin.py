"""A network description as a Flax module."""

import math
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from nnkernels.layers.affine import AffineLayer
from nnkernels.layers.base import Layer
from nnkernels.layers.combinators import Sequential
from nnkernels.limit.windows import patches
from nnkernels.precision import matmul


class FiniteNetwork(nn.Module):
    """What `net.finite` returns. Its parameters are standard normal, in Flax's usual tree:

    {"params": {"Conv_0": {"kernel": ..., "bias": ...}, "Dense_0": ...}}
    """

    net: Layer
    width: int
    outputs: int | None
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        x = jnp.asarray(x, self.dtype)
        x = x[:, None] if x.ndim == 1 else x
        return Sequential(self.net).forward(x, _Scope(self.width), self.outputs)


class _Scope:
    """Gives each affine layer a submodule, in the order of the calls."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.counts: Counter[str] = Counter()

    def affine(self, layer: AffineLayer, x: jax.Array, outputs: int | None) -> jax.Array:
        kind = type(layer).__name__
        name = f"{kind}_{self.counts[kind]}"
        self.counts[kind] += 1
        units = outputs or max(1, round(layer.width_factor * self.width))
        return FiniteAffine(layer, units, name=name)(x)


class FiniteAffine(nn.Module):
    """w_std / sqrt(fan_in) * W x + b_std * b. A convolution applies that to each patch."""

    layer: AffineLayer
    units: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window = self.layer.window.size if self.layer.window else ()
        kernel = self.param(
            "kernel", jax.random.normal, (*window, x.shape[-1], self.units), x.dtype
        )
        result = matmul(scaled_inputs(self.layer, x), kernel.reshape(-1, self.units))
        if self.layer.b_std is None:
            return result
        bias = self.param("bias", jax.random.normal, (self.units,), x.dtype)
        return result + jnp.asarray(self.layer.b_std, x.dtype) * bias


def scaled_inputs(layer: AffineLayer, x: jax.Array) -> jax.Array:
    """What the layer's weights multiply."""
    if layer.window:
        x = patches(x, layer.window.slides(x.shape[1:-1]))
    return x * jnp.asarray(layer.w_std / math.sqrt(x.shape[-1]), x.dtype)
