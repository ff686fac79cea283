"""Kernels of any function at given parameters, and its expansions in them."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import require_finite, row_blocks
from nnkernels.finite import expansions
from nnkernels.finite.empirical import EmpiricalNTK
from nnkernels.finite.model import NOT_FINITE
from nnkernels.nt.arguments import (
    BOTH,
    Axes,
    Get,
    answer,
    are_same,
    as_axes,
    for_each_set,
    is_absent,
    precision_of,
    wanted,
)
from nnkernels.nt.by_example import ByExample
from nnkernels.precision import HIGHEST
from nnkernels.progress import track

GRADIENT_ENTRIES = 2**25  # held at a time, where examples interact


class NtkImplementation(enum.IntEnum):
    """All four are the same here: the cheapest way is chosen for each layer."""

    AUTO = 0
    JACOBIAN_CONTRACTION = 1
    NTK_VECTOR_PRODUCTS = 2
    STRUCTURED_DERIVATIVES = 3


def linearize(f: Callable, params: Any) -> Callable:
    return expansions.linearise(f, params)


def taylor_expand(f: Callable, params: Any, degree: int) -> Callable:
    return expansions.taylor_expand(f, params, degree)


def empirical_nngp_fn(f: Callable, trace_axes: Axes = (-1,), diagonal_axes: Axes = ()) -> Callable:
    """Products of outputs: averaged over `trace_axes`, and at equal places on `diagonal_axes`."""

    def product(first: Any, second: Any) -> jax.Array:
        left, right, kept, size = _subscripts(first.shape, trace_axes, diagonal_axes)
        return _finite(jnp.einsum(first, left, second, right, kept, precision=HIGHEST) / size)

    def nngp_fn(x1: Any, x2: Any, params: Any, **apply_fn_kwargs: Any) -> Any:
        options1, options2 = _options(apply_fn_kwargs, x1, x2)
        first = f(params, x1, **options1)
        return jax.tree.map(product, first, first if is_absent(x2) else f(params, x2, **options2))

    return nngp_fn


def empirical_ntk_fn(
    f: Callable,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    vmap_axes: Any = None,
    implementation: int = NtkImplementation.JACOBIAN_CONTRACTION,
    _j_rules: bool = True,
    _s_rules: bool = True,
    _fwd: bool | None = None,
) -> Callable:
    """`nk.EmpiricalNTK` if f treats each example alone. Under `jit`, `vmap_axes` must say so."""
    NtkImplementation(implementation)

    def ntk_fn(x1: Any, x2: Any, params: Any, **apply_fn_kwargs: Any) -> Any:
        x2, options = None if is_absent(x2) else x2, _options(apply_fn_kwargs, x1, x2)
        outputs, structure = jax.tree.flatten(jax.eval_shape(lambda: f(params, x1, **options[0])))
        parts = ByExample.split(f, params, (x1, x2), options, vmap_axes)

        def for_output(index: int, shape: tuple[int, ...]) -> jax.Array:
            left, right, kept, size = _subscripts(shape, trace_axes, diagonal_axes)
            if parts is None:
                whole = _by_products(f, params, (x1, x2), options, index)
                return _finite(jnp.einsum(whole, [*left, *right], kept) / size)
            apply, variables, rows1, rows2 = parts
            apply = dataclasses.replace(apply, output=index)
            kernel = EmpiricalNTK(apply, variables, dtype=precision_of(params, x1))
            row1, row2 = (labels.pop(apply.out_axes[index]) for labels in (left, right))
            if not set(left) & set(kept):
                whole = kernel(rows1, rows2)
                size = 1 if row1 in kept else shape[apply.out_axes[index]]
                return jnp.einsum(whole, [row1, row2], kept) / size
            sizes = np.delete(shape, apply.out_axes[index])
            whole = kernel.full(rows1, rows2)
            whole = whole.reshape(*whole.shape[:2], *sizes, *sizes)
            return jnp.einsum(whole, [row1, row2, *left, *right], kept) / size

        return jax.tree.unflatten(
            structure, [for_output(i, o.shape) for i, o in enumerate(outputs)]
        )

    return ntk_fn


def empirical_kernel_fn(
    f: Callable, trace_axes: Axes = (-1,), diagonal_axes: Axes = (), *ntk: Any, **ntk_options: Any
) -> Callable:
    """Both kernels. The further arguments are those of `empirical_ntk_fn`."""
    fns = {
        "nngp": empirical_nngp_fn(f, trace_axes, diagonal_axes),
        "ntk": empirical_ntk_fn(f, trace_axes, diagonal_axes, *ntk, **ntk_options),
    }

    def kernel_fn(x1: Any, x2: Any, get: Get, params: Any, **apply_fn_kwargs: Any) -> Any:
        names = wanted(get, BOTH)
        return jax.tree.map(
            lambda *own: answer("EmpiricalKernel", get, dict(zip(names, own, strict=True))),
            *(fns[name](x1, x2, params, **apply_fn_kwargs) for name in names),
        )

    return kernel_fn


def empirical_ntk_vp_fn(f: Callable, x1: Any, x2: Any, params: Any, **apply_fn_kwargs: Any) -> Any:
    """The product of the whole NTK with an array shaped like the outputs at x2."""
    return _product(f, params, (x1, x2), _options(apply_fn_kwargs, x1, x2))


def _product(f: Callable, params: Any, sets: tuple, options: tuple) -> Callable:
    x1, x2 = sets[0], sets[0 if is_absent(sets[1]) else 1]

    def ntk_vp_fn(cotangents: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            step = jax.vjp(lambda p: f(p, x2, **options[1]), params)[1](cotangents)
            return jax.jvp(lambda p: f(p, x1, **options[0]), (params,), step)[1]

    return ntk_vp_fn


def _by_products(f: Callable, params: Any, sets: tuple, options: tuple, index: int) -> jax.Array:
    """The whole NTK of one output, column by column. It has x1's axes, and then x2's."""

    def output(*args: Any, **kwargs: Any) -> Any:
        return jax.tree.leaves(f(*args, **kwargs))[index]

    x2 = sets[0 if sets[1] is None else 1]
    like = jax.eval_shape(lambda: output(params, x2, **options[1]))
    columns = jax.vmap(_product(output, params, sets, options), out_axes=-1)
    each = sum(np.size(leaf) for leaf in jax.tree.leaves((params, sets))) + like.size
    blocks = row_blocks(np.arange(like.size), max(1, GRADIENT_ENTRIES // each))
    units = (
        jax.nn.one_hot(b, like.size, dtype=like.dtype).reshape(-1, *like.shape) for b in blocks
    )
    whole = jnp.concatenate([*track(map(columns, units), len(blocks), "Columns")], -1)
    return whole.reshape(*whole.shape[:-1], *like.shape)


def _subscripts(shape: tuple[int, ...], traced: Axes, diagonal: Axes) -> tuple:
    """Labels for einsum of two outputs and of their kernel, and how many terms are averaged."""
    traced, diagonal = as_axes(traced, len(shape)), as_axes(diagonal, len(shape))
    if set(traced) & set(diagonal):
        raise ValueError("An axis cannot be in both trace_axes and diagonal_axes.")
    left = [2 * axis for axis in range(len(shape))]
    right = [2 * axis + (axis not in (*traced, *diagonal)) for axis in range(len(shape))]
    kept = sorted({*left, *right} - {2 * axis for axis in traced})
    return left, right, kept, math.prod(shape[axis] for axis in traced)


def _options(options: dict[str, Any], x1: Any, x2: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two different sets get different random keys, and equal ones the same."""
    first, second = for_each_set(options)
    if options.get("rng") is None or is_absent(x2):
        return first, first if is_absent(x2) else second
    repeated = jnp.all(first["rng"] == second["rng"])
    fresh = jax.lax.select(repeated, jax.random.fold_in(second["rng"], 1), second["rng"])
    return first, second | {"rng": jax.lax.select(are_same(x1, x2), first["rng"], fresh)}


def _finite(kernel: jax.Array) -> jax.Array:
    return require_finite(kernel, NOT_FINITE, ValueError)
