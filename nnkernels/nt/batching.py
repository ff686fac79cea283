"""Any kernel function, block by block."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.checks import as_count, count_rows, take_rows
from nnkernels.nt.arguments import is_absent, is_pair
from nnkernels.nt.kernel import Kernel
from nnkernels.progress import track


def batch(
    kernel_fn: Callable, batch_size: int = 0, device_count: int = -1, store_on_device: bool = True
) -> Callable:
    """`kernel_fn` on blocks of `batch_size` rows, which need not divide the sets, on one device.

    A stax network's own kernel_fn cuts inputs into better tiles than any such size, so is left to.
    """
    as_count(batch_size, "batch_size", 0)

    def stored(result: Any) -> Any:
        return result if store_on_device else jax.device_put(result, jax.devices("cpu")[0])

    @functools.wraps(kernel_fn)
    def batched(x1_or_kernel: Any, x2: Any = None, *args: Any, **kwargs: Any) -> Any:
        parts = jax.tree.leaves(x1_or_kernel, _is_kernel)
        from_kernel = _is_kernel(parts[0])
        if not batch_size or (getattr(kernel_fn, "is_tiled", False) and not from_kernel):
            return stored(kernel_fn(x1_or_kernel, x2, *args, **kwargs))
        symmetric = parts[0].cov2 is None if from_kernel else is_absent(x2)
        sets = x1_or_kernel, x1_or_kernel if symmetric else x2
        sizes = parts[0].nngp.shape[:2] if from_kernel else map(count_rows, sets)
        rows, columns = (
            [slice(at, at + batch_size) for at in range(0, n, batch_size)] for n in sizes
        )

        def block(row: slice, column: slice) -> Any:
            options = {name: _cut(name, value, row, column) for name, value in kwargs.items()}
            if from_kernel:
                cut = jax.tree.map(lambda k: k.slice(row, column), x1_or_kernel, is_leaf=_is_kernel)
                return stored(kernel_fn(cut, None, *args, **options))
            return stored(
                kernel_fn(take_rows(sets[0], row), take_rows(sets[1], column), *args, **options)
            )

        grid = [[block(r, c) for c in columns] for r in track(rows, len(rows), "Batches")]
        join = functools.partial(_joined, len(columns), symmetric)
        return jax.tree.map(join, *(*blocks for blocks in grid), is_leaf=_is_kernel)

    return batched


def _is_kernel(node: Any) -> bool:
    return isinstance(node, Kernel)


def _cut(name: str, value: Any, row: slice, column: slice) -> Any:
    """Each block of a set has a random key of its own."""
    if name == "rng" and value is not None:
        keys = value if is_pair(value) else (value, value)
        return tuple(map(jax.random.fold_in, keys, (2 * row.start, 2 * column.start), strict=True))
    if is_pair(value) and all(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(value)):
        return take_rows(value[0], row), take_rows(value[1], column)
    return value


def _joined(columns: int, symmetric: bool, *blocks: Any) -> Any:
    """Blocks, row after row, as one array or one Kernel."""
    if not _is_kernel(first := blocks[0]):
        if jnp.ndim(first) < 2:
            raise ValueError("batch needs results whose first two axes are those of x1 and x2.")
        rows = itertools.batched(blocks, columns, strict=True)
        return jnp.concatenate([jnp.concatenate(row, 1) for row in rows])
    if not first.diagonal_batch:
        raise ValueError("Batches cannot give a Kernel with diagonal_batch=False.")

    def along(name: str, own: Any, axis: int = 0) -> Any:
        if vars(first)[name] is None or (symmetric and name.endswith("2")):
            return None
        return jnp.concatenate([vars(block)[name] for block in own], axis)

    nngp, ntk = (
        None
        if vars(first)[name] is None
        else _joined(columns, symmetric, *(vars(b)[name] for b in blocks))
        for name in ("nngp", "ntk")
    )
    return first.replace(
        nngp=nngp,
        ntk=ntk,
        cov1=along("cov1", blocks[::columns]),
        cov2=along("cov2", blocks[:columns]),
        mask1=along("mask1", blocks[::columns], first.batch_axis),
        mask2=along("mask2", blocks[:columns], first.batch_axis),
        x1_is_x2=len(blocks) == columns**2
        and jnp.array([b.x1_is_x2 for b in blocks[:: columns + 1]]).all(),
    ).shaped(first.shape1)
