"""Where neural-tangents moves a mask otherwise than the native layer, the drop-in follows it."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.masks import MaskMap, MaskRecipe
from nnkernels.layers.positions import LinearMap
from nnkernels.layers.signal import Signal
from nnkernels.layers.spatial import Window
from nnkernels.limit.steps import Steps


class WithMaskRule(Layer):
    """`inner` takes the padding for zeros, and `moved` gives its output's real positions."""

    inner: Layer
    moved: MaskMap = eqx.field(static=True)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def has_weights(self) -> bool:
        return self.inner.has_weights

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        steps, end = self.inner.rule(dataclasses.replace(signal, mask=None))
        if signal.mask is None or not end.shape:
            return steps, end
        return steps, dataclasses.replace(end, mask=MaskRecipe((*signal.mask.maps, self.moved)))

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        mask, scope.mask = scope.mask, None
        x = self.inner.forward(x, scope, outputs)
        scope.mask = None if mask is None or x.ndim == 2 else self.moved(mask)
        return x


@dataclasses.dataclass(frozen=True)
class Centres:
    """An output is real if its window's centre is."""

    window: Window

    def __call__(self, real: jax.Array) -> jax.Array:
        for axis, slide in enumerate(self.window.slides(real.shape[1:]), start=1):
            first = (slide.window - 1) // 2 - slide.before
            real = jnp.take(
                real, first + slide.stride * np.arange(slide.outputs), axis, mode="clip"
            )
        return real


@dataclasses.dataclass(frozen=True)
class Untouched:
    """An output of a transposed convolution is real if no padding reaches it."""

    window: Window

    def __call__(self, real: jax.Array) -> jax.Array:
        size, strides = self.window.size, self.window.strides
        padding = "VALID" if self.window.padding == "VALID" else "SAME"
        padded, ones = jnp.float32(~real[..., None]), jnp.ones((*size, 1, 1), jnp.float32)
        return jax.lax.conv_transpose(padded, ones, strides, padding)[..., 0] == 0


@dataclasses.dataclass(frozen=True)
class Reached:
    """An output is real if any real input reaches it."""

    layer: LinearMap

    def __call__(self, real: jax.Array) -> jax.Array:
        reach = jax.vmap(lambda x: self.layer.map(x, Extras()))(jnp.float32(real[..., None]))
        return reach[..., 0] != 0
