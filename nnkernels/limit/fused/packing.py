"""Lays a pytree of arrays out as a few flat ones, and reads entries back inside the program."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from nnkernels.limit.fused.machine import LANES, SIDE, Code, Index, Unfusable, Vector, number_type

TYPES: tuple[np.dtype, ...] = (np.dtype(np.float32), np.dtype(np.float64))


@dataclass(frozen=True)
class Entry:
    """Where one array lies in the flat array of its type."""

    dtype: np.dtype
    start: int
    shape: tuple[int, ...]

    def place(self, index: Sequence[Index | int], code: Code) -> Index:
        """Axes of length one broadcast."""
        place = code.index(0)
        for at, size in zip(index, self.shape, strict=True):
            place = place * size + at if size > 1 else place
        return place + self.start


def entries(tree: Any) -> tuple[Any, dict[np.dtype, int]]:
    """The tree with an `Entry` for each array's description, and the flat arrays' lengths."""
    lengths = dict.fromkeys(TYPES, 0)

    def entry(leaf: Any) -> Entry:
        start = lengths.get(leaf.dtype, 0)
        lengths[leaf.dtype] = start + math.prod(leaf.shape)
        return Entry(leaf.dtype, start, leaf.shape)

    return jax.tree.map(entry, tree), lengths


def packed(tree: Any) -> tuple[jax.Array, ...]:
    """A flat array for each of `TYPES`. Other leaves are left out."""
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    kinds = ([leaf for leaf in leaves if leaf.dtype == dtype] for dtype in TYPES)
    return tuple(jnp.concatenate(own) if own else jnp.zeros(1, np.float32) for own in kinds)


@dataclass(frozen=True)
class Source:
    """Packed arrays: hyperparameters, or else the blocks of the first or the second inputs."""

    code: Code
    pointers: Sequence[Any]
    lengths: dict[np.dtype, int]
    side: int | None = None

    def reader(self, entry: Entry, index: Sequence[Index | int], block: Any = None) -> Any:
        return functools.partial(self._read, entry, index, block)

    def _read(self, entry: Entry, index: Sequence[Index | int], block: Any) -> Vector:
        if entry.dtype not in TYPES:
            raise Unfusable(entry.dtype)
        code, place = self.code, entry.place(index, self.code)
        if self.side is None:
            width, lanes = 1, [0] * LANES
        else:
            width, lanes = SIDE, np.divmod(np.arange(LANES), SIDE)[self.side].tolist()
            place += block * self.lengths[entry.dtype]
        kind = ir.VectorType(number_type(entry.dtype), width)
        address = code.address(self.pointers[TYPES.index(entry.dtype)], kind, place)
        return code.lanes(code.read_input(address, kind), lanes)
