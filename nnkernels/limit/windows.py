"""The geometry of a sliding window, and its sum as shifted adds."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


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


def pad(array: jax.Array, slides: Mapping[int, Slide]) -> jax.Array:
    """Extend the given axes with zeros or, for circular slides, with the opposite edge."""
    widths = [(0, 0)] * array.ndim
    for axis, slide in slides.items():
        widths[axis] = (slide.before, slide.after)
    circular = any(slide.circular for slide in slides.values())
    return jnp.pad(array, widths, mode="wrap" if circular else "constant")


def taps(padded: jax.Array, axes: Sequence[int], slide: Slide) -> list[jax.Array]:
    """What each place in the window sees, as the window moves along all of `axes` at once."""
    span = (slide.outputs - 1) * slide.stride + 1
    strides = [slide.stride if a in axes else 1 for a in range(padded.ndim)]
    return [
        jax.lax.slice(
            padded,
            [place if a in axes else 0 for a in range(padded.ndim)],
            [place + span if a in axes else size for a, size in enumerate(padded.shape)],
            strides,
        )
        for place in range(slide.window)
    ]


def take_or_zero(array: jax.Array, indices: Sequence[int], axis: int) -> jax.Array:
    """`jnp.take`, with zeros for the index -1."""
    chosen = np.array(indices)
    if chosen.min() < 0:
        array = jnp.pad(array, [(0, int(a == axis)) for a in range(array.ndim)])
    return jnp.take(array, chosen % array.shape[axis], axis, mode="clip")


def add_up(arrays: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, arrays)


def window_mean(array: jax.Array, axis: int, slide: Slide) -> jax.Array:
    """The mean of each window along one axis. Padding counts towards the window's size."""
    return add_up(taps(pad(array, {axis: slide}), [axis], slide)) * (1 / slide.window)


def patches(images: jax.Array, slides: Sequence[Slide]) -> jax.Array:
    """Channels-last images with each window's contents, in row-major order, as the channels."""
    images = pad(images, dict(enumerate(slides, start=1)))
    for axis, slide in reversed(list(enumerate(slides, start=1))):
        images = jnp.concatenate(taps(images, [axis], slide), axis=-1)
    return images
