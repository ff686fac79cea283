"""Layers that shrink or remove the spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax

from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.signal import Signal
from nnkernels.layers.spatial import Padding, Window
from nnkernels.limit.steps import MeanOverPairs, MeanOverPositions, Pool, Steps, shape_after
from nnkernels.limit.windows import window_mean


class AvgPool(Layer):
    """The mean of each window, padding included. `strides` defaults to the window.

    K'(p, q) = mean_{d, e} K(sp + d, sq + e) for stride s, and Θ likewise.
    Novak et al. 2019, arXiv:1810.05148.
    """

    window: Window = eqx.field(static=True)

    def __init__(
        self,
        window: Sequence[int],
        *,
        strides: int | Sequence[int] | None = None,
        padding: Padding = "VALID",
    ):
        self.window = Window.of(window, window if strides is None else strides, padding)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        steps = (Pool(self.window.slides(signal.shape)),)
        return steps, replace(signal, shape=shape_after(steps, signal.shape))

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        for axis, slide in enumerate(self.window.slides(x.shape[1:-1]), start=1):
            x = window_mean(x, axis, slide)
        return x


class GlobalAvgPool(Layer):
    """The mean over all positions: K' = mean_{p, q} K(p, q), and Θ likewise.

    Novak et al. 2019, arXiv:1810.05148.
    """

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        return (MeanOverPairs(),) if signal.shape else (), replace(signal, shape=())

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return x.mean(range(1, x.ndim - 1))


class Flatten(Layer):
    """Positions become channels: K' = mean_p K(p, p), and Θ likewise.

    Novak et al. 2019, arXiv:1810.05148.
    """

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        # Channels from different positions differ in variance, so they are no one Gaussian.
        gaussian = signal.gaussian and math.prod(signal.shape) == 1
        steps = (MeanOverPositions(),) if signal.shape else ()
        return steps, replace(signal, shape=(), gaussian=gaussian)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return x.reshape(len(x), -1)
