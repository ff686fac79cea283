"""Follows a traced module from its input to its output, and gathers native layers."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from nnkernels.checks import as_inputs, example_shape
from nnkernels.finite.reading import pointwise, positions
from nnkernels.finite.reading.initialisers import variance
from nnkernels.finite.reading.modules import table_variance
from nnkernels.finite.reading.tracing import Node, trace
from nnkernels.finite.reading.values import (
    elementwise_function,
    fixed_number,
    fixed_value,
    in_order,
    initialiser_of,
)
from nnkernels.layers import paths
from nnkernels.layers.evaluation import chain, input_signal
from nnkernels.layers.paths import Link, Path
from nnkernels.layers.signal import ArchitectureError

EXAMPLES = 7  # in the traced batch: more than one, so that its axis can be followed
CURE = "nk.EmpiricalNTK(module.apply, params) gives the kernel of any module at its own width."


def from_flax(module: nn.Module, example_input: Any, **options: Any) -> nk.Layer:
    """The network that a Linen module is, with its initialisers' variances and its own widths.

    Its NTK is that of gradient descent on the module's parameters as they stand, and so grows with
    the widths. `options` go to the module's call, such as `train=False`.

    >>> net = from_flax(nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(1)]), np.ones((1, 3)))
    >>> print(net.kernels(np.ones((1, 3))).nngp.round(3))
    [[0.5]]
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a Flax Linen module, not {module!r}.")
    x = as_inputs(example_input, "example_input")
    with jax.enable_x64(True):
        dtype = np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        output = trace(module, jax.ShapeDtypeStruct((EXAMPLES, *example_shape(x)), dtype), options)
        return _Reader(x[:1]).network(output)


class _Refusal(ArchitectureError):
    """It names its place already."""


class _Reader:
    def __init__(self, x: Any):
        self.x, self.used = x, set[object]()
        self.bases: dict[Node, Node | None] = {}
        self.paths: dict[Node, Path] = {}

    def network(self, output: Node) -> nk.Layer:
        for node in in_order(output):  # so that no recursion is as deep as the network
            self.bases[node] = self._base(node)
            if self.bases[node] is node:
                self.path(node)
        if self.bases[output] is None:
            raise ArchitectureError("The module's output does not depend on its input.")
        return nk.Sequential(*paths.as_network(self.path(output)).flattened())

    def _base(self, node: Node) -> Node | None:
        """The signal of which this is an elementwise function: perhaps itself, or None."""
        bases = {self.bases[source] for source in node.inputs} - {None}
        if not bases:
            return node if node.name == "input" else None
        numbers = (fixed_number(source) for source in node.inputs if self.bases[source] is None)
        if (
            node.name in pointwise.ELEMENTWISE
            and len(bases) == 1
            and all(n is not None for n in numbers)
        ):
            return bases.pop()
        return node

    def path(self, node: Node) -> Path:
        if node not in self.paths:
            with _naming(node):
                self.paths[node] = path = self._path(node)
                if path:  # the rules say at once if they have no limit for this
                    net = paths.as_network(path)
                    chain(net.flattened(), input_signal(net, self.x))
        return self.paths[node]

    def _path(self, node: Node) -> Path:
        if node.name == "input":
            return ()
        if (base := self.bases[node]) and base is not node:
            return _then(self.path(base), pointwise.as_layer(elementwise_function(node, base)))
        signals = [source for source in node.inputs if self.bases[source]]
        if len(signals) < len(node.inputs):
            return self._with_fixed(node, signals)
        if node.name == "layer":
            return _then(self.path(signals[0]), self._layer(node))
        if node.name in positions.READERS:
            layer = positions.READERS[node.name](signals[0].shape, node.shape, **node.params)
            return _then(self.path(signals[0]), layer)
        branches = [self.path(source) for source in signals]
        if node.name == "concatenate":
            axis = node.params["dimension"]
            fork = functools.partial(nk.Concat, axis=-1 if axis == len(node.shape) - 1 else axis)
            return paths.merged(fork, branches)
        if node.name not in ("add", "sub", "mul") or signals[0].shape != signals[1].shape:
            raise ArchitectureError("this operation has no known limit here.")
        if node.name == "sub":
            branches[1] = _then(branches[1], nk.Scale(-1.0))
        return paths.merged(nk.Product if node.name == "mul" else nk.Sum, branches)

    def _layer(self, node: Node) -> nk.Layer:
        call = node.params["call"]
        if (layer := call.read()).has_weights:
            self._use_once(call.module.path)
        return layer

    def _use_once(self, weights: object) -> None:
        if weights in self.used:
            raise ArchitectureError("its weights are used a second time.")
        self.used.add(weights)

    def _with_fixed(self, node: Node, signals: list[Node]) -> Path:
        """A signal meets an array that does not depend on the input: a vector for each position."""
        fixed = [source for source in node.inputs if source not in signals]
        if node.name != "add" or node.shape != signals[0].shape:
            raise ArchitectureError("it combines the signal with an array or a parameter.")
        table = fixed[0]
        while table.name in ("broadcast_in_dim", "convert_element_type", "reshape"):
            table = table.inputs[0]
        each = node.shape[1:]
        if table.shape[-len(each) :] != each or math.prod(table.shape) != math.prod(each):
            raise ArchitectureError("what it adds is not one learned vector for each position.")
        if not (var := self._table_variance(table)):
            return self.path(signals[0])
        layer = nk.LearningRate(1 / var, nk.PositionalEmbedding(w_std=var**0.5))
        return _then(self.path(signals[0]), layer)

    def _table_variance(self, table: Node) -> float:
        if table.name == "layer" and isinstance(own := table.params["call"].module, nn.Embed):
            rows = fixed_value(table.inputs[0])
            if rows is not None and len(np.unique(rows)) == np.size(rows):
                self._use_once(own.path)
                return table_variance(own)
        elif table.start:
            self._use_once(table)
            return variance(initialiser_of(table.start), table.shape, "parameter", table.aval.dtype)
        raise ArchitectureError("what it adds is neither nn.Embed nor a parameter.")


def _then(path: Path, layer: nk.Layer) -> Path:
    return path if isinstance(layer, nk.Identity) else (*path, Link(layer))


@contextlib.contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except _Refusal:
        raise
    except ArchitectureError as error:
        name = type(node.params["call"].module).__name__ if node.name == "layer" else node.name
        reason = re.sub(r"^(Layer \d+ \(.*?\): )+", "", str(error))
        raise _Refusal(f"from_flax cannot read {name} in {node.place}: {reason} {CURE}") from None
