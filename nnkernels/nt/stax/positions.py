"""Fixed linear maps of the positions, and sums over a graph's edges."""

import enum
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from nnkernels.checks import error_if
from nnkernels.inputs import Extras
from nnkernels.layers.positions import LinearMap
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.limit.steps import Shape, Steps
from nnkernels.nt.arguments import as_axes
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.mask_rules import Reached, WithMaskRule
from nnkernels.nt.stax.requirements import ALL_PAIRS, Diagonal
from nnkernels.nt.stax.streams import Call, Stream
from nnkernels.nt.stax.triples import Triple
from nnkernels.nt.stax.wrapping import Wrapped, direct

Slice = np.s_
WHOLE = slice(None)


def Index(idx: Any, batch_axis: int = 0, channel_axis: int = -1) -> Triple:
    """`nk.Slice`. Write `idx` as `stax.Slice[:, 0, 1:-1]`."""

    def translate(stream: Stream, call: Call, shape: Shape) -> Stream:
        index = _for_each_axis(idx, len(stream.shape))
        rows, *spatial, channels = (index[axis] for axis in stream.axes.order(len(index)))
        if channels != WHOLE or not isinstance(rows, slice):
            raise ArchitectureError("Index must keep all channels, and the axis of examples.")
        kept = [axis for axis, entry in enumerate(index) if isinstance(entry, slice)]
        stream = stream.then(nk.Slice(tuple(spatial)), shape, Axes(*map(kept.index, stream.axes)))
        if rows == WHOLE:
            return stream
        whole = call.kernel(stream)
        part = whole.slice(rows, rows)
        return call.stream(part.replace(cov2=None, mask2=None) if whole.cov2 is None else part)

    def move_mask(mask: Any, shape: Shape) -> Any:
        return _at_each_position(mask, shape, channel_axis)[idx]

    axes = {"batch_axis": batch_axis, "channel_axis": channel_axis}
    return direct("Index", lambda x: x[idx], move_mask, translate, **axes)


def _for_each_axis(idx: Any, ndim: int) -> list[Any]:
    entries = list(idx) if isinstance(idx, tuple) else [idx]
    if not all(entry is ... or isinstance(entry, slice | int | np.integer) for entry in entries):
        raise ArchitectureError(f"Index takes whole numbers, slices and ..., not {idx!r}.")
    entries += [] if ... in entries else [...]
    gap = entries.index(...)
    return [*entries[:gap], *[WHOLE] * (ndim + 1 - len(entries)), *entries[gap + 1 :]]


def _at_each_position(mask: Any, shape: Shape, channel_axis: int) -> Any:
    sizes = list(shape)
    sizes[channel_axis] = mask.shape[channel_axis]
    return jnp.broadcast_to(mask, sizes)


