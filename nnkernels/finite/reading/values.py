"""Evaluates parts of a traced module: its constants, and its elementwise functions."""

import graphlib
from collections.abc import Callable
from typing import Any

import jax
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


def fixed_value(node: Node, given: tuple[Node, Any] | None = None) -> Any:
    """That of a node which rests only on constants and on the `given` node's value, or None."""
    values = dict([given] if given else [])
    for own in in_order(node, given[0] if given else None):
        if own.name == "constant":
            values[own] = own.constant
        elif own not in values:
            if not own.equation or own.name == "layer" or len(own.equation.outvars) > 1:
                return None
            values[own] = _applied(own, values)
    return values[node]


def fixed_number(node: Node) -> Any:
    """The one value that all its entries have, or None."""
    entries = np.ravel(value := fixed_value(node))
    return entries[0] if value is not None and (entries == entries[0]).all() else None


def initialiser_of(start: Node) -> Callable[..., Any]:
    """A parameter's first value, as a function of the last key on the way to it."""
    keys = [own for own in in_order(start) if _is(own.aval, jax.dtypes.prng_key)]
    return lambda key, *_: fixed_value(start, (keys[-1], key) if keys else None)


def _applied(node: Node, values: dict[Node, Any]) -> Any:
    primitive = node.equation.primitive
    result = primitive.bind(*(values[source] for source in node.inputs), **node.params)
    return result[0] if primitive.multiple_results else result


def elementwise_function(node: Node, base: Node) -> Callable[[Any], Any]:
    """The elementwise function that takes `base` to `node`, for an array of any shape."""
    steps: list[Node] = []
    numbers: dict[Node, Any] = {}
    for own in in_order(node, base):
        if own is not base and any(source is base or source in steps for source in own.inputs):
            steps.append(own)
            numbers |= {s: fixed_number(s) for s in own.inputs if s is not base and s not in steps}

    def activation(x: Any) -> Any:
        values = {own: _in_precision(jnp.full(jnp.shape(x), n), x) for own, n in numbers.items()}
        values[base] = x
        for step in steps:
            if step.name == "convert_element_type" and _keeps_values(step):
                values[step] = values[step.inputs[0]].astype(x.dtype)
            else:
                values[step] = _applied(step, values)
        return values[node]

    return activation


def _in_precision(value: jax.Array, like: jax.Array) -> jax.Array:
    return value.astype(like.dtype) if _is(value, jnp.floating) else value


def _keeps_values(cast: Node) -> bool:
    """But for rounding, which is no part of the limit."""
    source = cast.inputs[0]
    between_ids = source.name == "input" and _is(source.aval, jnp.integer)
    return _is(cast.aval, jnp.floating) or (between_ids and _is(cast.aval, jnp.integer))


def _is(array: Any, kind: Any) -> bool:
    return jnp.issubdtype(array.dtype, kind)
