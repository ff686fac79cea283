"""Pools, Flatten, and the layers that rescale."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.example_libraries import stax as plain

import nnkernels as nk
from nnkernels.checks import as_choice
from nnkernels.layers.normalisation import standardised
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape
from nnkernels.nt.arguments import as_axes
from nnkernels.nt.stax.affine import Padding
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.mask_rules import Centres, WithMaskRule
from nnkernels.nt.stax.masks import same_mask, with_masks
from nnkernels.nt.stax.requirements import Bool, Diagonal
from nnkernels.nt.stax.streams import Call, Stream
from nnkernels.nt.stax.triples import Triple, triple
from nnkernels.nt.stax.wrapping import Wrapped, direct

POOLED, GONE = Diagonal(Bool.MAYBE), Diagonal(Bool.MAYBE, Bool.YES)


def AvgPool(
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    normalize_edges: bool = False,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """`nk.AvgPool`. Here the strides default to 1."""
    window = {"strides": strides or 1, "padding": Padding(padding).name}
    layer = nk.AvgPool(window_shape, count_padding=not normalize_edges, **window)
    return _fixed(
        WithMaskRule(layer, Centres(layer.window)), Axes(batch_axis, channel_axis), POOLED
    )


def SumPool(
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str = "VALID",
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    layer = nk.SumPool(window_shape, strides=strides or 1, padding=Padding(padding).name)
    return _fixed(
        WithMaskRule(layer, Centres(layer.window)), Axes(batch_axis, channel_axis), POOLED
    )


def GlobalAvgPool(batch_axis: int = 0, channel_axis: int = -1) -> Triple:
    return _fixed(nk.GlobalAvgPool(), Axes(batch_axis, channel_axis), GONE)


def GlobalSumPool(batch_axis: int = 0, channel_axis: int = -1) -> Triple:
    return _fixed(nk.GlobalSumPool(), Axes(batch_axis, channel_axis), GONE)


def _fixed(layer: nk.Layer, axes: Axes, diagonal: Diagonal) -> Triple:
    return Wrapped(lambda shape, unit: layer, axes).triple(layer.name, diagonal_spatial=diagonal)


def Flatten(batch_axis: int = 0, batch_axis_out: int = 0) -> Triple:
    place = as_choice(batch_axis_out, "batch_axis_out", (0, 1, -1, -2)) % 2
    axes = Axes(place, 1 - place)

    def flatten(x: Any) -> Any:
        x = jnp.moveaxis(x, batch_axis, 0)
        return axes.restored(x.reshape(len(x), -1))

    def translate(stream: Stream, call: Call, shape: Shape) -> Stream:
        stream.require(Axes(batch_axis, stream.axes.channel), "Flatten")
        return stream.then(nk.Flatten(), shape, axes)

    return direct(
        "Flatten",
        flatten,
        lambda mask, shape: flatten(jnp.broadcast_to(mask, shape)),
        translate,
        batch_axis=batch_axis,
        channel_axis=None,
        diagonal_spatial=Diagonal(output=Bool.YES),
    )


def LayerNorm(
    axis: int | Sequence[int] = -1, eps: float = 1e-12, batch_axis: int = 0, channel_axis: int = -1
) -> Triple:
    """`nk.LayerNorm` or, if `axis` names the examples, that inside `nk.AcrossExamples`."""
    axes = Axes(batch_axis, channel_axis)

    def apply_fn(params: Any, inputs: Any, mask: Any, **_: Any) -> Any:
        # The native function takes a mask without a last axis.
        real = None if mask is None else ~jnp.broadcast_to(mask, inputs.shape)
        return standardised(inputs[..., None], as_axes(axis, inputs.ndim), real, eps)[..., 0]

    def translate(stream: Stream, call: Call) -> Stream:
        stream.require(axes, "LayerNorm")
        order = axes.order(len(stream.shape))
        own = [order.index(index) for index in as_axes(axis, len(order))]
        if len(order) - 1 not in own:
            raise ArchitectureError("LayerNorm has a limit only if `axis` names the channels.")
        if 0 not in own:
            return stream.then(nk.LayerNorm(own, eps=eps), stream.shape)
        return stream.then(
            nk.AcrossExamples(nk.LayerNorm([a + 1 for a in own], eps=eps)), stream.shape
        )

    return triple(
        "LayerNorm",
        lambda rng, input_shape: (input_shape, ()),
        with_masks(apply_fn, same_mask),
        translate,
        batch_axis=batch_axis,
        channel_axis=channel_axis,
    )


def Dropout(rate: float, mode: str = "train") -> Triple:
    """`nk.Dropout`. `rate` is the probability of keeping a unit."""
    trains, layer = as_choice(mode, "mode", ("train", "test")) == "train", nk.Dropout(rate)
    init_fn, apply_fn = plain.Dropout(rate, mode)
    return triple(
        "Dropout",
        init_fn,
        with_masks(apply_fn, same_mask),
        lambda stream, call: stream.then(layer, stream.shape) if trains else stream,
    )
