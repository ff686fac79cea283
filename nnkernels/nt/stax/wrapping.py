"""A native layer as a stax layer: its finite form runs on stax's parameters."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.finite.parameterisations import Role, Scaling, scalings
from nnkernels.finite.weights import ScaledWeights
from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.scales import Scales
from nnkernels.layers.signal import Signal
from nnkernels.limit.steps import Shape
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.masks import from_real, packed, real_examples, real_positions, unpacked
from nnkernels.nt.stax.streams import Call, Stream
from nnkernels.nt.stax.triples import Triple, triple

UNKNOWN = 1_000_003  # stands for a batch of size -1: a prime, which no other axis will equal


@dataclasses.dataclass
class GivenScope(Scope):
    """For each kind of weights, `given` holds a kernel and a bias, or else the whole map."""

    given: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def weights(
        self,
        kind: str,
        scales: Scales,
        fan_in: tuple[int, ...],
        units: int,
        places: int | None = None,
        **_: Any,
    ) -> Any:
        if callable(given := self.given[kind]):
            return given
        own, leading = scalings_of(scales, math.prod(fan_in)), (places,) if places else ()
        values = {"kernel": given[0].reshape(*leading, math.prod(fan_in), -1)}
        if "bias" in own:
            values["bias"] = given[1].reshape(*leading, -1)
        return ScaledWeights(kind, values, own, None, True)


def scalings_of(scales: Scales, fan_in: int) -> dict[str, Scaling]:
    return scalings(scales, Role(fan_in, wide=False, readout=False), 1, None)


def no_parameters(rng: Any, shape: Shape) -> tuple[()]:
    return ()


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """Each function takes shapes in the native order of axes.

    Attributes:
        native: gives the layer, for an input's shape and the channels at a width factor of 1.
        draw: gives stax's parameters, for a key and the input's shape.
        arrange: gives `GivenScope.given`, for those parameters and the input's shape.
    """

    native: Callable[[Shape, int], Layer]
    axes: Axes
    out_axes: Axes | None = None
    draw: Callable[[Any, Shape], Any] = no_parameters
    arrange: Callable[[Any, Shape], Mapping[str, Any]] = lambda params, shape: {}
    forward: Callable[[Layer, Any, Scope], Any] = lambda layer, x, scope: layer.forward(
        x, scope, None
    )

    def triple(self, name: str, **needs: Any) -> Triple:
        axes = {"batch_axis": self.axes.batch, "channel_axis": self.axes.channel}

        def translate(stream: Stream, call: Call) -> Stream:
            stream.require(self.axes, name)
            layer = self.native(self.axes.native_shape(stream.shape), call.unit)
            return stream.then(layer, *self._output(stream.shape))

        return triple(name, self.init, self.apply, translate, **axes | needs)

    def init(self, rng: Any, input_shape: Shape) -> tuple[Shape, Any]:
        return self._output(input_shape)[0], self.draw(rng, self.axes.native_shape(input_shape))

    def apply(
        self, params: Any, inputs: Any, *, mask_constant: Any = None, pattern: Any = None, **_: Any
    ) -> Any:
        values, mask = unpacked(inputs, mask_constant)
        x = self.axes.native(jnp.asarray(values, jnp.result_type(values, float)))
        real = real_positions(mask, values.shape, self.axes)
        out_axes = self._output(values.shape)[1]
        scope = GivenScope(1, x.dtype, Extras(real, pattern), real, wide=True)
        scope.given = self.arrange(params, x.shape)
        y = self.forward(self.native(x.shape, 1), x, scope)
        if real is not None and y.ndim == 2:  # a native pool ends the mask
            scope.mask = real_examples(real)
        return packed(out_axes.restored(scope.masked(y)), from_real(scope.mask, out_axes))

    def _output(self, input_shape: Shape) -> tuple[Shape, Axes]:
        n, *spatial, channels = shape = self.axes.native_shape(input_shape)
        _, end = self.native(shape, 1).rule(Signal(tuple(spatial)).after_weights(channels))
        axes = self.out_axes or self.axes
        if not end.shape:
            batch, channel = axes.within(len(shape))
            axes = Axes(0, 1) if batch < channel else Axes(1, 0)
        return axes.restored_shape((n, *end.shape, round(end.channels))), axes


def direct(
    name: str,
    fn: Callable[[Any], Any],
    move_mask: Callable[[Any, Shape], Any],
    translate: Callable[[Stream, Call, Shape], Stream],
    **needs: Any,
) -> Triple:
    """A layer without parameters that is one JAX call. `translate` also gets its output's shape."""

    def shape_after(shape: Shape) -> Shape:
        known = jax.ShapeDtypeStruct([UNKNOWN if n < 0 else n for n in shape], jnp.float32)
        return tuple(-1 if n == UNKNOWN else n for n in jax.eval_shape(fn, known).shape)

    def apply_fn(params: Any, inputs: Any, *, mask_constant: Any = None, **_: Any) -> Any:
        values, mask = unpacked(inputs, mask_constant)
        return packed(fn(values), None if mask is None else move_mask(mask, values.shape))

    def checked(stream: Stream, call: Call) -> Stream:
        if needs.get("channel_axis") is not None:
            stream.require(Axes(needs["batch_axis"], needs["channel_axis"]), name)
        return translate(stream, call, shape_after(stream.shape))

    return triple(name, lambda rng, shape: (shape_after(shape), ()), apply_fn, checked, **needs)
