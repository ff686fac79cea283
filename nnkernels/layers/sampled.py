"""MaxPool and BatchNorm, which have no closed form and are integrated by sampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import as_constant, as_count
from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.masks import MaskRecipe, mask_of_one
from nnkernels.layers.normalisation import standardised
from nnkernels.layers.pooling import WindowPool
from nnkernels.layers.signal import ChannelMean, Signal, require_gaussian
from nnkernels.limit.sampling import REPLICATES, Arrays, Sampled, gaussians, with_tangent
from nnkernels.limit.steps import Coupled, Shape, Steps
from nnkernels.limit.windows import Slide, patches

SAMPLES = 2**14


class SampledLayer(Layer):
    """The base class of layers whose kernels are means over `samples` Gaussian channels.

    Their input must be Gaussian. Activations and other such layers next to them are sampled along.
    """

    channelwise = True
    samples: int = eqx.field(static=True)

    @property
    def parts(self) -> tuple[Layer, ...]:
        return (self,)

    def followed_by(self, layer: Layer) -> Layer | None:
        return SampledRun((*self.parts, layer)) if layer.channelwise else None

    def following(self, layer: Layer) -> Layer | None:
        return SampledRun((layer, *self.parts)) if layer.channelwise else None

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        require_gaussian(signal)
        output = signal
        for part in self.parts:
            output = part.moved(output) if isinstance(part, MaxPool) else output
        count = math.ceil(self.samples / REPLICATES)
        rule = _Channels(self, signal.shape, signal.mask, count)
        entries = 2 * math.prod(signal.shape) * count
        batchwise = any(map(_is_batchwise, self.parts))
        step = Coupled(rule, signal.shape, output.shape, entries, batchwise)
        odd = all(getattr(part, "zero_mean", False) for part in self.parts)
        return (step,), replace(
            output, gaussian=False, mean=ChannelMean.ZERO if odd else ChannelMean.OTHER
        )


class SampledRun(SampledLayer):
    """Neighbouring layers that are sampled together."""

    layers: tuple[Layer, ...]

    def __init__(self, layers: tuple[Layer, ...]):
        self.layers = layers
        self.samples = max(layer.samples for layer in layers if isinstance(layer, SampledLayer))

    @property
    def parts(self) -> tuple[Layer, ...]:
        return self.layers

    @property
    def name(self) -> str:
        return " + ".join(layer.name for layer in self.layers)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        for layer in self.layers:
            x = layer.forward(x, scope, None)
            x = scope.masked(x)
        return x


class MaxPool(SampledLayer, WindowPool):
    """The largest real value in each window. `strides` defaults to the window.

    K'(p, q) = E[max_d u(sp + d) max_e v(sq + e)], and Θ' is the mean of Θ between the two winners.
    """

    def __init__(self, window: Sequence[int], *, samples: int = SAMPLES, **pool: Any):
        WindowPool.__init__(self, window, **pool)
        self.samples = as_count(samples, "samples", REPLICATES)

    def reduce(self, x: jax.Array, slides: tuple[Slide, ...], mask: jax.Array | None) -> jax.Array:
        real = jnp.ones((1, *x.shape[1:-1]), bool) if mask is None else mask
        counts = patches(real[..., None], slides)[..., None]
        places = patches(x, slides).reshape(len(x), *counts.shape[1:-1], -1)
        return jnp.where(counts.any(-2), jnp.where(counts, places, -jnp.inf).max(-2), 0)


class BatchNorm(SampledLayer):
    """Mean 0 and variance 1 in each channel, over the batch and its real positions.

    An entry of the limit depends on the whole batch, so only `net.batch_kernels(x)` gives it. There
    are no parameters and no running averages. Yang et al. 2019, arXiv:1902.08129.
    """

    batchwise: ClassVar[bool] = True
    zero_mean: ClassVar[bool] = True
    eps: float = eqx.field(static=True)

    def __init__(self, *, eps: float = 1e-5, samples: int = SAMPLES):
        self.eps = as_constant(eps, "eps")
        self.samples = as_count(samples, "samples", REPLICATES)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return standardised(x, tuple(range(x.ndim - 1)), scope.mask, self.eps)


def _is_batchwise(layer: Layer) -> bool:
    return isinstance(layer, BatchNorm)


class _Channels(Sampled):
    """The layer's finite form, run on channels that are drawn from the limit."""

    layer: SampledLayer
    shape: Shape = eqx.field(static=True)
    recipe: MaskRecipe | None = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def mask(self, extras: Extras, positions: int) -> jax.Array:
        return mask_of_one(self.recipe, extras, positions)

    def features(self, joint: Arrays, masks: jax.Array, key: jax.Array) -> Arrays:
        inputs = len(masks)

        def outputs(draws: jax.Array) -> jax.Array:
            mask = masks.reshape(inputs, *self.shape) if self.recipe else None
            scope = Scope(self.count, draws.dtype, Extras(), mask, wide=True)
            result = self.layer.forward(draws.reshape(inputs, *self.shape, -1), scope, None)
            return result.reshape(inputs, -1, self.count) * self.count**-0.5

        return with_tangent(outputs, [(draws,) for draws in gaussians(joint, key, self.count)])
