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
from nnkernels.finite.reading.modules import learned_vectors, table_variance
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
        found = "a class" if isinstance(module, type) else type(module).__qualname__
        raise TypeError(f"module must be an instance of flax.linen.Module, not {found}.")
    if isinstance(example_input, tuple):
        raise TypeError("example_input must be an array of examples, such as np.zeros(shape).")
    if isinstance(example_input, jax.ShapeDtypeStruct):
        example_input = np.zeros(example_input.shape, example_input.dtype)
    x = as_inputs(example_input, "example_input")
    with jax.enable_x64(True):
        dtype = np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        batch = jax.ShapeDtypeStruct((EXAMPLES, *example_shape(x)), dtype)
        try:
            return _Reader(x[:1]).network(trace(module, batch, options))
        except ArchitectureError as error:
            raise ArchitectureError(f"{error} {CURE}") from None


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
            with self._naming(node):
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
        if node.name == "layer":
            return _then(self.path(signals[0]), self._layer(node))
        if len(signals) < len(node.inputs):
            return self._with_fixed(node, signals)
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
        _require_own_parameters(node)
        return layer

    def _use_once(self, weights: object) -> None:
        if weights in self.used:
            raise ArchitectureError("its weights are used a second time.")
        self.used.add(weights)

    def _with_fixed(self, node: Node, signals: list[Node]) -> Path:
        """A signal meets an array that does not depend on the input: a vector for each position."""
        fixed = [source for source in node.inputs if source not in signals]
        if node.name != "add" or node.shape != signals[0].shape:
            raise ArchitectureError("it takes an array or a parameter, and has no known limit.")
        if not self._is_wide(signals[0]):
            raise ArchitectureError("it adds to the input's few channels, which has no limit.")
        table = fixed[0]
        while table.name in ("broadcast_in_dim", "convert_element_type", "reshape"):
            table = table.inputs[0]
        each = node.shape[1:]
        if table.shape[-len(each) :] != each or math.prod(table.shape) != math.prod(each):
            raise ArchitectureError("what it adds is not one learned vector for each position.")
        return _then(self.path(signals[0]), learned_vectors(self._table_variance(table)))

    def _table_variance(self, table: Node) -> float:
        while table.name == "slice":
            table = table.inputs[0]
        if table.name == "layer" and isinstance(own := table.params["call"].module, nn.Embed):
            rows = fixed_value(table.inputs[0])
            if rows is not None and len(np.unique(rows)) == np.size(rows):
                self._use_once(own.path)
                _require_own_parameters(table)
                return table_variance(own)
        elif table.start:
            self._use_once(table)
            return variance(initialiser_of(table.start), table.shape, "parameter", table.aval.dtype)
        raise ArchitectureError("what it adds is not a parameter, nor distinct rows of nn.Embed.")

    def _is_wide(self, node: Node) -> bool:
        return any(own.name == "layer" and own.inputs[1:] for own in in_order(node))

    @contextlib.contextmanager
    def _naming(self, node: Node) -> Iterator[None]:
        try:
            yield
        except _Refusal:
            raise
        except ArchitectureError as error:
            name = node.name if self.bases[node] is node else "the activation"
            reason = re.sub(r"^(Layer \d+ \(.*?\): )+", "", str(error))
            if node.name == "layer":
                name = type(node.params["call"].module).__name__
            elif node.name == "reduce_max":
                reason += " If it is part of a final softmax, return the logits."
            elif not self._is_wide(node):
                reason += " If it prepares the inputs, do that before the module gets them."
            raise _Refusal(f"from_flax cannot read {name} in {node.place}: {reason}") from None


def _require_own_parameters(layer: Node) -> None:
    module = layer.params["call"].module
    depth = len(module.path)
    if any(not own.start or own.owner[:depth] != module.path for own in layer.inputs[1:]):
        raise ArchitectureError("its weights are rescaled, frozen or borrowed, and not its own.")


def _then(path: Path, layer: nk.Layer) -> Path:
    return path if isinstance(layer, nk.Identity) else (*path, Link(layer))
