"""Layers that give one input to several branches, and merge the results.

Yang 2019, arXiv:1910.12478.
"""

import abc
import functools
import operator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.combinators import Identity, Sequential, as_layers
from nnkernels.layers.evaluation import chain
from nnkernels.layers.masks import union
from nnkernels.layers.scales import scaling
from nnkernels.layers.scope import refuse_outputs, widened
from nnkernels.layers.signal import ArchitectureError, ChannelMean, Signal
from nnkernels.layers.spatial import Selection
from nnkernels.limit.steps import Branches, Steps
from nnkernels.limit.windows import add_up

Ends = tuple[Signal, ...]


class Fork(Layer):
    """The base class of Sum, Product and Concat."""

    branches: tuple[Layer, ...]

    def __init__(self, *branches: Layer):
        if not branches:
            raise ValueError(f"{type(self).__name__} needs at least one branch.")
        self.branches = as_layers(branches, type(self).__name__)

    @abc.abstractmethod
    def merge_rule(self, steps: tuple[Steps, ...], ends: Ends) -> tuple[Branches, Signal]:
        """The step that merges the branches' steps, and its signal."""

    @abc.abstractmethod
    def merge(self, ends: list[jax.Array], wide: list[bool]) -> jax.Array:
        """The finite form of the merge."""

    @property
    def has_weights(self) -> bool:
        return any(branch.has_weights for branch in self.branches)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        fork = replace(signal, independent=False)
        steps, ends = zip(*(chain(b.flattened(), fork) for b in self.branches), strict=True)
        if len({end.examples for end in ends}) > 1:
            raise ArchitectureError("its branches end with different numbers of examples.")
        step, merged = self.merge_rule(steps, ends)
        independent = signal.independent or all(end.independent for end in ends)
        return (step,), replace(
            merged, independent=independent, mask=union(end.mask for end in ends)
        )

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        if not all(branch.has_weights for branch in self.branches):
            refuse_outputs(outputs, "a skip connection")
        start, ends, wide = (scope.mask, scope.wide), [], []
        masks: list[Any] = []
        for branch in self.branches:
            scope.mask, scope.wide = start
            ends.append(Sequential(branch).forward(x, scope, outputs))
            wide.append(scope.wide)
            masks.append(scope.mask)
        merged, scope.wide = self.merge(ends, wide), any(wide)
        unmasked = any(mask is None for mask in masks)
        scope.mask = None if unmasked else functools.reduce(operator.or_, masks)
        return merged


class Sum(Fork):
    """The sum of branches: K' = Σ_b K_b, and Θ' = Σ_b Θ_b.

    That holds when the branches are uncorrelated: at most one may lack weights of its own, and at
    most one may have a mean other than zero. A branch that carries the network's input has its
    channels repeated up to the width.
    """

    def __init__(self, *branches: Layer):
        super().__init__(*branches)

    def merge_rule(self, steps: tuple[Steps, ...], ends: Ends) -> tuple[Branches, Signal]:
        _require_same_positions(ends)
        return Branches(steps), _summed(ends)

    def merge(self, ends: list[jax.Array], wide: list[bool]) -> jax.Array:
        return add_up(_aligned(ends, wide))


class Residual(Sum):
    """x + layers(x)."""

    def __init__(self, *layers: Layer):
        super().__init__(Identity(), Sequential(*as_layers(layers, "Residual")))


class Product(Fork):
    """The product of branches, unit by unit: K' = K₁ K₂, and Θ' = Θ₁ K₂ + K₁ Θ₂.

    At most one branch may lack weights of its own.
    """

    def __init__(self, *branches: Layer):
        super().__init__(*branches)

    def merge_rule(self, steps: tuple[Steps, ...], ends: Ends) -> tuple[Branches, Signal]:
        _require_same_positions(ends)
        if sum(not end.alike for end in ends) > 1:
            raise ArchitectureError(
                "two branches have channels of unequal variance, as the input, Flatten and Concat "
                "give. Insert a Dense or Conv at the end of all branches but one."
            )
        mean = (
            ChannelMean.ZERO
            if any(end.mean is ChannelMean.ZERO for end in ends)
            else ChannelMean.OTHER
        )
        gaussian = len(ends) == 1 and ends[0].gaussian
        return Branches(steps, product=True), replace(_matched(ends), mean=mean, gaussian=gaussian)

    def merge(self, ends: list[jax.Array], wide: list[bool]) -> jax.Array:
        return functools.reduce(operator.mul, _aligned(ends, wide))


