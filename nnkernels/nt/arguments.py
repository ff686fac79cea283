"""Conventions of neural-tangents that many of its functions share."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import is_traced
from nnkernels.precision import resolve_dtype

type Get = str | Iterable[str] | None
type Axes = int | Iterable[int]

BOTH = ("nngp", "ntk")


def wanted(get: Get, choices: Iterable[str]) -> tuple[str, ...]:
    """The names that `get` asks for. None asks for both kernels."""
    if get is None:
        return BOTH
    names = tuple(name.lower() for name in ([get] if isinstance(get, str) else get))
    if not names or len(set(names)) < len(names) or not set(names) <= set(choices):
        raise ValueError(f"get must name different ones of {tuple(choices)}, not {get!r}.")
    return names


def answer(kind: str, get: Get, values: Mapping[str, Any]) -> Any:
    """One value for a single name, and otherwise a named tuple."""
    if isinstance(get, str):
        return values[get.lower()]
    return _tuple_class(kind, tuple(values))(**values)


_tuple_class: Any = functools.cache(collections.namedtuple)


def for_each_set(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments for x1, and for x2. A tuple of two has one for each."""
    pairs = {name: value if is_pair(value) else (value, value) for name, value in options.items()}
    first, second = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return first, second


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def is_absent(x2: Any) -> bool:
    return not jax.tree.leaves(x2)


def are_same(x1: Any, x2: Any) -> Any:
    """Whether two sets hold equal values, so that they share their dropout masks."""
    if x1 is x2 or is_absent(x2):
        return True
    if jax.tree.map(np.shape, x1) != jax.tree.map(np.shape, x2):
        return False
    module = jnp if is_traced(x1, x2) else np
    equal = jax.tree.map(lambda a, b: module.array_equal(a, b, equal_nan=True), x1, x2)
    return jax.tree.reduce(lambda a, b: a & b, equal)


def precision_of(*trees: Any) -> np.dtype:
    """float32 if no floating-point array is wider, and else the widest that JAX's mode allows."""
    types = [leaf.dtype for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    sizes = [dtype.itemsize for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
    return resolve_dtype(np.float32 if max(sizes, default=8) <= 4 else None)


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted, and counted from the front."""
    given = [*axes] if isinstance(axes, Iterable) else [axes]
    if not all(-ndim <= axis < ndim for axis in given):
        raise ValueError(f"The axes {axes} do not fit an array with {ndim}.")
    return tuple(sorted({axis % ndim for axis in given}))
