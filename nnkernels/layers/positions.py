"""Fixed linear maps of the positions. Each gives K' = A K Aᵀ, and Θ likewise."""

import abc
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Scalar, as_choice, as_count, as_real, as_rows
from nnkernels.inputs import Extras
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.scales import scaling
from nnkernels.layers.signal import ArchitectureError, Signal
from nnkernels.layers.spatial import Selection
from nnkernels.limit.steps import Coupled, Shape, Steps
from nnkernels.precision import HIGHEST


class Scale(Layer):
    """`factor` times the input."""

    factor: Scalar

    def __init__(self, factor: Scalar):
        self.factor = as_real(factor, "factor")

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        return (scaling(self.factor),), signal.mixed(signal.shape)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return x * jnp.asarray(self.factor, x.dtype)


class Slice(Layer):
    """An index for each spatial axis: a number, which drops the axis, a slice, or a list.

    `Slice(0)` keeps a sequence's first position, and `Slice(np.s_[::2, 1:-1])` crops an image.
    """

    index: tuple[Any, ...] = eqx.field(static=True)

    def __init__(self, *index: Any):
        index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        self.index = tuple(
            _Span(i.start, i.stop, i.step) if isinstance(i, slice) else _hashable(i) for i in index
        )

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        if signal.mask and any(not isinstance(i, _Span) and np.min(i) < 0 for i in self.index):
            raise ArchitectureError("a negative index counts from the padding's end. Pool instead.")
        selection = self._selection(signal.shape)
        return selection.steps(), signal.mixed(selection.shape, selection)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        selection = self._selection(x.shape[1:-1])
        scope.move_mask(selection)
        scope.mask = scope.mask if selection.shape else None
        return selection(x)

    def _selection(self, shape: Shape) -> Selection:
        index = [
            slice(i.start, i.stop, i.step) if isinstance(i, _Span) else np.array(i)
            for i in self.index
        ]
        misfit = f"the index {index} does not fit an input of spatial shape {shape}."
        index += [slice(None)] * (len(shape) - len(index))
        try:
            selection = Selection.of([np.arange(n)[i] for n, i in zip(shape, index, strict=True)])
        except IndexError, ValueError:
            raise ArchitectureError(misfit) from None
        if not all(selection.indices):
            raise ArchitectureError(misfit)
        return selection


@dataclass(frozen=True)
class _Span:
    """A slice that can be hashed."""

    start: int | None
    stop: int | None
    step: int | None


def _hashable(index: Any) -> Any:
    array = np.asarray(index)
    if array.dtype.kind not in "iu" or array.ndim > 1:
        raise ValueError(f"Slice takes whole numbers, slices and lists of them, not {index!r}.")
    return tuple(array.tolist()) if array.ndim else int(array)


class LinearMap(Layer):
    """The base class of layers that apply one linear map to the positions of every channel."""

    @abc.abstractmethod
    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        """One example, shaped (*spatial axes, channels), mapped."""

    def _step(self, signal: Signal, shape: Shape) -> Steps:
        return (Coupled(_BothSides(self, signal.shape), signal.shape, shape),)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        return jax.vmap(self.map)(x, scope.extras)


class _BothSides(eqx.Module):
    layer: LinearMap
    shape: Shape = eqx.field(static=True)

    def statistics(self, kernels: Any, extras: Extras) -> Extras:
        return extras

    def pair(self, kernels: Any, first: Extras, second: Extras) -> tuple[jax.Array, ...]:
        def rows(matrix: jax.Array, extras: Extras) -> jax.Array:
            return self.layer.map(matrix.reshape(*self.shape, -1), extras).reshape(
                -1, matrix.shape[1]
            )

        return tuple(rows(rows(kernel, first).T, second).T for kernel in kernels)


class ImageResize(LinearMap):
    """`jax.image.resize` to the spatial shape `shape`, where -1 keeps an axis as it is."""

    shape: Shape = eqx.field(static=True)
    method: str = eqx.field(static=True)
    antialias: bool = eqx.field(static=True)

    def __init__(self, shape: Sequence[int], method: str = "linear", *, antialias: bool = True):
        self.shape = tuple(-1 if size == -1 else as_count(size, "shape") for size in shape)
        self.method = as_choice(
            method, "method", ("nearest", "linear", "cubic", "lanczos3", "lanczos5")
        )
        self.antialias = antialias

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        shape = self._resized(signal.shape)
        return self._step(signal, shape), signal.mixed(shape, _NearestMask(shape))

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        scope.move_mask(_NearestMask(self._resized(x.shape[1:-1])))
        return super().forward(x, scope, outputs)

    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        shape = (*self._resized(x.shape[:-1]), x.shape[-1])
        return jax.image.resize(x, shape, self.method, self.antialias, HIGHEST)

    def _resized(self, shape: Shape) -> Shape:
        if len(shape) != len(self.shape):
            raise ArchitectureError(
                f"it resizes to {self.shape}, but its input's shape is {shape}."
            )
        return tuple(old if new == -1 else new for old, new in zip(shape, self.shape, strict=True))


@dataclass(frozen=True)
class _NearestMask:
    shape: Shape

    def __call__(self, mask: jax.Array) -> jax.Array:
        return jax.image.resize(mask, (len(mask), *self.shape), "nearest")


class Contract(LinearMap):
    """`einsum` of the spatial axes with a fixed tensor. `spec` omits examples and channels.

    `Contract("hw,wk->hk", matrix)` mixes an image's columns, and `Contract("t,t->", weights)` takes
    a weighted sum of a sequence. Masked positions enter as zeros, and the output has no mask.
    """

    spec: str = eqx.field(static=True)
    tensor: "_Constant" = eqx.field(static=True)

    def __init__(self, spec: str, tensor: Any):
        if not re.fullmatch(r"[a-zA-Z]*,[a-zA-Z]+->[a-zA-Z]*", spec.replace(" ", "")):
            raise ValueError(f'spec must have the form "hw,wk->hk", not {spec!r}.')
        array = as_rows(tensor, "tensor").astype(np.float64)
        self.spec, self.tensor = spec.replace(" ", ""), _Constant(array.tobytes(), array.shape)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        example = jax.ShapeDtypeStruct((*signal.shape, 1), np.float32)
        shape = jax.eval_shape(lambda x: self.map(x, Extras()), example).shape[:-1]
        return self._step(signal, shape), replace(signal.mixed(shape), mask=None)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        scope.mask = None
        return super().forward(x, scope, outputs)

    def map(self, x: jax.Array, extras: Extras) -> jax.Array:
        tensor = np.frombuffer(self.tensor.contents).reshape(self.tensor.shape).astype(x.dtype)
        try:
            return jnp.einsum(self.spec.replace(",", "...,") + "...", x, tensor, precision=HIGHEST)
        except ValueError:
            raise self._misfit(x) from None

    def _misfit(self, x: jax.Array) -> ArchitectureError:
        return ArchitectureError(
            f"{self.spec!r} does not fit an input of spatial shape {x.shape[:-1]} and a tensor of "
            f"shape {self.tensor.shape}."
        )


@dataclass(frozen=True)
class _Constant:
    """An array that is no hyperparameter, in a form that can be hashed."""

    contents: bytes = field(repr=False)
    shape: Shape