def ImageResize(
    shape: Sequence[int],
    method: Any,
    antialias: bool = True,
    precision: Any = jax.lax.Precision.HIGHEST,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """`nk.ImageResize`. `shape` has an entry for every axis, where -1 keeps it."""
    method = jax.image.ResizeMethod.from_string(method) if isinstance(method, str) else method
    rows, *spatial, channels = Axes(batch_axis, channel_axis).native_shape(tuple(shape))

    def resize(x: Any) -> Any:
        sizes = [old if new == -1 else new for old, new in zip(x.shape, shape, strict=True)]
        return jax.image.resize(x, sizes, method, antialias, precision)

    def translate(stream: Stream, call: Call, after: Shape) -> Stream:
        if channels != -1:
            raise ArchitectureError("ImageResize must have -1 for the channels.")
        sizes = spatial if rows == -1 else [rows, *spatial]
        layer = nk.ImageResize(sizes, method.name.lower(), antialias=antialias)
        return stream.then(_placed(layer, layer, across=rows != -1), after)

    return direct(
        "ImageResize",
        resize,
        lambda mask, before: resize(1.0 - _at_each_position(mask, before, channel_axis)) == 0,
        translate,
        batch_axis=batch_axis,
        channel_axis=channel_axis,
        diagonal_batch=rows == -1,
        diagonal_spatial=Diagonal() if set(spatial) <= {-1} else ALL_PAIRS,
    )


def _placed(layer: LinearMap, reach: LinearMap, across: bool) -> nk.Layer:
    return nk.AcrossExamples(layer) if across else WithMaskRule(layer, Reached(reach))


def DotGeneral(
    *,
    lhs: Any = None,
    rhs: Any = None,
    dimension_numbers: Any = (((), ()), ((), ())),
    precision: Any = None,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """`lax.dot_general` with a fixed array: `nk.Contract` or, for a number, `nk.Scale`."""
    if (lhs is None) == (rhs is None):
        raise ValueError("DotGeneral needs one of lhs and rhs.")
    other, side = (rhs, 0) if lhs is None else (lhs, 1)
    (summed, paired), letters = dimension_numbers, string.ascii_lowercase

    def dot(x: Any, fixed: Any = other) -> Any:
        both = x, jnp.asarray(fixed, x.dtype)
        return jax.lax.dot_general(both[side], both[1 - side], dimension_numbers, precision)

    def translate(stream: Stream, call: Call, shape: Shape) -> Stream:
        if not np.ndim(other):
            return stream.then(nk.Scale(other), shape)
        own, fixed = letters[: len(stream.shape)], [*letters.upper()[: np.ndim(other)]]
        for pairs in (summed, paired):
            for mine, theirs in zip(pairs[side], pairs[1 - side], strict=True):
                fixed[theirs] = own[mine]
        free = [[a for a in own if a not in fixed], [a for a in fixed if a not in own]]
        result = [*(own[axis] for axis in paired[side]), *free[side], *free[1 - side]]
        rows, channels = (own[axis] for axis in stream.axes)
        if channels in fixed or rows not in result:
            raise ArchitectureError(
                "DotGeneral must leave the channels alone, and keep the examples."
            )
        before, after = ([a for a in axes if a not in (rows, channels)] for axes in (own, result))
        lead = rows if rows in fixed else ""
        spec = "".join([lead, *before, ",", *fixed, "->", lead, *after])
        layer, reach = (nk.Contract(spec, array) for array in (other, np.not_equal(other, 0)))
        axes = Axes(result.index(rows), result.index(channels))
        return stream.then(_placed(layer, reach, across=bool(lead)), shape, axes)

    def move_mask(mask: Any, shape: Shape) -> Any:
        if not np.ndim(other):
            return mask
        return dot(1.0 - _at_each_position(mask, shape, channel_axis), other != 0) == 0

    return direct(
        "DotGeneral",
        dot,
        move_mask,
        translate,
        batch_axis=batch_axis,
        channel_axis=channel_axis,
        diagonal_spatial=ALL_PAIRS if len(summed[side]) else Diagonal(),
    )


class AggregateImplementation(enum.Enum):
    DENSE = "DENSE"
    SPARSE = "SPARSE"


def Aggregate(
    aggregate_axis: int | Sequence[int] | None = None,
    batch_axis: int = 0,
    channel_axis: int = -1,
    to_dense: Callable | None = None,
    implementation: str = "DENSE",
) -> Triple:
    """`nk.Aggregate`, along the edges that the keyword argument `pattern` gives."""
    axes = Axes(batch_axis, channel_axis)
    is_sparse = AggregateImplementation(implementation) is AggregateImplementation.SPARSE

    def native(shape: Shape, unit: int) -> nk.Layer:
        spatial = axes.order(len(shape))[1:-1]
        chosen = spatial if aggregate_axis is None else as_axes(aggregate_axis, len(shape))
        return _AlongPattern(tuple(map(spatial.index, chosen)), is_sparse, to_dense)

    return Wrapped(native, axes).triple("Aggregate", diagonal_spatial=ALL_PAIRS)


class _AlongPattern(LinearMap):
    """Lays the spatial `axes` out as one row of nodes. The pattern comes as the adjacency."""

    axes: tuple[int, ...] = eqx.field(static=True)
    is_sparse: bool = eqx.field(static=True)
    to_dense: Callable | None = eqx.field(static=True)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if signal.nodes is None:
            return (), signal
        return self._step(signal, signal.shape), signal.mixed(signal.shape)

    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        if extras.adjacency is None and extras.edges is None:
            return x
        moved = jnp.moveaxis(x, self.axes, range(len(self.axes)))
        sizes = moved.shape[: len(self.axes)]
        graph = extras if extras.adjacency is None else self._graph(extras.adjacency, sizes)
        nodes = nk.Aggregate().map(moved.reshape(math.prod(sizes), -1), graph)
        return jnp.moveaxis(nodes.reshape(moved.shape), range(len(self.axes)), self.axes)

    def _graph(self, pattern: Any, sizes: Shape) -> Extras:
        if self.is_sparse:
            ends = pattern.reshape(len(pattern), len(sizes), 2)
            outside = (ends >= np.array(sizes)[:, None]).any()
            ends = error_if(ends, outside, "The pattern names a node that the input does not have.")
            edges = jnp.ravel_multi_index(tuple(ends.swapaxes(0, 1)), sizes, "clip")
            return Extras(edges=edges, weights=(ends >= 0).all((1, 2)))
        if self.to_dense is not None:
            pattern = self.to_dense(jax.tree.map(lambda leaf: leaf[None], pattern))[0]
        if pattern.shape != 2 * sizes:
            raise ValueError(f"Each pattern must have shape {2 * sizes}, not {pattern.shape}.")
        return Extras(adjacency=pattern.reshape(math.prod(sizes), -1))
