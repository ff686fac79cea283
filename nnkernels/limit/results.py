"""What the engine returns."""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax


class Kernels(NamedTuple):
    """The NNGP and the NTK, each of shape (n1, n2).

    An output that keeps its spatial axes adds two axes for each: (n1, n2, H, H, W, W).
    """

    nngp: jax.Array
    ntk: jax.Array


class MonteCarloKernels(NamedTuple):
    """Means over random draws, and their standard errors, which are infinite after one draw."""

    nngp: jax.Array
    ntk: jax.Array
    nngp_stderr: jax.Array
    ntk_stderr: jax.Array


class LayerKernels(eqx.Module):
    """Both kernels after each layer, with shape (layers, n1, n2). Indexing gives one layer's.

    A layer with spatial axes shows its mean over equal positions, as if Flatten followed it.
    """

    nngp: jax.Array
    ntk: jax.Array
    names: tuple[str, ...] = eqx.field(static=True)
    has_weights: tuple[bool, ...] = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, layer: int) -> Kernels:
        layer = range(len(self))[layer]  # JAX would clip an index that is out of range
        return Kernels(self.nngp[layer], self.ntk[layer])

    def __iter__(self) -> Iterator[Kernels]:
        return map(self.__getitem__, range(len(self)))
