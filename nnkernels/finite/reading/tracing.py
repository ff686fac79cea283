"""Traces a module into a flat list of operations, in which each of Flax's layers is one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive

from nnkernels.finite.reading.modules import READERS
from nnkernels.layers.signal import ArchitectureError

# Their own derivatives are the true ones. Another function's may not be, which changes the NTK.
PLAIN_DERIVATIVES = ("relu", "relu6", "logaddexp", "_logaddexp", "softplus", "log1mexp")
FIRST_ARGUMENTS = ("inputs", "inputs_q", "x")

for _source in (__file__, *nn.__path__):  # so that a layer's place is the user's line
    source_info_util.register_exclusion(_source)
_layer = Primitive("layer")
_layer.def_abstract_eval(lambda *_, call: jax.core.ShapedArray(call.shape, jnp.result_type(float)))


@dataclasses.dataclass(frozen=True, eq=False)
class LayerCall:
    module: nn.Module
    read: Callable[[], Any]
    shape: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Node:
    """A value, and how it comes about: from `inputs`, as a `constant`, or as an argument."""

    name: str
    aval: Any
    inputs: tuple[Node, ...] = ()
    equation: Any = None
    constant: Any = None
    place: str = ""
    start: Node | None = None  # of a parameter: how it is initialised
    owner: tuple[str, ...] = ()  # and its path in the tree of modules

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


def trace(module: nn.Module, x: Any, options: dict[str, Any]) -> Node:
    """The node of the module's output. Each of its variables is a node named "parameter"."""

    def marked(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        result, own = method(*args, **kwargs), context.module
        if context.method_name != "__call__" or type(own) not in READERS:
            return result
        first = args[0] if args else next(v for k, v in kwargs.items() if k in FIRST_ARGUMENTS)
        call = LayerCall(own, lambda: READERS[type(own)](own, *args, **kwargs), result.shape)
        return _layer.bind(first, *jax.tree.leaves(own.variables.get("params")), call=call)

    def run(variables: Any, x: Any, key: jax.Array) -> Any:
        with nn.intercept_methods(marked):
            output, _ = module.apply(variables, x, rngs=key, mutable=True, **options)
        if not isinstance(output, jax.Array):
            raise ArchitectureError(f"The module returns a {type(output).__name__}, not one array.")
        return output

    key = jax.random.key(0)
    init = jax.make_jaxpr(functools.partial(module.init, **options), return_shape=True)
    drawing, variables = init(key, x)
    arguments = [Node("key", key), Node("input", x)]
    starts, paths = _nodes(drawing, arguments, ""), jax.tree.leaves_with_path(variables)
    parameters = [
        Node("parameter", own.aval, start=own, owner=tuple(getattr(k, "key", "") for k in path[1:]))
        for own, (path, _) in zip(starts, paths, strict=True)
    ]
    try:
        program = jax.make_jaxpr(run)(variables, x, key)
    except RuntimeError as error:
        if repr(_layer.name) not in str(error):
            raise
        raise ArchitectureError("The module maps or differentiates its own layers.") from None
    return _nodes(program, parameters + arguments[::-1], "")[0]


def _nodes(closed: Any, arguments: list[Node], outer_place: str) -> list[Node]:
    def constant(value: Any) -> Node:
        return Node("constant", jax.typeof(value), constant=value)

    known = dict(zip(closed.jaxpr.invars, arguments, strict=True))
    known |= dict(zip(closed.jaxpr.constvars, map(constant, closed.consts), strict=True))

    def read(variable: Any) -> Node:
        return constant(variable.val) if isinstance(variable, Literal) else known[variable]

    for equation in closed.jaxpr.eqns:
        name, info = equation.primitive.name, equation.source_info
        inputs = [*map(read, equation.invars)]
        place = outer_place or ", at ".join(
            filter(None, map(str, (info.name_stack, source_info_util.summarize(info))))
        )
        inner = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        called = inner.jaxpr.debug_info.func_name if name == "custom_jvp_call" else None
        if name in ("jit", "remat2") or called in PLAIN_DERIVATIVES:
            results = _nodes(inner, inputs, place)
        else:
            name = (called or name).lstrip("_")
            results = [
                Node(name, v.aval, tuple(inputs), equation, place=place) for v in equation.outvars
            ]
        known |= dict(zip(equation.outvars, results, strict=True))
    return [*map(read, closed.jaxpr.outvars)]
