"""Traces a module into a flat list of operations, in which each of Flax's layers is one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive

from nnkernels.finite.reading.modules import READERS

# Their own derivatives are the true ones. Another function's may not be, which changes the NTK.
PLAIN_DERIVATIVES = ("relu", "relu6", "logaddexp", "_logaddexp", "softplus", "log1mexp")
RANDOM_DRAWS = ("_normal", "_truncated_normal", "_uniform")
FIRST_ARGUMENTS = ("inputs", "inputs_q", "x")

_layer = Primitive("layer")
_layer.def_abstract_eval(
    lambda x, *, call: jax.core.ShapedArray(call.shape, jnp.result_type(float))
)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerCall:
    module: nn.Module
    read: Callable[[], Any]
    shape: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Node:
    """A value, and how it comes about: from `inputs`, as a `constant`, or as the module's input."""

    name: str
    shape: tuple[int, ...]
    inputs: tuple[Node, ...] = ()
    equation: Any = None
    constant: Any = None
    place: str = ""
    parameter: str | None = None  # its path, if it is trained

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


def trace(module: nn.Module, x: Any, options: dict[str, Any]) -> Node:
    """The node of the module's output, as it is first initialised."""

    def marked(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        result, own = method(*args, **kwargs), context.module
        if context.method_name != "__call__" or type(own) not in READERS:
            return result
        first = args[0] if args else next(v for k, v in kwargs.items() if k in FIRST_ARGUMENTS)
        call = LayerCall(own, lambda: READERS[type(own)](own, *args, **kwargs), result.shape)
        return _layer.bind(first, call=call)

    def run(x: Any, key: jax.Array) -> Any:
        with nn.intercept_methods(marked):
            output, variables = module.init_with_output(key, x, **options)
        if not isinstance(output, jax.Array):
            raise TypeError(f"The module must return one array, not a {type(output).__name__}.")
        return output, variables.get("params", {})

    closed, (_, params) = jax.make_jaxpr(run, return_shape=True)(x, jax.random.key(0))
    output, *leaves = _nodes(closed, [Node("input", x.shape), Node("key", ())], "")
    for node, (path, _) in zip(leaves, jax.tree.leaves_with_path(params), strict=True):
        node.parameter = jax.tree_util.keystr(path, simple=True, separator="/")
    return output


def _nodes(closed: Any, arguments: list[Node], outer_place: str) -> list[Node]:
    def constant(value: Any) -> Node:
        return Node("constant", jnp.shape(value), constant=value)

    known = dict(zip(closed.jaxpr.invars, arguments, strict=True))
    known |= dict(zip(closed.jaxpr.constvars, map(constant, closed.consts), strict=True))

    def read(variable: Any) -> Node:
        return constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in closed.jaxpr.eqns:
        name, inputs, info = (
            equation.primitive.name,
            [*map(read, equation.invars)],
            equation.source_info,
        )
        place = outer_place or f"{info.name_stack}, at {source_info_util.summarize(info)}"
        inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        called = inner.jaxpr.debug_info.func_name if name in ("jit", "custom_jvp_call") else None
        if called and called not in RANDOM_DRAWS and (name == "jit" or called in PLAIN_DERIVATIVES):
            results = _nodes(inner, inputs, place)
        else:
            shapes = (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
            results = [
                Node(called or name, s, tuple(inputs), equation, place=place) for s in shapes
            ]
        known |= dict(zip(equation.outvars, results, strict=True))
    return [*map(read, closed.jaxpr.outvars)]
