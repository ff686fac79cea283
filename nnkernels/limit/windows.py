"""The geometry of a sliding window, and its sum as shifted adds."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Slide:
    """A window's path along one axis of `size` positions, padded `before` and `after`."""

    size: int
    window: int
    stride: int
    before: int
    after: int
    circular: bool

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.window) // self.stride + 1


def pad(array: jax.Array, axes: Sequence[int], slide: Slide) -> jax.Array:
    """Extend each of `axes` with zeros or, for a circular slide, with the opposite edge."""
    widths = [(slide.before, slide.after) if a in axes else (0, 0) for a in range(array.ndim)]
    return jnp.pad(array, widths, mode="wrap" if slide.circular else "constant")


def taps(array: jax.Array, axes: Sequence[int], slide: Slide) -> list[jax.Array]:
    """What each place in the window sees, as the window moves along all of `axes` at once."""
    padded = pad(array, axes, slide)
    span = (slide.outputs - 1) * slide.stride + 1
    strides = [slide.stride if a in axes else 1 for a in range(array.ndim)]
    return [
        jax.lax.slice(
            padded,
            [place if a in axes else 0 for a in range(array.ndim)],
            [place + span if a in axes else size for a, size in enumerate(array.shape)],
            strides,
        )
        for place in range(slide.window)
    ]


def add_up(arrays: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def window_mean(array: jax.Array, axis: int, slide: Slide) -> jax.Array:
    """The mean of each window along one axis. Padding counts towards the window's size."""
    return add_up(taps(array, [axis], slide)) * (1 / slide.window)
