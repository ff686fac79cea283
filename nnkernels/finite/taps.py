"""Finds the matrix products and convolutions that use a function's weights, in its jaxpr.

Each such use is tapped: its other operand is kept, and a nudge is added to its result, so that a
gradient in the nudge gives the result's cotangent. Those two are the factors of the weights'
gradient. Weights that reach any other operation are opaque, and need an ordinary gradient.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

REARRANGING = ("reshape", "transpose", "squeeze", "broadcast_in_dim")  # if the size stays


class View(NamedTuple):
    """Parameter number `leaf`, rearranged by `moves` and multiplied by the number `scale`."""

    value: jax.Array
    leaf: int
    moves: tuple[Hashable, ...] = ()
    scale: Any = 1.0


class Tap(NamedTuple):
    """An operation, read as inputs times a matrix of weights."""

    layout: Hashable  # which of the weights' axes are summed over
    inputs: jax.Array  # (sets, positions, fan-in)
    arrange: Callable[[jax.Array], jax.Array]  # a cotangent, as (sets, positions, units)
    bias_shape: tuple[int, ...] | None = None  # that of a bias with an entry for each unit


class Use(NamedTuple):
    """One product with a parameter. Uses with equal `layout` index its entries alike."""

    leaf: int
    layout: Hashable
    tap: Tap
    zeros: jax.Array  # shaped like the result
    bias: int | None = None

    def with_bias(self, bias: View) -> Use:
        """A bias is the weights of one more, constant input. That saves a Gram matrix."""
        constant = jnp.ones_like(self.tap.inputs[..., :1]) * bias.scale
        inputs = jnp.concatenate([self.tap.inputs, constant], -1)
        return self._replace(tap=self.tap._replace(inputs=inputs), bias=bias.leaf)


class Product(NamedTuple):
    """The result of use number `use`, which only one operation reads."""

    value: jax.Array
    use: int


@dataclass
class Taps:
    """One tapped pass. `nudges` has an array for each use, in the order in which they are met."""

    nudges: Sequence[jax.Array] | None = None
    uses: list[Use] = field(default_factory=list)
    opaque: set[int] = field(default_factory=set)

    def run(self, jaxpr: Any, arguments: Sequence[View | jax.Array]) -> list[jax.Array]:
        results = self._call(jaxpr, arguments)
        self.opaque.update(result.leaf for result in results if isinstance(result, View))
        return list(map(_value, results))

    def factored(self, candidates: frozenset[int]) -> frozenset[int]:
        """The parameters for which this pass's uses give the whole gradient.

        A pass that views only these finds the same uses of them, since a product with two views
        made both opaque. A bias counts only if it and its weights are used nowhere else.
        """
        counts = Counter(leaf for use in self.uses for leaf in (use.leaf, use.bias))
        layouts = Counter(leaf for leaf, _ in {(use.leaf, use.layout) for use in self.uses})
        biases = {use.bias for use in self.uses}
        weights = {leaf for leaf in candidates - self.opaque - biases if layouts[leaf] <= 1}
        alone = (
            use.bias
            for use in self.uses
            if counts[use.leaf] == counts[use.bias] == 1 and use.leaf in weights
        )
        return frozenset(weights) | (candidates - self.opaque).intersection(alone)

    def _call(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        read_atoms = [*jaxpr.outvars, *(atom for e in jaxpr.eqns for atom in e.invars)]
        readers = Counter(atom for atom in read_atoms if not isinstance(atom, Literal))
        for equation in jaxpr.eqns:
            results = self._equation(jaxpr, equation, read(equation.invars))
            for atom, result in zip(equation.outvars, results, strict=True):
                shared = isinstance(result, Product) and readers[atom] > 1
                values[atom] = result.value if shared else result
        return read(jaxpr.outvars)

    def _equation(self, jaxpr: Any, equation: Any, operands: list[Any]) -> list[Any]:
        name, values = equation.primitive.name, list(map(_value, operands))
        views = [at for at, operand in enumerate(operands) if isinstance(operand, View)]
        if name == "jit" and views:
            inner = [operands[at] if at in views else value for at, value in enumerate(values)]
            return self._call(equation.params["jaxpr"], inner)
        results = _evaluate(jaxpr, equation, values)
        if name == "stop_gradient":
            return results
        if len(views) == len(results) == 1 and jnp.issubdtype(results[0].dtype, jnp.floating):
            followed = self._follow(name, equation.params, operands, views[0], results[0])
            if followed is not None:
                return [followed]
        self.opaque.update(operands[at].leaf for at in views)
        return results

    def _follow(self, name: str, options: Any, operands: list[Any], side: int, result: Any) -> Any:
        """The result of an operation on the view `operands[side]`, or None if that is opaque."""
        view, other = operands[side], operands[1 - side] if len(operands) == 2 else None
        if name == "add" and isinstance(other, Product):
            use = self.uses[other.use]
            if view.value.shape != use.tap.bias_shape:
                return None
            self.uses[other.use] = use.with_bias(view)
            return result
        if name not in TAPS:
            return _moved(view, name, options, side, _value(other), result)
        if (tap := TAPS[name](options, side, view.value, _value(other))) is None:
            return None
        at, tap = len(self.uses), tap._replace(inputs=tap.inputs * view.scale)
        self.uses.append(Use(view.leaf, (view.moves, tap.layout), tap, jnp.zeros_like(result)))
        return Product(result if self.nudges is None else result + self.nudges[at], at)


def _value(operand: Any) -> Any:
    return operand.value if isinstance(operand, View | Product) else operand


def _evaluate(jaxpr: Any, equation: Any, values: list[Any]) -> list[jax.Array]:
    """Runs the equation as a jaxpr of its own, which leaves each primitive's calling to JAX."""
    pairs = zip(equation.invars, values, strict=True)
    given = {atom: value for atom, value in pairs if not isinstance(atom, Literal)}
    alone = type(jaxpr)(
        [], list(given), equation.outvars, [equation], equation.effects, jaxpr.debug_info
    )
    return jaxpr_as_fun(ClosedJaxpr(alone, []))(*given.values())


