"""What flows through the steps: a tile's inputs, and then their two kernels."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.limit.layouts import Layout
from nnkernels.limit.steps import Shape
from nnkernels.limit.windows import add_up
from nnkernels.precision import HIGHEST

FEW_CHANNELS = 8  # up to here, multiply-adds fuse better than a matrix product


class Tile(NamedTuple):
    """The NNGP and, only if it is wanted, the NTK, in a layout."""

    kernels: tuple[jax.Array, ...]
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def examples(self) -> tuple[int, ...]:
        return self.kernels[0].shape[:2]

    def map(self, fn: Callable[[jax.Array], jax.Array], layout: Layout) -> Tile:
        return Tile(tuple(map(fn, self.kernels)), layout)

    def at(self, layout: Layout) -> Tile:
        return self.map(lambda kernel: self.layout.extract(kernel, layout), layout)


class InputTile(NamedTuple):
    """Inputs shaped (n, channels, *shape), whose products are formed only in the layout needed.

    Without `second`, each input is paired with itself, and the second example axis has length 1.
    """

    first: jax.Array
    second: jax.Array | None
    with_ntk: bool
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return self.first.shape[2:]

    @property
    def examples(self) -> tuple[int, ...]:
        return len(self.first), 1 if self.second is None else len(self.second)

    def at(self, layout: Layout) -> Tile:
        """K = x1 · x2 / channels, and Θ = 0. For token ids, K says whether they are equal."""
        paired = self.second is None
        first = layout.spread(self.first, 0)
        second = layout.spread(self.first if self.second is None else self.second, 1)
        channels = first.shape[1]
        left, right = first[:, None], second[:, None] if paired else second[None]
        if first.dtype != self.dtype:
            product = (left == right)[:, :, 0].astype(self.dtype)
        elif channels <= FEW_CHANNELS:
            product = add_up([left[:, :, c] * right[:, :, c] for c in range(channels)])
        elif paired:
            product = jnp.einsum("ac...,ac...->a...", first, second, precision=HIGHEST)[:, None]
        else:
            product = jnp.einsum("ac...,bc...->ab...", first, second, precision=HIGHEST)
        nngp = product * (1 / channels)
        return Tile((nngp, jnp.zeros_like(nngp)) if self.with_ntk else (nngp,), layout)
