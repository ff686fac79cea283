"""Runs a plan on one tile, in JAX."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.limit.covariances import InputTile, Tile
from nnkernels.limit.layouts import Band, Layout, join_bands
from nnkernels.limit.planner import Banded, Forked, Plan, Whole
from nnkernels.limit.steps import (
    Affine,
    Branches,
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
from nnkernels.limit.windows import add_up

SCALAR = Layout((), all_pairs=False)


@dataclass
class Pass:
    """One trip of a tile through the network.

    `statistics` maps each activation's slot to its two inputs' statistics. When inputs are
    `paired` with themselves it starts empty, and the pass fills it in. `history` collects the
    snapshots, with shape (snapshots, kernels, n1, n2).
    """

    statistics: dict[int, tuple[Any, Any]]
    paired: bool
    history: jax.Array | None = None

    def run(self, plan: Plan, tile: Tile | InputTile) -> Tile:
        for stage in plan:
            match stage:
                case Whole():
                    tile = self._steps(stage.steps, tile.at(Layout(tile.shape, stage.all_pairs)))
                case Banded():
                    tile = self._banded(stage, tile)
                case Forked():
                    tile = _sum([self.run(branch, tile) for branch in stage.plans])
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
            kernels, layout = Pass(self.statistics, self.paired)._steps(stage.steps, start)
            if isinstance(stage.closing, MeanOverPairs):
                return [layout.mean(kernel) for kernel in kernels]
            return [layout.pool(kernel, other_axes) for kernel in kernels]

        bands = jax.lax.map(one_band, jnp.array(stage.offsets))
        if isinstance(stage.closing, MeanOverPairs):
            return Tile(tuple(shares.sum(0) for shares in bands), SCALAR)
        grid = Layout(shape_after(stage.steps, source.shape), all_pairs=True)
        tile = Tile(tuple(join_bands(b, stage.offsets, stage.period) for b in bands), grid)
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
                nngp = step.w_var * tile.kernels[0] + step.b_var
                return Tile((nngp, *(step.w_var * ntk + nngp for ntk in tile.kernels[1:])), layout)
            case SharedWindow(slides=slides):
                return tile.map(
                    lambda k: layout.shared_window_mean(k, slides), layout.after(slides)
                )
            case Pool(slides=slides):
                all_axes = dict(enumerate(slides))
                return tile.map(lambda k: layout.pool(k, all_axes), layout.after(slides))
            case MeanOverPairs() | MeanOverPositions():  # the plan has chosen what is averaged
                return tile.map(layout.mean, SCALAR)
            case Pointwise():
                return self._pointwise(step, tile)
            case Branches():
                return _sum([self._steps(branch, tile) for branch in step.branches])
            case Repeat():
                return self._repeat(step, tile)
            case Snapshot():
                if self.history is not None:
                    kernels, equal = _at_equal_positions(tile)
                    means = jnp.stack([equal.mean(kernel) for kernel in kernels])
                    self.history = self.history.at[step.index].set(means)
                return tile
        raise TypeError(f"{step!r} is not a step.")

    def _pointwise(self, step: Pointwise, tile: Tile) -> Tile:
        if step.slot not in self.statistics:
            var = _at_equal_positions(tile).kernels[0][:, 0]
            own = step.rule.statistics(_nan_if_out_of_range(var))
            self.statistics[step.slot] = (own, own)
        first, second = self.statistics[step.slot]
        spread = tile.layout.spread
        nngp, slope = step.rule.dual(
            tile.kernels[0],
            jax.tree.map(lambda own: spread(own[:, None], 0), first),
            jax.tree.map(lambda own: spread(own[:, None] if self.paired else own[None], 1), second),
        )
        return Tile((nngp, *(ntk * slope for ntk in tile.kernels[1:])), tile.layout)

    def _repeat(self, step: Repeat, tile: Tile) -> Tile:
        known = {
            slot: self.statistics[slot] for slot in slots(step.body) if slot in self.statistics
        }

        def once(carry: Any, layer: Any) -> Any:
            (kernels, history), (body, given) = carry, layer
            inner = Pass(dict(given), self.paired, history)
            kernels = inner._steps(body, Tile(kernels, tile.layout)).kernels
            found = {slot: own for slot, (own, _) in inner.statistics.items() if slot not in given}
            return (kernels, inner.history), found

        start = (tile.kernels, self.history)
        (kernels, self.history), found = jax.lax.scan(once, start, (step.body, known), step.count)
        self.statistics.update({slot: (own, own) for slot, own in found.items()})
        return Tile(kernels, tile.layout)


def _nan_if_out_of_range(var: jax.Array) -> jax.Array:
    """Otherwise a saturating activation hides an overflow, and an underflow passes for silence."""
    largest = var.max(range(1, var.ndim), keepdims=True)
    fading = (largest > 0) & (largest < 1e4 * jnp.finfo(var.dtype).tiny)
    return jnp.where(jnp.isinf(var) | fading, jnp.nan, var)


def _at_equal_positions(tile: Tile) -> Tile:
    return tile.at(replace(tile.layout, all_pairs=False))


def _sum(tiles: list[Tile]) -> Tile:
    return Tile(tuple(map(add_up, zip(*(t.kernels for t in tiles), strict=True))), tiles[0].layout)
