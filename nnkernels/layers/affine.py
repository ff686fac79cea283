"""Layers with weights: each computes w_std / sqrt(fan_in) * W x + b_std * b."""

from collections.abc import Sequence

import equinox as eqx
import jax

from nnkernels.checks import Scalar, as_scale
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.signal import Signal
from nnkernels.layers.spatial import Padding, Window
from nnkernels.limit.steps import Affine, SharedWindow, Steps, shape_after


class AffineLayer(Layer):
    """The base class of Dense and Conv. `b_std=None` means no bias."""

    w_std: Scalar
    b_std: Scalar | None
    width_factor: float = eqx.field(static=True)
    window: Window | None = eqx.field(static=True)

    def __init__(
        self, window: Window | None, w_std: Scalar, b_std: Scalar | None, width_factor: float
    ):
        self.window = window
        self.w_std = as_scale(w_std, "w_std")
        self.b_std = None if b_std is None else as_scale(b_std, "b_std")
        self.width_factor = as_scale(width_factor, "width_factor", positive=True)

    @property
    def has_weights(self) -> bool:
        return True

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        b_std = 0.0 if self.b_std is None else self.b_std
        steps: Steps = (Affine(self.w_std * self.w_std, b_std * b_std),)
        if self.window:
            steps = (SharedWindow(self.window.slides(signal.shape)), *steps)
        shape = shape_after(steps, signal.shape)
        return steps, Signal(shape, wide=True, gaussian=True, zero_mean=True, independent=True)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return scope.affine(self, x, outputs)


class Dense(AffineLayer):
    """A fully connected layer on the channel axis.

    K' = w_std² K + b_std², and Θ' = w_std² Θ + K'.
    Lee et al. 2018, arXiv:1711.00165; Jacot et al. 2018, arXiv:1806.07572.
    """

    def __init__(
        self, *, w_std: Scalar = 1.0, b_std: Scalar | None = None, width_factor: float = 1
    ):
        super().__init__(None, w_std, b_std, width_factor)


class Conv(AffineLayer):
    """A convolution over as many spatial axes as `window` has entries.

    K'(p, q) = w_std² mean_d K(sp + d, sq + d) + b_std² for stride s, where d runs over the whole
    window, padding included. Θ' is w_std² times the same mean of Θ, plus K'.
    Novak et al. 2019, arXiv:1810.05148; Arora et al. 2019, arXiv:1904.11955.

    `padding` is "SAME", "VALID", "CIRCULAR", or a count of zeros: one number, or a number or a
    (before, after) pair for each axis.
    """

    def __init__(
        self,
        window: Sequence[int],
        *,
        strides: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        w_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        width_factor: float = 1,
    ):
        super().__init__(Window.of(window, strides, padding), w_std, b_std, width_factor)
