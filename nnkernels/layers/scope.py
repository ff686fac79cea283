"""What a finite network lends to its layers."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from nnkernels.inputs import Extras
from nnkernels.layers.masks import MaskMap
from nnkernels.layers.scales import Scales
from nnkernels.layers.signal import ArchitectureError


class Weights(Protocol):
    """An affine map with parameters of its own.

    A loop cannot call it. It adds `nudged` zeros beforehand, uses `product` inside, and passes all
    inputs to `record` afterwards, so that the NTK of the weights can be found.
    """

    def __call__(self, x: jax.Array) -> jax.Array: ...
    def product(self, x: jax.Array) -> jax.Array: ...
    def nudged(self, result: jax.Array) -> jax.Array: ...
    def record(self, x: jax.Array) -> None: ...


@dataclass
class Scope:
    """The state of a forward pass. Layers update `mask` and `wide` as their signals change.

    `keys` holds a random key for each example, if dropout is on. A `base_width` means muP.
    """

    width: int
    dtype: Any
    extras: Extras
    mask: jax.Array | None
    wide: bool = False
    learning_rate: float = 1
    keys: jax.Array | None = None
    base_width: int | None = None

    def weights(
        self,
        kind: str,
        scales: Scales,
        fan_in: tuple[int, ...],
        units: int,
        places: int | None = None,
        *,
        wide: bool | None = None,
        readout: bool = False,
    ) -> Weights:
        """Fresh parameters, named after `kind`: one set, or one for each of `places`.

        Their fan-in grows with the width if `wide`, or by default if the signal does. A `readout`
        gives the network's outputs.
        """
        raise ArchitectureError("this scope has no parameters.")

    def units(self, width_factor: float) -> int:
        return max(1, round(width_factor * self.width))

    def masked(self, x: jax.Array) -> jax.Array:
        if self.mask is None:
            return x
        return jnp.where(self.mask if self.mask.ndim == x.ndim else self.mask[..., None], x, 0)

    def move_mask(self, mask_map: MaskMap | None) -> None:
        if self.mask is not None and mask_map is not None:
            self.mask = mask_map(self.mask)


def widened(x: jax.Array, channels: int) -> jax.Array:
    """The channels repeated in turn, which keeps their kernel as `channels` grows."""
    if channels < x.shape[-1]:
        raise ArchitectureError(
            f"a skip from {x.shape[-1]} input channels needs at least that width, not {channels}."
        )
    return (
        x if channels == x.shape[-1] else jnp.tile(x, -(-channels // x.shape[-1]))[..., :channels]
    )


def refuse_outputs(outputs: int | None, what: str) -> None:
    if outputs is not None:
        raise ArchitectureError(
            f"the network ends in {what}, which cannot have {outputs} outputs. "
            "Add a final Dense(), or pass outputs=None."
        )