def _moved(view: View, name: str, options: Any, side: int, other: Any, result: Any) -> View | None:
    """The result as a view of the same parameter, if it is one."""
    if result.size != view.value.size:
        return None
    view = view._replace(value=result)
    if name in REARRANGING:
        return view._replace(moves=(*view.moves, (name, str(options))))
    if name in ("convert_element_type", "copy"):
        return view
    if name == "mul" and np.ndim(other) == 0:
        return view._replace(scale=view.scale * other)
    if name == "div" and np.ndim(other) == 0 and side == 0:
        return view._replace(scale=view.scale / other)
    return None


def _dense(options: Any, side: int, weights: jax.Array, x: jax.Array) -> Tap:
    """`dot_general`, whose result has the batch axes, then those left of each operand."""
    contracted, batch = options["dimension_numbers"]
    summed, sets = contracted[1 - side], batch[1 - side]
    free = [axis for axis in range(x.ndim) if axis not in (*sets, *summed)]
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (sets, free, summed)]

    def arrange(cotangent: jax.Array) -> jax.Array:
        if side == 1:
            return cotangent.reshape(*shape[:2], -1)
        return cotangent.reshape(shape[0], -1, shape[1]).mT

    layout = "dense", tuple(contracted[side]), tuple(batch[side])
    units = [size for axis, size in enumerate(weights.shape) if axis not in contracted[side]]
    ones = [1] * len(free)
    bias_shape = None if sets else (*ones, *units) if side == 1 else (*units, *ones)
    inputs = jnp.transpose(x, (*sets, *free, *summed)).reshape(shape)
    return Tap(layout, inputs, arrange, bias_shape)


def _convolution(options: Any, side: int, weights: jax.Array, x: jax.Array) -> Tap | None:
    """`conv_general_dilated`, as a product with the contents of each window."""
    if side != 1 or options["feature_group_count"] != 1 or options["batch_group_count"] != 1:
        return None
    inputs_spec, weights_spec, result_spec = options["dimension_numbers"]

    def channels_last(array: jax.Array, spec: Sequence[int]) -> jax.Array:
        return jnp.transpose(array, (spec[0], *spec[2:], spec[1]))

    spread = zip(options["padding"], options["lhs_dilation"], strict=True)
    edges = [(0, 0, 0), *((*padding, gap - 1) for padding, gap in spread), (0, 0, 0)]
    x = jax.lax.pad(channels_last(x, inputs_spec), np.zeros((), x.dtype), edges)
    window = [weights.shape[axis] for axis in weights_spec[2:]]
    axes = zip(
        x.shape[1:-1], window, options["rhs_dilation"], options["window_strides"], strict=True
    )
    places = [
        [slice(at * gap, extent - (size - 1 - at) * gap, stride) for at in range(size)]
        for extent, size, gap, stride in axes
    ]
    patches = jnp.concatenate([x[:, *place] for place in itertools.product(*places)], -1)
    inputs = patches.reshape(1, -1, patches.shape[-1])

    def arrange(cotangent: jax.Array) -> jax.Array:
        return channels_last(cotangent, result_spec).reshape(*inputs.shape[:2], -1)

    return Tap(("convolution", tuple(weights_spec)), inputs, arrange)


TAPS: dict[str, Callable] = {"dot_general": _dense, "conv_general_dilated": _convolution}
