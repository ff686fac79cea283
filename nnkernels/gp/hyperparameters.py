"""A model's hyperparameters by name, and as the unconstrained vector that an optimiser moves."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import frozen
from nnkernels.kernels.tuning import Glimpse, Tunable

REACH = math.log(1e8)  # how far a positive value may move from its start


class Hyperparameter(NamedTuple):
    name: str  # its path, such as "kernel.first.lengthscale"
    value: Any
    owner: Tunable
    group: str | None  # values of one group share a factor

    @property
    def field(self) -> str:
        return self.name.rpartition(".")[2]


def find(owner: Tunable, prefix: str = "") -> Iterator[Hyperparameter]:
    """All that `fit` can tune."""
    leaves, _ = jax.tree.flatten_with_path(
        owner, lambda n: n is not owner and isinstance(n, Tunable)
    )
    declared = {prefix + f.name for f in dataclasses.fields(owner) if f.type in (float, "float")}
    for path, leaf in leaves:
        name, field = prefix + _name(path), _name(path[-1:])
        if isinstance(leaf, Tunable):
            yield from find(leaf, f"{name}.")
        elif isinstance(leaf, float) or eqx.is_inexact_array(leaf) or name in declared:
            if field in owner.shared:
                yield Hyperparameter(name, leaf, owner, prefix + field)
            elif len(path) == 1 and field not in owner.untuned:
                yield Hyperparameter(name, leaf, owner, None)


def values(model: Tunable) -> dict[str, Any]:
    return {found.name: found.value for found in find(model)}


def assign[T](model: T, new: Mapping[str, Any]) -> T:
    return jax.tree.map_with_path(lambda path, leaf: new.get(_name(path), leaf), model)


def plain(new: Mapping[str, Any]) -> dict[str, Any]:
    """The values as the constructors would make them."""
    return {name: frozen(value) for name, value in new.items()}


def free_names(model: Tunable, fixed: str | Iterable[str]) -> frozenset[str]:
    """The names that have none of `fixed` as a part."""
    names = list(values(model))
    free = set(names)
    for part in [fixed] if isinstance(fixed, str) else fixed:
        if not (held := {name for name in names if f".{part}." in f".{name}."}):
            raise ValueError(f"No hyperparameter has {part!r} in its name. They are {names}.")
        free -= held
    return frozenset(free)


class Space(eqx.Module):
    """A positive value is start * exp(t), and a signed one is start + unit * t."""

    starts: dict[str, Any]
    units: dict[str, Any]
    places: tuple[tuple[str, int, tuple[int, ...]], ...] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, model: Tunable, free: frozenset[str], data: Glimpse, per_layer: bool):
        self.starts, self.units, places, offsets, size = {}, {}, [], {}, 0
        for found in find(model):
            if found.name not in free:
                continue
            start = self.starts[found.name] = np.asarray(found.value, float)
            unit = found.owner.signed(data).get(found.field)
            if unit is not None or (start < 0).any():
                self.units[found.name] = np.asarray(np.abs(start).max() if unit is None else unit)
            key = found.group if found.group and not per_layer else found.name
            shape = () if found.group else start.shape
            if key not in offsets:
                offsets[key], size = size, size + math.prod(shape)
            places.append((found.name, offsets[key], shape))
        self.places, self.size = tuple(places), size

    def at(self, t: Any) -> dict[str, Any]:
        result = {}
        exp = np.exp if isinstance(t, np.ndarray) else jnp.exp
        for name, offset, shape in self.places:
            step, start = t[offset : offset + math.prod(shape)].reshape(shape), self.starts[name]
            result[name] = (
                start + self.units[name] * step if name in self.units else start * exp(step)
            )
        return result

    def slope(self, values: Mapping[str, Any], slopes: Mapping[str, Any]) -> np.ndarray:
        """The gradient in t, from those in the values."""
        total = np.zeros(self.size)
        for name, offset, shape in self.places:
            terms = np.ravel(slopes[name] * self.units.get(name, values[name]))
            total[offset : offset + math.prod(shape)] += terms if shape else terms.sum()
        return total

    @property
    def limits(self) -> np.ndarray:
        """The largest size of each entry of t."""
        limits = np.full(self.size, REACH)
        for name, offset, shape in self.places:
            if name in self.units:
                limits[offset : offset + math.prod(shape)] = np.inf
        return limits


def as_arguments[T](tree: T) -> T:
    """With arrays in place of floats, which `eqx.filter_jit` would compile anew for."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, float) else leaf, tree)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
