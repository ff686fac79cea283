"""Dense and the convolutions."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from nnkernels.checks import as_count
from nnkernels.inputs import Extras
from nnkernels.layers.affine import WeightedLayer
from nnkernels.layers.positions import LinearMap
from nnkernels.layers.signal import Signal
from nnkernels.limit.steps import Shape, Steps
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.mask_rules import Centres, Untouched, WithMaskRule
from nnkernels.nt.stax.requirements import Bool, Diagonal
from nnkernels.nt.stax.triples import Triple
from nnkernels.nt.stax.wrapping import Wrapped, scalings_of

SPATIAL_LETTERS = "ABDEFGHJKLM"


class Padding(enum.Enum):
    CIRCULAR = "CIRCULAR"
    SAME = "SAME"
    VALID = "VALID"


@dataclasses.dataclass(frozen=True)
class _Weighted:
    """What Dense and Conv share. In the standard parameterisation, `s` widens the two sides."""

    units: int
    w_std: Any
    b_std: Any
    parameterisation: str
    s: tuple[int, int]

    @property
    def widening(self) -> tuple[int, int]:
        return self.s if self.parameterisation.lower() == "standard" else (1, 1)

    @property
    def channels(self) -> int:
        return as_count(self.units, "The number of channels") * self.widening[1]

    def layer(self, kind: Any, unit: int = 1, **window: Any) -> WeightedLayer:
        return kind(
            **window,
            w_std=self.w_std * self.widening[0] ** 0.5,
            b_std=self.b_std,
            width_factor=self.channels / unit,
            parameterisation=self.parameterisation.lower(),
        )

    def scaled(self, layer: WeightedLayer) -> nk.Layer:
        before = self.widening[0]
        return layer if before == 1 else nk.Sequential(nk.Scale(before**-0.5), layer)

    def draw(self, rng: Any, fan_in: int, *shapes: Shape) -> tuple[Any, Any]:
        own = scalings_of(self.layer(nk.Dense).scales, fan_in)
        kernel, bias = (
            own[part].start * jax.random.normal(key, shape) if part in own else None
            for part, key, shape in zip(
                ("kernel", "bias"), jax.random.split(rng), shapes, strict=True
            )
        )
        return kernel, bias


def Dense(
    out_dim: int,
    W_std: Any = 1.0,
    b_std: Any = None,
    batch_axis: int = 0,
    channel_axis: int = -1,
    parameterization: str = "ntk",
    s: tuple[int, int] = (1, 1),
) -> Triple:
    """`nk.Dense`."""
    own = _Weighted(out_dim, W_std, b_std, parameterization, s)
    axes = Axes(batch_axis, channel_axis)
    own.layer(nk.Dense)  # refuses bad arguments at once

    def draw(rng: Any, shape: Shape) -> Any:
        bias = axes.restored_shape((*[1] * len(shape[1:]), own.channels))
        return own.draw(rng, shape[-1], (shape[-1], own.channels), bias)

    init_fn, apply_fn, kernel_fn = Wrapped(
        lambda shape, unit: own.scaled(own.layer(nk.Dense, unit)),
        axes,
        draw=draw,
        arrange=lambda params, shape: {"Dense": params},
    ).triple("Dense", diagonal_spatial=Diagonal())

    def init_any(rng: Any, input_shape: Shape) -> Any:
        if len(input_shape) != 1:
            return init_fn(rng, input_shape)
        shape, (kernel, bias) = init_fn(rng, (1, *input_shape))
        return shape[1:], (kernel, None if bias is None else bias[0])

    def apply_any(params: Any, inputs: Any, **options: Any) -> Any:
        """A single example, as under `vmap`, gets the axes of the bias."""
        if getattr(inputs, "ndim", None) != 1:
            return apply_fn(params, inputs, **options)
        outputs = apply_fn(params, inputs[None], **options)
        return outputs if np.ndim(params[1]) > 1 else outputs[0]

    return init_any, apply_any, kernel_fn


def _convolution(kind: Any) -> Any:
    is_local = kind is nk.ConvLocal

    def layer(
        out_chan: int,
        filter_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: str = "VALID",
        W_std: Any = 1.0,
        b_std: Any = None,
        dimension_numbers: tuple[str, str, str] | None = None,
        parameterization: str = "ntk",
        s: tuple[int, int] = (1, 1),
    ) -> Triple:
        own = _Weighted(out_chan, W_std, b_std, parameterization, s)
        usual = SPATIAL_LETTERS[: len(filter_shape)]
        lhs, rhs, out = dimension_numbers or (f"N{usual}C", f"{usual}IO", f"N{usual}C")
        inner, kernel, outer = (
            _without(spec, "NC" if spec != rhs else "IO") for spec in (lhs, rhs, out)
        )
        sizes = dict(zip(kernel, filter_shape, strict=True))
        steps = dict(zip(kernel, strides or [1] * len(kernel), strict=True))
        window: dict[str, Any] = {
            "window": [sizes[axis] for axis in inner],
            "strides": [steps[axis] for axis in inner],
            "padding": Padding(padding).name,
        }
        plain: Any = own.layer(kind, **window)

        def native(shape: Shape, unit: int) -> nk.Layer:
            layer = own.scaled(own.layer(kind, unit, **window))
            if kind is nk.ConvTranspose:
                layer = WithMaskRule(layer, Untouched(plain.window))
            elif window["padding"] == "VALID" or max(steps.values()) > 1:
                layer = WithMaskRule(layer, Centres(plain.window))
            order = tuple(map(inner.index, outer))
            return layer if inner == outer else nk.Sequential(layer, _Transposed(order))

        def draw(rng: Any, shape: Shape) -> Any:
            fan_in, extents = shape[-1] * math.prod(filter_shape), sizes | {"I": shape[-1]}
            places = dict(zip(inner, plain.rule(Signal(shape[1:-1]))[1].shape, strict=True))
            extents = (places | {"I": fan_in} if is_local else extents) | {"O": own.channels}
            bias = (places if is_local else {}) | {"C": own.channels}
            return own.draw(
                rng, fan_in, tuple(extents[a] for a in rhs), tuple(bias.get(a, 1) for a in out)
            )

        def arrange(params: Any, shape: Shape) -> Any:
            weights, bias = params
            weights = jnp.einsum(f"{rhs}->{inner}IO", weights)
            if is_local:  # its axis I runs over the channels, and within each over the window
                weights = weights.reshape(-1, shape[-1], *filter_shape, own.channels)
                weights = jnp.einsum(f"pI{kernel}O->p{inner}IO", weights)
            bias = None if bias is None else jnp.einsum(f"{out}->N{inner}C", bias)
            return {kind.__name__: (weights, bias)}

        axes, out_axes = (Axes(spec.index("N"), spec.index("C")) for spec in (lhs, out))
        diagonal = Diagonal(output=Bool.MAYBE if is_local else Bool.NO)
        wrapped = Wrapped(native, axes, out_axes, draw, arrange)
        return wrapped.triple(kind.__name__, diagonal_spatial=diagonal)

    layer.__name__ = layer.__qualname__ = kind.__name__
    layer.__doc__ = f"`nk.{kind.__name__}`."
    return layer


Conv, ConvLocal, ConvTranspose = map(_convolution, (nk.Conv, nk.ConvLocal, nk.ConvTranspose))


def _without(spec: str, letters: str) -> str:
    return "".join(letter for letter in spec if letter not in letters)


@dataclasses.dataclass(frozen=True)
class _Permutation:
    order: tuple[int, ...]

    def __call__(self, mask: jax.Array) -> jax.Array:
        return mask.transpose(0, *(axis + 1 for axis in self.order))


class _Transposed(LinearMap):
    order: tuple[int, ...] = eqx.field(static=True)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        shape = tuple(signal.shape[axis] for axis in self.order)
        return self._step(signal, shape), signal.mixed(shape, _Permutation(self.order))

    def forward(self, x: jax.Array, scope: Any, outputs: int | None) -> jax.Array:
        scope.move_mask(_Permutation(self.order))
        return super().forward(x, scope, outputs)

    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        return x.transpose(*self.order, len(self.order))
