"""Layers with weights: each computes w_std / sqrt(fan_in) * W x + b_std * b."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax

from nnkernels.checks import Scalar, as_choice, as_constant, as_count, as_scale, as_tokens
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.masks import WindowMask
from nnkernels.layers.scales import Scales
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.layers.spatial import Padding, Window
from nnkernels.limit.steps import Decorrelate, SharedWindow, Steps, shape_after
from nnkernels.limit.windows import patches


class WeightedLayer(Layer):
    """The base class of layers with weights. `b_std=None` means no bias."""

    w_std: Scalar
    b_std: Scalar | None
    width_factor: float = eqx.field(static=True)
    standard: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        w_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        width_factor: float = 1,
        parameterisation: str = "ntk",
    ):
        self.w_std = as_scale(w_std, "w_std")
        self.b_std = None if b_std is None else as_scale(b_std, "b_std")
        self.width_factor = as_constant(width_factor, "width_factor")
        self.standard = (
            as_choice(parameterisation, "parameterisation", ("ntk", "standard")) != "ntk"
        )

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def scales(self) -> Scales:
        return Scales(self.w_std, self.b_std, self.standard)

    def _affine_rule(self, signal: Signal, window: int = 1) -> tuple[Steps, Signal]:
        step = self.scales.step(signal.learning_rate, signal.channels * window)
        return (step,), signal.after_weights(self.width_factor)

    def _affine(
        self,
        x: jax.Array,
        scope: Scope,
        outputs: int | None,
        fan_in: tuple[int, ...],
        places: int | None = None,
    ) -> jax.Array:
        units = outputs or scope.units(self.width_factor)
        kind, readout = type(self).__name__, outputs is not None
        weights = scope.weights(kind, self.scales, fan_in, units, places, readout=readout)
        scope.wide = True
        return weights(x)


class Dense(WeightedLayer):
    """A fully connected layer on the channel axis.

    K' = w_std² K + b_std², and Θ' = w_std² Θ + K'. In the "standard" parameterisation the last term
    is N K + 1, where N is the fan-in at width 1 and the 1 is for a bias.
    Lee et al. 2018, arXiv:1711.00165; Jacot et al. 2018, arXiv:1806.07572.
    """

    def __init__(
        self,
        *,
        w_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        width_factor: float = 1,
        parameterisation: str = "ntk",
    ):
        super().__init__(
            w_std=w_std, b_std=b_std, width_factor=width_factor, parameterisation=parameterisation
        )

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        return self._affine_rule(signal)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return self._affine(x, scope, outputs, x.shape[-1:])


class Conv(WeightedLayer):
    """A convolution over as many spatial axes as `window` has entries. It takes Dense's arguments.

    K'(p, q) = w_std² mean_d K(sp + d, sq + d) + b_std² for stride s, where d runs over the whole
    window, padding included. Θ' is w_std² times the same mean of Θ, plus K'.
    Novak et al. 2019, arXiv:1810.05148; Arora et al. 2019, arXiv:1904.11955.

    `padding` is "SAME", "VALID", "CIRCULAR", or a count of zeros: one number, or a number or a
    (before, after) pair for each axis.
    """

    window: Window = eqx.field(static=True)

    def __init__(
        self,
        window: Sequence[int],
        *,
        strides: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        **dense: Any,
    ):
        super().__init__(**dense)
        self.window = Window.of(window, strides, padding)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        slides = self.window.slides(signal.shape)
        window = (SharedWindow(slides),)
        signal = signal.mixed(shape_after(window, signal.shape), WindowMask.of(slides))
        steps, signal = self._affine_rule(signal, math.prod(self.window.size))
        return (*window, *steps), signal

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        slides = self.window.slides(x.shape[1:-1])
        scope.move_mask(WindowMask.of(slides))
        return self._affine(patches(x, slides), scope, outputs, (*self.window.size, x.shape[-1]))


class ConvLocal(Conv):
    """A convolution whose positions share no parameters: Conv's kernels for p = q, and otherwise 0.

    Novak et al. 2019, arXiv:1810.05148.
    """

    def __init__(self, window: Sequence[int], **conv: Any):
        super().__init__(window, **conv)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        steps, signal = super().rule(signal)
        return (*steps, Decorrelate()), signal

    def _affine(
        self,
        x: jax.Array,
        scope: Scope,
        outputs: int | None,
        fan_in: tuple[int, ...],
        places: int | None = None,
    ) -> jax.Array:
        rows = x.reshape(len(x), -1, x.shape[-1])
        return (
            super()._affine(rows, scope, outputs, fan_in, rows.shape[1]).reshape(*x.shape[:-1], -1)
        )


class ConvTranspose(Conv):
    """A Conv of stride 1, on the input with `strides` - 1 zeros between its positions.

    "SAME" and "CIRCULAR" multiply each axis by its stride. "VALID" keeps every output that the
    input reaches. Dumoulin and Visin 2016, arXiv:1603.07285.
    """

    def __init__(self, window: Sequence[int], **conv: Any):
        super().__init__(window, **conv)
        if not isinstance(self.window.padding, str):
            raise ValueError("ConvTranspose takes the padding SAME, VALID or CIRCULAR.")

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        spreading, slides, sources = self.window.transposed(signal.shape)
        steps, signal = self._affine_rule(
            signal.mixed(sources.shape, sources), math.prod(self.window.size)
        )
        return (*spreading.steps(), SharedWindow(slides), *steps), signal

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        spreading, slides, sources = self.window.transposed(x.shape[1:-1])
        scope.move_mask(sources)
        spread = patches(spreading(x), slides)
        return self._affine(spread, scope, outputs, (*self.window.size, x.shape[-1]))


class Embed(WeightedLayer):
    """A random vector for each of `vocabulary` token ids. Inputs are integers, without channels.

    K' = Θ' = w_std² where two tokens are equal, and 0 elsewhere.
    """

    reads_tokens: ClassVar[bool] = True
    vocabulary: int = eqx.field(static=True)

    def __init__(self, vocabulary: int, *, w_std: Scalar = 1.0, width_factor: float = 1):
        super().__init__(w_std=w_std, width_factor=width_factor)
        self.vocabulary = as_count(vocabulary, "vocabulary")

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if not signal.vocabulary:
            raise ArchitectureError("it reads token ids, so it must come first.")
        return self._affine_rule(signal)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        ones = jax.nn.one_hot(as_tokens(x, self.vocabulary), self.vocabulary, dtype=scope.dtype)
        return self._affine(ones * self.vocabulary**0.5, scope, outputs, (self.vocabulary,))
