"""Runs a plan on one tile, in JAX."""

import enum
import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.inputs import Extras
from nnkernels.limit.covariances import InputTile, Tile
from nnkernels.limit.layouts import Band, Layout, as_grid, as_matrices, join_bands
from nnkernels.limit.planner import Banded, Forked, Plan, Whole
from nnkernels.limit.steps import (
    Affine,
    Branches,
    Coupled,
    Decorrelate,
    Gather,
    Local,
    MeanOverPairs,
    MeanOverPositions,
    Pointwise,
    Pool,
    Repeat,
    SharedWindow,
    Snapshot,
    Step,
    Steps,
    shape_after,
    slots,
)

SCALAR = Layout((), all_pairs=False)


class Pairs(enum.Enum):
    """Which pairs of inputs a tile holds."""

    CROSS = enum.auto()  # each of one set with each of another
    OWN = enum.auto()  # each input with itself, on a second axis of length 1
    BATCH = enum.auto()  # one set with itself


@dataclass
class Pass:
    """One trip of a tile through the network.

    `statistics` maps each slot to its two inputs' statistics. Unless the pairs are CROSS it starts
    empty, and the pass fills it in from the tile and the inputs' `extras`. `history` collects the
    snapshots, with shape (snapshots, kernels, n1, n2).
    """

    statistics: dict[int, tuple[Any, Any]]
    pairs: Pairs
    extras: Extras = field(default_factory=Extras)
    history: jax.Array | None = None

    def run(self, plan: Plan, tile: Tile | InputTile) -> Tile:
        for stage in plan:
            match stage:
                case Whole():
                    tile = self._steps(stage.steps, tile.at(Layout(tile.shape, stage.all_pairs)))
                case Banded():
                    tile = self._banded(stage, tile)
                case Forked():
                    tile = merge([self.run(branch, tile) for branch in stage.plans], stage.product)
        assert isinstance(tile, Tile)
        return tile

    def _banded(self, stage: Banded, source: Tile | InputTile) -> Tile:
        if self.history is not None or not set(slots(stage.steps)) <= set(self.statistics):
            # Snapshots and variances are read at equal positions, which most bands lack.
            self._steps(stage.steps, source.at(Layout(source.shape, all_pairs=False)))
        slides = stage.closing.slides if isinstance(stage.closing, Pool) else ()
        other_axes = dict(list(enumerate(slides))[1:])

        @jax.checkpoint  # a gradient then holds the layers of one band, not of all
        def one_band(offset: jax.Array) -> list[jax.Array]:
            band = Band(offset * stage.stride, stage.period * stage.stride)
            start = source.at(Layout(source.shape, True, band))
            kernels, layout = replace(self, history=None)._steps(stage.steps, start)
            if isinstance(stage.closing, MeanOverPairs):
                return [layout.mean(kernel) for kernel in kernels]
            return [layout.pool(kernel, other_axes) for kernel in kernels]

        # An input with itself has K(p, q) = K(q, p), so each offset stands for its opposite too.
        mirrored = self.pairs is Pairs.OWN
        offsets = tuple(o for o in stage.offsets if not mirrored or 2 * o <= stage.period)
        bands = jax.lax.map(one_band, jnp.array(offsets))
        if isinstance(stage.closing, MeanOverPairs):
            counts = np.array([1 + (-o % stage.period not in offsets) for o in offsets], np.int8)
            return Tile(tuple((counts[:, None, None] * own).sum(0) for own in bands), SCALAR)
        grid = Layout(shape_after(stage.steps, source.shape), all_pairs=True)
        tile = Tile(tuple(join_bands(b, offsets, stage.period, mirrored) for b in bands), grid)
        if slides:
            return tile.map(lambda kernel: grid.pool(kernel, {0: slides[0]}), grid.after(slides))
        return tile

    def _steps(self, steps: Steps, tile: Tile) -> Tile:
        for step in steps:
            tile = self._step(step, tile)
        return tile

    def _step(self, step: Step, tile: Tile) -> Tile:
        layout = tile.layout
        match step:
            case Affine():
                return entrywise(tile, step)
            case SharedWindow(slides=slides):
                return tile.map(
                    lambda k: layout.shared_window_mean(k, slides), layout.after(slides)
                )
            case Pool(slides=slides):
                all_axes = dict(enumerate(slides))
                return tile.map(lambda k: layout.pool(k, all_axes), layout.after(slides))
            case MeanOverPairs() | MeanOverPositions():  # the plan has chosen what is averaged
                return tile.map(layout.mean, SCALAR)
            case Gather(indices=indices, shape=shape):
                return tile.map(
                    lambda k: layout.gather(k, indices, shape), replace(layout, shape=shape)
                )
            case Decorrelate():  # the plan has kept only equal positions
                return tile
            case Pointwise():
                return entrywise(tile, step, *self._lined_up(step.slot, tile, step.rule.statistics))
            case Local():
                own = self._lined_up(
                    step.slot, tile, lambda v: step.rule.statistics(v, self.extras)
                )
                return entrywise(tile, step, *own, self._same_input(tile))
            case Coupled():
                return self._coupled(step, tile)
            case Branches():
                return merge([self._steps(branch, tile) for branch in step.branches], step.product)
            case Repeat():
                return self._repeat(step, tile)
            case Snapshot():
                if self.history is not None:
                    kernels, equal = _at_equal_positions(tile)
                    means = jnp.stack([equal.mean(kernel) for kernel in kernels])
                    self.history = self.history.at[step.index].set(means)
                return tile
        raise TypeError(f"{step!r} is not a step.")

    def _own(self, kernel: jax.Array) -> jax.Array:
        """Each input's entries with itself."""
        return kernel[:, 0] if self.pairs is Pairs.OWN else jnp.einsum("aa...->a...", kernel)

    def _same_input(self, tile: Tile) -> Any:
        if self.pairs is not Pairs.BATCH:
            return self.pairs is Pairs.OWN
        return jnp.expand_dims(
            jnp.eye(tile.examples[0], dtype=bool), range(2, tile.kernels[0].ndim)
        )

    def _lined_up(self, slot: int, tile: Tile, statistics_of: Any) -> tuple[Any, Any]:
        """Both inputs' statistics, which broadcast against the tile."""
        if slot not in self.statistics:
            own = statistics_of(
                nan_if_out_of_range(self._own(_at_equal_positions(tile).kernels[0]))
            )
            self.statistics[slot] = (own, own)
        first, second = self.statistics[slot]
        spread, axis = tile.layout.spread, 1 if self.pairs is Pairs.OWN else 0
        return (
            jax.tree.map(lambda own: spread(own[:, None], 0), first),
            jax.tree.map(lambda own: spread(jnp.expand_dims(own, axis), 1), second),
        )

    def _coupled(self, step: Coupled, tile: Tile) -> Tile:
        matrices = tuple(map(as_matrices, tile.kernels))
        extras = self.extras._replace(channel_mean=None)  # its rows may no longer be the tile's
        if step.batchwise:
            results = step.rule.batch(matrices, extras)
        else:
            if step.slot not in self.statistics:
                own = jax.vmap(step.rule.statistics)(tuple(map(self._own, matrices)), extras)
                self.statistics[step.slot] = (own, own)
            if self.pairs is Pairs.OWN:
                pair = jax.vmap(jax.vmap(step.rule.pair, (0, None, None)))
            else:
                pair = jax.vmap(jax.vmap(step.rule.pair, (0, None, 0)), (0, 0, None))
            results = pair(matrices, *self.statistics[step.slot])
        return Tile(
            tuple(as_grid(r, step.shape) for r in results), Layout(step.shape, all_pairs=True)
        )

    def _repeat(self, step: Repeat, tile: Tile) -> Tile:
        known = {
            slot: self.statistics[slot] for slot in slots(step.body) if slot in self.statistics
        }

        def once(carry: Any, layer: Any) -> Any:
            (kernels, history), (body, given) = carry, layer
            inner = replace(self, statistics=dict(given), history=history)
            kernels = inner._steps(body, Tile(kernels, tile.layout)).kernels
            found = {slot: own for slot, (own, _) in inner.statistics.items() if slot not in given}
            return (kernels, inner.history), found

        start = (tile.kernels, self.history)
        (kernels, self.history), found = jax.lax.scan(once, start, (step.body, known), step.count)
        self.statistics.update({slot: (own, own) for slot, own in found.items()})
        return Tile(kernels, tile.layout)


