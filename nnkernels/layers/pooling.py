"""Layers that shrink or remove the spatial axes."""

import abc
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.masks import Rescale, WindowMask
from nnkernels.layers.scales import scaling
from nnkernels.layers.signal import Signal
from nnkernels.layers.spatial import Padding, Window
from nnkernels.limit.steps import (
    Local,
    MeanOverPairs,
    MeanOverPositions,
    Pool,
    Shape,
    Steps,
)
from nnkernels.limit.windows import Slide, window_mean


class WindowPool(Layer):
    """The base class of layers that reduce each window to one position."""

    window: Window = eqx.field(static=True)

    def __init__(
        self,
        window: Sequence[int],
        *,
        strides: int | Sequence[int] | None = None,
        padding: Padding = "VALID",
    ):
        self.window = Window.of(window, window if strides is None else strides, padding)

    @abc.abstractmethod
    def reduce(self, x: jax.Array, slides: tuple[Slide, ...], mask: jax.Array | None) -> jax.Array:
        """The finite form, given the input's mask."""

    def moved(self, signal: Signal) -> Signal:
        """The signal with the output's shape and mask."""
        slides = self.window.slides(signal.shape)
        return signal.mixed(tuple(slide.outputs for slide in slides), WindowMask.of(slides))

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        slides = self.window.slides(x.shape[1:-1])
        x = self.reduce(x, slides, scope.mask)
        scope.move_mask(WindowMask.of(slides))
        return x


class AvgPool(WindowPool):
    """The mean of each window. `strides` defaults to the window, and `padding` to "VALID".

    K'(p, q) = mean_{d, e} K(sp + d, sq + e) for stride s, and Θ likewise. The padding's zeros count
    unless `count_padding` is false. Masked positions never do. Novak et al. 2019, arXiv:1810.05148.
    """

    count_padding: bool = eqx.field(static=True)

    def __init__(self, window: Sequence[int], *, count_padding: bool = True, **pool: Any):
        super().__init__(window, **pool)
        self.count_padding = count_padding

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        slides = self.window.slides(signal.shape)
        steps: Steps = (Pool(slides),)
        if signal.mask is not None or not self.count_padding:
            steps += (Local(Rescale(_Recount(slides, self.count_padding), signal.mask)),)
        return steps, self.moved(signal)

    def reduce(self, x: jax.Array, slides: tuple[Slide, ...], mask: jax.Array | None) -> jax.Array:
        x = _window_means(x, slides)
        if mask is not None or not self.count_padding:
            x *= _Recount(slides, self.count_padding)(mask)[..., None].astype(x.dtype)
        return x


class SumPool(WindowPool):
    """The sum of each window: AvgPool's kernels, times the square of the window's size."""

    def __init__(self, window: Sequence[int], **pool: Any):
        super().__init__(window, **pool)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        size = float(math.prod(self.window.size))
        return (Pool(self.window.slides(signal.shape)), scaling(size)), self.moved(signal)

    def reduce(self, x: jax.Array, slides: tuple[Slide, ...], mask: jax.Array | None) -> jax.Array:
        return _window_means(x, slides) * math.prod(self.window.size)


class GlobalAvgPool(Layer):
    """The mean over all real positions: K' = mean_{p, q} K(p, q), and Θ likewise.

    Novak et al. 2019, arXiv:1810.05148.
    """

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        recount = (Local(Rescale(self._recount, signal.mask)),) if signal.mask else ()
        return (*recount, *_over_pairs(signal.shape)), signal.mixed(())

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        if scope.mask is not None:
            x *= self._recount(scope.mask)[..., None].astype(x.dtype)
        scope.mask = None
        return x.mean(range(1, x.ndim - 1))

    def _recount(self, mask: jax.Array) -> jax.Array:
        return mask[0].size / jnp.maximum(mask.sum(range(1, mask.ndim), keepdims=True), 1)


class GlobalSumPool(Layer):
    """The sum over all positions: K' = Σ_{p, q} K(p, q), and Θ likewise."""

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        size = float(math.prod(signal.shape))
        return (*_over_pairs(signal.shape), scaling(size)), signal.mixed(())

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        scope.mask = None
        return x.sum(range(1, x.ndim - 1))


class Flatten(Layer):
    """Positions become channels: K' = mean_p K(p, p), and Θ likewise.

    Novak et al. 2019, arXiv:1810.05148.
    """

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if not signal.shape:
            return (), signal
        # Channels from different positions differ in variance, so they are no one Gaussian.
        positions = math.prod(signal.shape)
        gaussian, channels = signal.gaussian and positions == 1, signal.channels * positions
        return (MeanOverPositions(),), replace(
            signal.mixed(()), alike=False, gaussian=gaussian, channels=channels
        )

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        scope.mask = None
        return x.reshape(len(x), -1)


class _Recount(eqx.Module):
    """The factor that turns the mean of a whole window into that of the places that count."""

    slides: tuple[Slide, ...] = eqx.field(static=True)
    count_padding: bool = eqx.field(static=True)

    def __call__(self, mask: jax.Array | None) -> jax.Array:
        real = jnp.ones((1, *(s.size for s in self.slides))) if mask is None else mask.astype(float)
        if self.count_padding:
            share = 1 - _window_means(1 - real, self.slides)
        else:
            share = _window_means(real, self.slides)
        return 1 / jnp.maximum(share, 1 / math.prod(slide.window for slide in self.slides))


def _over_pairs(shape: Shape) -> Steps:
    return (MeanOverPairs(),) if shape else ()


def _window_means(x: jax.Array, slides: tuple[Slide, ...]) -> jax.Array:
    for axis, slide in enumerate(slides, start=1):
        x = window_mean(x, axis, slide)
    return x