class Concat(Fork):
    """Branches side by side. Along the channels, K' is their mean, weighted by their widths.

    `axis` counts the example axis, so 1 is the first spatial one. There K' is block-diagonal, and
    the branches must be uncorrelated, as for Sum.
    """

    axis: int = eqx.field(static=True)

    def __init__(self, *branches: Layer, axis: int = -1):
        super().__init__(*branches)
        self.axis = operator.index(axis)

    def merge_rule(self, steps: tuple[Steps, ...], ends: Ends) -> tuple[Branches, Signal]:
        axes = len(ends[0].shape) + 2
        if not -axes < self.axis < axes or self.axis == 0:
            raise ArchitectureError(
                f"axis {self.axis} is no spatial or channel axis of {axes} axes. For the examples' "
                "axis, use AcrossExamples."
            )
        if self.axis % axes < axes - 1:
            return _side_by_side(steps, ends, self.axis % axes - 1)
        _require_same_positions(ends)
        if len({end.wide for end in ends}) > 1:
            raise ArchitectureError(
                "a branch carries the network's input, whose share of the channels vanishes with "
                "width. Insert a Dense or Conv before this layer."
            )
        total = sum(end.channels for end in ends)
        shares = (scaling((end.channels / total) ** 0.5) for end in ends)
        mean = (
            ChannelMean.ZERO
            if all(end.mean is ChannelMean.ZERO for end in ends)
            else ChannelMean.OTHER
        )
        gaussian = len(ends) == 1 and ends[0].gaussian
        merged = replace(ends[0], channels=total, alike=False, mean=mean, gaussian=gaussian)
        return Branches(
            tuple((*own, share) for own, share in zip(steps, shares, strict=True))
        ), merged

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        refuse_outputs(outputs, "Concat")
        return super().forward(x, scope, None)

    def merge(self, ends: list[jax.Array], wide: list[bool]) -> jax.Array:
        along_channels = self.axis in (-1, ends[0].ndim - 1)
        return jnp.concatenate(
            ends if along_channels else _aligned(ends, wide, self.axis), self.axis
        )


def _side_by_side(steps: tuple[Steps, ...], ends: Ends, axis: int) -> tuple[Branches, Signal]:
    """Concatenation along a spatial axis, as the sum of branches that are padded with zeros."""
    if len({(*end.shape[:axis], *end.shape[axis + 1 :], len(end.shape)) for end in ends}) > 1:
        raise ArchitectureError(f"its branches have spatial shapes {[e.shape for e in ends]}.")
    if any(end.mask for end in ends):
        raise ArchitectureError("masked branches can be joined only along the channels.")
    edges = np.cumsum([0, *(end.shape[axis] for end in ends)])
    placed = []
    for own, end, start in zip(steps, ends, edges, strict=False):
        indices = [np.arange(size) for size in end.shape]
        indices[axis] = np.pad(
            indices[axis], (start, edges[-1] - start - end.shape[axis]), constant_values=-1
        )
        selection = Selection.of(indices)
        placed.append((*own, *selection.steps()))
    return Branches(tuple(placed)), _summed(ends).mixed(selection.shape)


def _require_same_positions(ends: Ends) -> None:
    if len({end.shape for end in ends}) > 1:
        raise ArchitectureError(f"its branches have spatial shapes {[e.shape for e in ends]}.")


def _matched(ends: Ends) -> Signal:
    """The first branch's signal at the width of all, whose units must pair up independently."""
    if sum(not end.independent for end in ends) > 1:
        raise ArchitectureError(
            "two branches pass their input on without fresh weights, so they are not independent. "
            "Insert a Dense or Conv in all branches but one."
        )
    widths = sorted({end.channels for end in ends if end.wide})
    if len(widths) > 1:
        raise ArchitectureError(f"its branches have width factors {widths}, which must be equal.")
    signal = replace(ends[0], alike=all(end.alike for end in ends))
    return replace(signal, wide=True, channels=widths[0]) if widths else signal


def _summed(ends: Ends) -> Signal:
    signal, means = _matched(ends), [end.mean for end in ends if end.mean is not ChannelMean.ZERO]
    if len(means) > 1:
        raise ArchitectureError(
            "two branches have a mean other than zero, so they are correlated. "
            "Insert a Dense or Conv at the end of all branches but one."
        )
    return replace(
        signal, gaussian=all(end.gaussian for end in ends), mean=(*means, ChannelMean.ZERO)[0]
    )


def _aligned(ends: list[jax.Array], wide: list[bool], joined: int | None = None) -> list[jax.Array]:
    """The branches with equal channels. Their shapes must agree, except on the axis `joined`."""
    channels = ends[int(np.argmax(wide))].shape[-1]
    ends = [
        end if is_wide else widened(end, channels) for end, is_wide in zip(ends, wide, strict=True)
    ]
    if len({tuple(np.delete(end.shape, [] if joined is None else joined)) for end in ends}) > 1:
        raise ArchitectureError(f"its branches have shapes {[end.shape for end in ends]}.")
    return ends
