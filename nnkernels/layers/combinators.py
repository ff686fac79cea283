"""Layers that run other layers in a row."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax

from nnkernels.checks import as_constant, as_count
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.evaluation import chain
from nnkernels.layers.signal import Signal, blaming
from nnkernels.limit.steps import Steps


class Sequential(Layer):
    """Layers one after another."""

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer):
        self.layers = as_layers(layers, type(self).__name__)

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
            with blaming(index, layer.name):
                x = layer.forward(x, scope, outputs if index == last else None)
                x = scope.masked(x)
        return x


class Identity(Sequential):
    """Changes nothing."""

    def __init__(self) -> None:
        super().__init__()


class Repeat(Sequential):
    """`layers`, `count` times over, each time with fresh weights and the same hyperparameters.

    If they keep the spatial shape and pool nothing, their kernels compile once for any count.
    """

    count: int = eqx.field(static=True)

    def __init__(self, count: int, *layers: Layer):
        super().__init__(*layers)
        self.count = as_count(count, "count", 0)

    def flattened(self) -> tuple[Layer, ...]:
        return super().flattened() * self.count


class LearningRate(Layer):
    """`layers`, whose parameters learn at `factor` times the rate of the others.

    Their terms in the NTK carry that factor, and so does their gradient descent in a finite
    network.
    """

    inner: Sequential
    factor: float = eqx.field(static=True)

    def __init__(self, factor: float, *layers: Layer):
        self.inner = Sequential(*layers)
        self.factor = as_constant(factor, "factor", positive=False)

    @property
    def has_weights(self) -> bool:
        return self.inner.has_weights

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        outer = signal.learning_rate
        steps, signal = self.inner.rule(replace(signal, learning_rate=outer * self.factor))
        return steps, replace(signal, learning_rate=outer)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        outer = scope.learning_rate
        scope.learning_rate = outer * self.factor
        x = self.inner.forward(x, scope, outputs)
        scope.learning_rate = outer
        return x


class Frozen(LearningRate):
    """`layers`, whose parameters do not train."""

    def __init__(self, *layers: Layer):
        super().__init__(0, *layers)


def unrolled(net: Layer) -> Layer:
    """The same network with each Repeat written out, so that its layers can be tuned apart."""

    def written_out(node: Any) -> Any:
        return Sequential(*map(unrolled, node.flattened())) if isinstance(node, Repeat) else node

    return jax.tree.map(written_out, net, is_leaf=lambda node: isinstance(node, Repeat))


def as_layers(layers: tuple[Any, ...], owner: str) -> tuple[Layer, ...]:
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(
                f"Argument {index} of {owner} is {layer!r}, not a layer. "
                "Call a layer's class, as in Relu(), and unpack a list with *."
            )
    return layers
