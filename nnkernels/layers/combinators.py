"""Layers made of other layers."""

from dataclasses import replace
from typing import Any

import jax

from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.evaluation import chain
from nnkernels.layers.signal import ArchitectureError, Signal, blaming
from nnkernels.limit.steps import Branches, Steps
from nnkernels.limit.windows import add_up


class Sequential(Layer):
    """Layers one after another. With none, the identity."""

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer):
        self.layers = _as_layers(layers, "Sequential")

    @property
    def has_weights(self) -> bool:
        return any(layer.has_weights for layer in self.layers)

    def flattened(self) -> tuple[Layer, ...]:
        return tuple(inner for layer in self.layers for inner in layer.flattened())

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        return chain(self.flattened(), signal)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        layers = self.flattened()
        last = max((i for i, layer in enumerate(layers) if layer.has_weights), default=None)
        for index, layer in enumerate(layers):
            with blaming(index, layer):
                x = layer.forward(x, scope, outputs if index == last else None)
        return x


class Sum(Layer):
    """The sum of branches that all receive the same input: K' = Σ_b K_b, and Θ' = Σ_b Θ_b.

    That holds when the branches are uncorrelated: at most one may lack weights of its own, and at
    most one may have a mean other than zero. Anything else is refused.
    Yang 2019, arXiv:1910.12478.
    """

    branches: tuple[Layer, ...]

    def __init__(self, *branches: Layer):
        if not branches:
            raise ValueError("Sum needs at least one branch.")
        self.branches = _as_layers(branches, "Sum")

    @property
    def has_weights(self) -> bool:
        return any(branch.has_weights for branch in self.branches)

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        fork = replace(signal, independent=False)
        steps, ends = zip(*(chain(b.flattened(), fork) for b in self.branches), strict=True)
        _require_uncorrelated(ends)
        return (Branches(steps),), Signal(
            ends[0].shape,
            wide=all(end.wide for end in ends),
            gaussian=all(end.gaussian for end in ends),
            zero_mean=all(end.zero_mean for end in ends),
            independent=signal.independent or all(end.independent for end in ends),
        )

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        if outputs is not None and not all(branch.has_weights for branch in self.branches):
            raise ArchitectureError(
                f"The network ends in a skip connection, which cannot have {outputs} outputs. "
                "Add a final Dense(), or pass outputs=None."
            )
        ends = [branch.forward(x, scope, outputs) for branch in self.branches]
        if len({end.shape for end in ends}) > 1:
            raise ArchitectureError(
                f"The branches of a {type(self).__name__} have shapes {[e.shape for e in ends]}. "
                "Give their last layers the same width_factor."
            )
        return add_up(ends)


class Residual(Sum):
    """x + layers(x): the Sum of the identity and `Sequential(*layers)`."""

    def __init__(self, *layers: Layer):
        super().__init__(Sequential(), Sequential(*_as_layers(layers, "Residual")))


def _require_uncorrelated(ends: tuple[Signal, ...]) -> None:
    if len({end.shape for end in ends}) > 1:
        raise ArchitectureError(f"its branches have spatial shapes {[e.shape for e in ends]}.")
    if sum(not end.independent for end in ends) > 1:
        raise ArchitectureError(
            "two branches pass their input on without fresh weights, so they are not independent. "
            "Insert a Dense or Conv in all branches but one."
        )
    if len(ends) > 1 and not all(end.wide for end in ends):
        raise ArchitectureError(
            "a branch carries the network's input, whose channels do not grow with the width. "
            "Insert a Dense or Conv before this layer."
        )
    if sum(not end.zero_mean for end in ends) > 1:
        raise ArchitectureError(
            "two branches have a mean other than zero, so they are correlated. "
            "Insert a Dense or Conv at the end of all branches but one."
        )


def _as_layers(layers: tuple[Any, ...], owner: str) -> tuple[Layer, ...]:
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(
                f"Argument {index} of {owner} is {layer!r}, not a layer. "
                "Call a layer's class, as in Relu(), and unpack a list with *."
            )
    return layers