def entrywise(
    tile: Tile, step: Step, first: Any = None, second: Any = None, same_input: Any = False
) -> Tile:
    """The steps that map each entry on its own, given both inputs' statistics."""
    before, *ntk = tile.kernels
    match step:
        case Affine():
            nngp = step.w_var * before + step.b_var
            fresh = nngp if step.rates is None else step.rates[0] * before + step.rates[1]
            return Tile((nngp, *(step.w_var * own + fresh for own in ntk)), tile.layout)
        case Pointwise():
            both = step.rule.dual(before, first, second)
            if not isinstance(both, tuple | list):  # a matrix with two rows would unpack
                raise TypeError("An activation's `dual` must return two arrays: E[φφ], E[φ'φ'].")
            nngp, slope = both
            return Tile((nngp, *(own * slope for own in ntk)), tile.layout)
    assert isinstance(step, Local)
    return step.rule.apply(tile, first, second, same_input)


def nan_if_out_of_range(var: jax.Array) -> jax.Array:
    """Otherwise a saturating activation hides an overflow, and an underflow passes for silence."""
    largest = var.max(range(1, var.ndim), keepdims=True)
    fading = (largest > 0) & (largest < 1e4 * jnp.finfo(var.dtype).tiny)
    return jnp.where(jnp.isinf(var) | fading, jnp.nan, var)


def _at_equal_positions(tile: Tile) -> Tile:
    return tile.at(replace(tile.layout, all_pairs=False))


def merge(tiles: list[Tile], product: bool) -> Tile:
    def combine(a: tuple, b: tuple) -> tuple:
        if product:
            return (a[0] * b[0], *(s * b[0] + a[0] * t for s, t in zip(a[1:], b[1:], strict=True)))
        return tuple(s + t for s, t in zip(a, b, strict=True))

    return Tile(functools.reduce(combine, (tile.kernels for tile in tiles)), tiles[0].layout)
