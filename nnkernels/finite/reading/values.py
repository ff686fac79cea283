"""Evaluates parts of a traced module: its constants, and its elementwise functions."""

import graphlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnkernels.finite.reading.tracing import Node


def in_order(output: Node, stop: Node | None = None) -> list[Node]:
    """The nodes that `output` comes from, each after its own inputs."""
    sources, waiting = {}, [output]
    while waiting:
        if (node := waiting.pop()) not in sources:
            sources[node] = () if node is stop else node.inputs
            waiting += sources[node]
    return [*graphlib.TopologicalSorter(sources).static_order()]


def fixed_value(node: Node, trained: bool = False) -> Any:
    """That of a node which is fixed, and neither random nor, unless `trained`, a parameter."""
    values: dict[Node, Any] = {}
    for own in in_order(node):
        if own.name in ("key", "layer") or (own.parameter and not trained):
            return None
        if own.equation and (own.equation.primitive.multiple_results):
            return None
        values[own] = own.constant if own.name == "constant" else _applied(own, values)
    return values[node]


def fixed_number(node: Node, trained: bool = False) -> Any:
    """The one value that all its entries have, or None."""
    value = fixed_value(node, trained)
    entries = np.ravel(value)
    return entries[0] if value is not None and (entries == entries[0]).all() else None


def _applied(node: Node, values: dict[Node, Any]) -> Any:
    return node.equation.primitive.bind(*(values[source] for source in node.inputs), **node.params)


def elementwise_function(node: Node, base: Node) -> Callable[[Any], Any]:
    """The elementwise function that takes `base` to `node`, for an array of any shape."""
    steps, numbers = [], {}
    for own in in_order(node, base):
        if own is not base and any(source is base or source in steps for source in own.inputs):
            steps.append(own)
            numbers |= {s: fixed_number(s) for s in own.inputs if s is not base and s not in steps}

    def activation(x: Any) -> Any:
        values = {own: jnp.full(jnp.shape(x), n) for own, n in numbers.items()} | {base: x}
        for step in steps:
            values[step] = _applied(step, values)
        return values[node]

    return activation
