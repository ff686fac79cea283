"""LayerNorm and Dropout, which rescale a signal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Scalar, as_constant, as_scale, error_if
from nnkernels.inputs import Extras
from nnkernels.layers.activations.base import ActivationLayer, Pair
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.masks import MaskRecipe, remask
from nnkernels.layers.signal import ArchitectureError, ChannelMean, Signal
from nnkernels.limit.covariances import Tile
from nnkernels.limit.steps import Local, Pointwise, Steps


class LayerNorm(Layer):
    """Mean 0 and variance 1 over the channels, and over any spatial axes in `axis` too.

    K'(p, q) = (K(p, q) - m(p) m'(q)) / sqrt(v(p) v'(q)), for each input's mean m and variance v +
    eps. Θ is scaled alike. It has no parameters. Ba et al. 2016, arXiv:1607.06450.
    """

    axis: tuple[int, ...] = eqx.field(static=True)
    eps: float = eqx.field(static=True)

    def __init__(self, axis: int | Sequence[int] = -1, *, eps: float = 1e-12):
        self.axis = tuple(np.ravel(axis).tolist())
        self.eps = as_constant(eps, "eps")

    def following(self, layer: Layer) -> Layer | None:
        if isinstance(layer, ActivationLayer) and not layer.zero_mean:
            return NormalisedActivation(layer, self)
        return None

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        spatial = self.spatial_axes(len(signal.shape) + 2)
        if signal.mean is ChannelMean.OTHER or (spatial and signal.mean is not ChannelMean.ZERO):
            raise ArchitectureError(
                "its input's mean is not known here. Put it directly after a Dense or Conv or, if "
                "it normalises the channels alone, after an activation."
            )
        rule = _Normalise(spatial, self.eps, signal.mean is ChannelMean.INPUT, signal.mask)
        return (Local(rule),), replace(signal, mean=ChannelMean.ZERO)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        axes = (*self.spatial_axes(x.ndim), x.ndim - 1)
        return standardised(x, axes, scope.mask, self.eps)

    def spatial_axes(self, ndim: int) -> tuple[int, ...]:
        axes = {axis % ndim for axis in self.axis}
        if ndim - 1 not in axes or 0 in axes or not all(-ndim <= a < ndim for a in self.axis):
            raise ArchitectureError(
                f"axis={self.axis} must name the channels, -1, and may name spatial axes; its "
                f"input has {ndim} axes. For the examples' axis, use BatchNorm or AcrossExamples."
            )
        return tuple(sorted(axes - {ndim - 1}))


def standardised(
    x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None, eps: float
) -> jax.Array:
    real = None if mask is None else mask[..., None]
    centred = x - _mean(x, axes, real)
    return centred * jax.lax.rsqrt(_mean(centred**2, axes, real) + eps)


def _mean(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return x.mean(axes, keepdims=True)
    count = jnp.broadcast_to(mask, x.shape).sum(axes, keepdims=True).astype(x.dtype)
    return jnp.where(mask, x, 0).sum(axes, keepdims=True) / jnp.maximum(count, 1)


class _Normalise(eqx.Module):
    spatial_axes: tuple[int, ...] = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    has_input_mean: bool = eqx.field(static=True)
    mask: MaskRecipe | None = eqx.field(static=True)

    def statistics(self, var: jax.Array, extras: Extras) -> Pair:
        mean = extras.channel_mean if self.has_input_mean else jnp.zeros_like(var)
        mask = None if self.mask is None else self.mask(extras.mask)
        var = _mean(var - mean**2, self.spatial_axes, mask)
        constant = var <= 16 * jnp.finfo(var.dtype).eps * mean**2  # all that is left is rounding
        return mean, jnp.where(constant, 0, jax.lax.rsqrt(jnp.where(constant, 1, var) + self.eps))

    def apply(self, tile: Tile, first: Pair, second: Pair, same_input: Any) -> Tile:
        nngp, *ntk = tile.kernels
        nngp = nngp - first[0] * second[0] if self.has_input_mean else nngp
        return Tile(tuple(kernel * first[1] * second[1] for kernel in (nngp, *ntk)), tile.layout)


class NormalisedActivation(Layer):
    """An activation and the LayerNorm behind it. The product of two means is E[φφ] at c = 0."""

    activation: ActivationLayer
    norm: LayerNorm

    @property
    def name(self) -> str:
        return f"{self.activation.name} + {self.norm.name}"

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        _, signal = self.activation.rule(signal)
        if not self.norm.spatial_axes(len(signal.shape) + 2):
            signal = replace(signal, mean=ChannelMean.ZERO)
        steps, signal = self.norm.rule(signal)
        return (Pointwise(self), *remask(signal.mask), *steps), signal

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return self.norm.forward(self.activation.forward(x, scope, None), scope, None)

    def statistics(self, var: jax.Array) -> Any:
        return self.activation.statistics(var)

    def dual(self, cov: jax.Array, first: Any, second: Any) -> Pair:
        product, slope = self.activation.dual(cov, first, second)
        return product - self.activation.dual(jnp.zeros_like(cov), first, second)[0], slope


class Dropout(Layer):
    """Keeps each unit with probability `keep`, and divides it by that.

    Both kernels are divided by `keep` where a position of an input meets itself. Each row has a
    mask of its own, so that happens only on the diagonal of `x2=None`. Schoenholz et al. 2017,
    arXiv:1611.01232.
    """

    marks_own_input: ClassVar[bool] = True
    keep: Scalar

    def __init__(self, keep: Scalar):
        keep = as_scale(keep, "keep", positive=True)
        self.keep = error_if(keep, keep > 1, "keep is a probability, so at most 1.")

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if not signal.wide:
            raise ArchitectureError(
                "its noise on the input's few channels does not average out. Put a Dense or Conv "
                "first."
            )
        return (Local(self),), replace(signal, gaussian=False)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        if scope.keys is None:
            return x
        scope.keys, keys = jax.vmap(jax.random.split, out_axes=1)(scope.keys)
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, self.keep, x.shape[1:]))(keys)
        return jnp.where(kept, x / jnp.asarray(self.keep, x.dtype), 0)

    def statistics(self, var: jax.Array, extras: Extras) -> None:
        return None

    def apply(self, tile: Tile, first: None, second: None, same_input: Any) -> Tile:
        if same_input is False:
            return tile
        itself = same_input & tile.layout.same_position()
        return tile.map(lambda kernel: jnp.where(itself, kernel / self.keep, kernel), tile.layout)
