"""A function in neural-tangents' conventions, as the native `apply(params, rows)`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import count_rows, is_traced
from nnkernels.finite.model import Model
from nnkernels.nt.arguments import precision_of


@dataclasses.dataclass(frozen=True)
class ByExample:
    """It holds no arrays, so equal ones share their compilations.

    A row has an example's inputs, its share of the mapped keyword arguments, and its set's number.
    The other keyword arguments are among the variables if they are arrays, and else `static`.
    """

    f: Callable
    in_axes: tuple[int, ...]
    out_axes: tuple[int, ...]
    static: tuple[tuple[Any, ...], Any]
    is_declared: bool
    output: int | None = None

    @classmethod
    def split(cls, f: Callable, params: Any, sets: tuple, options: tuple, vmap_axes: Any) -> Any:
        """This, its variables and both sets' rows, or None if the examples might interact."""
        outputs = jax.eval_shape(lambda: f(params, sets[0], **options[0]))
        is_declared = vmap_axes is not None
        declared: Any = vmap_axes if is_declared else 0
        three = isinstance(declared, tuple) and len(declared) == 3
        x_axes, out_axes, option_axes = declared if three else (declared, declared, {})
        if isinstance(option_axes, int):
            option_axes = dict.fromkeys(options[0], option_axes)
        mapped = {name: axes for name, axes in (option_axes or {}).items() if axes is not None}
        if (
            x_axes is None
            or out_axes is None
            or (not is_declared and is_traced(params, sets, options))
        ):
            return None
        shared = [{k: v for k, v in own.items() if k not in mapped} for own in options]
        arrays, static = zip(*(eqx.partition(own, eqx.is_array) for own in shared), strict=True)
        if jax.tree.map(np.shape, arrays[0]) != jax.tree.map(np.shape, arrays[1]):
            return None
        statics = [
            (tuple(leaves), structure) for leaves, structure in map(jax.tree.flatten, static)
        ]
        given = [
            (x, {name: own[name] for name in mapped}) for x, own in zip(sets, options, strict=True)
        ]
        in_axes, outer = _each_leaf((x_axes, mapped), given[0]), _each_leaf(out_axes, outputs)
        if statics[0] != statics[1] or None in (*in_axes, *outer):
            return None
        apply = cls(f, in_axes, outer, statics[0], is_declared)
        rows = [None if x[0] is None else apply._rows(x, side) for side, x in enumerate(given)]
        variables = {"params": params, "options": arrays}
        if not is_declared and apply._mixes(variables, rows, outputs):
            return None
        return apply, variables, *rows

    def __call__(self, variables: Any, rows: Any) -> Any:
        """Declared examples are kept apart by `vmap`. Others are left to show whether they mix."""
        if not self.is_declared:
            return self._on_batch(variables, rows)
        singles = jax.tree.map(lambda leaf: leaf[:, None], rows)
        return jax.tree.map(
            lambda a: a[:, 0], jax.vmap(self._on_batch, (None, 0))(variables, singles)
        )

    def _on_batch(self, variables: Any, rows: Any) -> Any:
        given, sides = rows
        leaves, structure = jax.tree.flatten(given)
        x, mapped = jax.tree.unflatten(
            structure, map(jnp.moveaxis, leaves, [0] * len(leaves), self.in_axes, strict=True)
        )
        arrays = jax.tree.map(
            lambda *both: jax.lax.select_n(sides[0], *both), *variables["options"]
        )
        shared = eqx.combine(arrays, self.static[1].unflatten(self.static[0]))
        outputs = jax.tree.leaves(self.f(variables["params"], x, **mapped, **shared))
        moved = [jnp.moveaxis(a, axis, 0) for a, axis in zip(outputs, self.out_axes, strict=True)]
        return moved if self.output is None else moved[self.output]

    def _rows(self, given: Any, side: int) -> Any:
        leaves, structure = jax.tree.flatten(given)
        moved = [
            jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, self.in_axes, strict=True)
        ]
        return jax.tree.unflatten(structure, moved), np.full(len(moved[0]), side, np.int32)

    def _mixes(self, variables: Any, rows: list[Any], outputs: Any) -> bool:
        n = count_rows(rows[0])
        if any(len(leaf) != n for leaf in jax.tree.leaves((rows[0], outputs))):
            return True
        model = Model(self, variables, dtype=precision_of(variables["params"], rows[0]))
        try:
            return bool(model.mixes_examples(*rows))
        except TypeError, ValueError:  # f works only at the batch's own size
            return True


def _each_leaf(axes: Any, tree: Any) -> tuple[Any, ...]:
    """An axis for each array, counted from the front, or None if it has no such axis."""
    whole = jax.tree.broadcast(axes, tree, is_leaf=lambda axis: axis is None)
    pairs = zip(jax.tree.leaves(whole, lambda a: a is None), jax.tree.leaves(tree), strict=False)
    return tuple(
        None if axis is None or not leaf.ndim else axis % leaf.ndim for axis, leaf in pairs
    )
