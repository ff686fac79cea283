"""How a tile's pairs of positions are stored, and the spatial operations on each layout.

After the two example axes, the array of an H x W image has these axes:

    equal positions   (H, W)         the pairs (p, p)
    all pairs         (H, H, W, W)
    one band          (H, W, W)      row h of one input against row (h + offset) % period
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.limit.steps import Shape
from nnkernels.limit.windows import Slide, add_up, pad, take_or_zero, taps, window_mean

EXAMPLE_AXES = 2
FUSED_PLACES = 9  # in larger windows, storing the sum along one axis beats recomputing it


class Band(NamedTuple):
    offset: Any
    period: int

    def partners(self, rows: int) -> jax.Array:
        """The second input's row for each of the first's. One past the edge marks a void."""
        return (jnp.arange(rows) + self.offset) % self.period


@dataclass(frozen=True)
class Layout:
    shape: Shape
    all_pairs: bool
    band: Band | None = None

    def axes(self, spatial_axis: int) -> tuple[int, ...]:
        """The one or two array axes that stand for a spatial axis."""
        if not self.all_pairs or (self.band and spatial_axis == 0):
            return (EXAMPLE_AXES + spatial_axis,)
        first = EXAMPLE_AXES + 2 * spatial_axis - (self.band is not None)
        return (first, first + 1)

    def spread(self, values: jax.Array, side: int) -> jax.Array:
        """Line up one input's values, shaped (a, b, *shape), with this layout's axes.

        `side` is 0 for the first input and 1 for the second.
        """
        if self.band and side == 1:
            values = jnp.take(values, self.band.partners(self.shape[0]), EXAMPLE_AXES, mode="clip")
        pairs = [axes for axes in map(self.axes, range(len(self.shape))) if len(axes) == 2]
        return jnp.expand_dims(values, [axes[1 - side] for axes in pairs])

    def extract(self, array: jax.Array, target: Layout) -> jax.Array:
        """The part of an array that `target` holds. Pairs that this layout omits count as 0."""
        if target.all_pairs and not self.all_pairs:
            return target.spread(array, 0) * target.same_position()
        if target.band:
            rows = np.arange(self.shape[0])
            partners = jnp.minimum(target.band.partners(len(rows)), len(rows) - 1)
            return array[:, :, rows, partners]
        if self.all_pairs and not target.all_pairs:
            for _ in self.shape:  # each diagonal moves to the end, which keeps their order
                array = jnp.diagonal(array, axis1=EXAMPLE_AXES, axis2=EXAMPLE_AXES + 1)
        return array

    def same_position(self) -> jax.Array:
        """Whether p = q, lined up with this layout's axes."""
        index = jnp.arange(math.prod(self.shape)).reshape(1, 1, *self.shape)
        return self.spread(index, 0) == self.spread(index, 1)

    def gather(
        self, array: jax.Array, indices: tuple[tuple[int, ...], ...], shape: Shape
    ) -> jax.Array:
        for spatial_axis, chosen in enumerate(indices):
            size = self.shape[spatial_axis]
            if chosen != tuple(range(size)):
                for axis in self.axes(spatial_axis):
                    array = take_or_zero(array, chosen, axis)
        sizes = np.repeat(shape, 2 if self.all_pairs else 1).astype(int)
        return array.reshape(*array.shape[:EXAMPLE_AXES], *sizes)

    def after(self, slides: tuple[Slide, ...]) -> Layout:
        """The layout of what a window with these slides gives."""
        stride = slides[0].stride
        band = self.band and Band(self.band.offset // stride, self.band.period // stride)
        return replace(self, shape=tuple(slide.outputs for slide in slides), band=band)

    def shared_window_mean(self, array: jax.Array, slides: tuple[Slide, ...]) -> jax.Array:
        """mean_d array(sp + d, sq + d), as shifted adds along one axis at a time."""
        places = math.prod(slide.window for slide in slides)
        array = pad(array, {a: slide for i, slide in enumerate(slides) for a in self.axes(i)})
        for axis, slide in reversed(list(enumerate(slides))):
            terms = taps(array, self.axes(axis), slide)
            if axis == 0 and (band := self.after(slides).band) and not slide.circular:
                # Padding zeroes the first input's rows; the second's meet the edge elsewhere.
                corner = band.partners(slide.outputs) * slide.stride - slide.before
                terms = [_where_inside(t, corner + d, slide.size) for d, t in enumerate(terms)]
            array = add_up(terms)
            if places > FUSED_PLACES and axis > 0:
                array = jax.lax.optimization_barrier(array)
        return array * (1 / places)

    def pool(self, array: jax.Array, slides: dict[int, Slide]) -> jax.Array:
        """Average each input's windows along the given spatial axes."""
        for spatial_axis, slide in slides.items():
            for axis in self.axes(spatial_axis):
                array = window_mean(array, axis, slide)
        return array

    def mean(self, array: jax.Array) -> jax.Array:
        """The mean over what this layout holds or, for a band, its share of the grid's mean."""
        if not self.band:
            return array.mean(range(EXAMPLE_AXES, array.ndim))
        rows = self.shape[0]
        row_means = array.mean(range(EXAMPLE_AXES + 1, array.ndim))
        return _where_inside(row_means, self.band.partners(rows), rows).mean(-1) / rows


def _where_inside(array: jax.Array, rows: jax.Array, size: int) -> jax.Array:
    inside = (rows >= 0) & (rows < size)
    return jnp.where(jnp.expand_dims(inside, range(1, array.ndim - EXAMPLE_AXES)), array, 0)


def join_bands(
    bands: jax.Array, offsets: tuple[int, ...], period: int, mirrored: bool
) -> jax.Array:
    """The grid that stacked bands make up. Pairs that no band holds get finite filler or, if
    `mirrored`, the entries of their opposites.
    """
    rows = np.arange(bands.shape[1 + EXAMPLE_AXES])
    band_of_offset = np.zeros(period, int)
    band_of_offset[list(offsets)] = np.arange(len(offsets))
    offset_of_pair = (rows - rows[:, None]) % period
    grid = jnp.moveaxis(bands, 0, EXAMPLE_AXES)[:, :, band_of_offset[offset_of_pair], rows[:, None]]
    if not mirrored:
        return grid
    held = np.expand_dims(np.isin(offset_of_pair, offsets), tuple(range(2, grid.ndim - 2)))
    exchanged = (axis ^ 1 for axis in range(EXAMPLE_AXES, grid.ndim))
    return jnp.where(held, grid, grid.transpose(0, 1, *exchanged))


def as_matrices(grid: jax.Array) -> jax.Array:
    """All pairs, shaped (a, b, H, H, W, W), as (a, b, H W, H W)."""
    order = (0, 1, *range(EXAMPLE_AXES, grid.ndim, 2), *range(EXAMPLE_AXES + 1, grid.ndim, 2))
    positions = math.prod(grid.shape[EXAMPLE_AXES::2])
    return grid.transpose(order).reshape(*grid.shape[:EXAMPLE_AXES], positions, positions)


def as_grid(matrices: jax.Array, shape: Shape) -> jax.Array:
    """The inverse of `as_matrices`."""
    order = [
        EXAMPLE_AXES + axis + side * len(shape) for axis in range(len(shape)) for side in (0, 1)
    ]
    return matrices.reshape(*matrices.shape[:EXAMPLE_AXES], *shape, *shape).transpose(0, 1, *order)
