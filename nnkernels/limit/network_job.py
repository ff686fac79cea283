"""A network's steps as a job for the tile drivers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_tokens
from nnkernels.inputs import Extras, unpack
from nnkernels.limit import planner
from nnkernels.limit.covariances import InputTile, Tile
from nnkernels.limit.executor import Pairs, Pass
from nnkernels.limit.jobs import Job
from nnkernels.limit.repeats import fold_repeats
from nnkernels.limit.steps import MeanOverPositions, Shape, Snapshot, Steps, shape_after, walk


class NetworkJob(Job):
    """The kernels named in `wanted` at the output or, if the steps take snapshots, at each.

    Snapshots come on the last axis of the results. An output with spatial axes has all pairs of
    positions or, if `equal_positions`, only those.
    """

    pair_plan: planner.Plan
    statistics_plan: planner.Plan
    shape: Shape = eqx.field(static=True)
    wanted: tuple[str, ...] = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    vocabulary: int = eqx.field(static=True)
    snapshots: int = eqx.field(static=True)
    all_pairs: bool = eqx.field(static=True)
    footprint: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self,
        steps: Steps,
        shape: Shape,
        wanted: tuple[str, ...],
        dtype: np.dtype,
        vocabulary: int = 0,
        equal_positions: bool = False,
    ):
        if steps and isinstance(steps[0], MeanOverPositions):
            shape = ()  # flattening the inputs themselves leaves one matrix product
        self.shape, self.wanted, self.dtype, self.vocabulary = shape, wanted, dtype, vocabulary
        self.snapshots = sum(isinstance(step, Snapshot) for step in walk(steps))
        self.all_pairs = bool(shape_after(steps, shape)) and not (self.snapshots or equal_positions)
        steps = fold_repeats(steps)
        self.pair_plan = planner.plan(steps, shape, reach=np.inf if self.all_pairs else 0)
        self.statistics_plan = planner.plan_statistics(steps, shape)
        working, held, _ = planner.footprint(self.pair_plan, shape)
        self.footprint = working, max(held, self.snapshots)

    @property
    def working_entries(self) -> int:
        return self.footprint[0]

    @property
    def held_entries(self) -> int:
        return self.footprint[1]

    @property
    def carried(self) -> tuple[str, ...]:
        """The NTK needs the NNGP beside it."""
        return ("nngp", "ntk") if "ntk" in self.wanted else ("nngp",)

    def prepare(self, x: Inputs) -> tuple[jax.Array, dict[int, Any]]:
        values, extras = self.unpack(x)
        return values, self.statistics(self._tile(values, None), extras)

    def pair(self, first: Any, second: Any) -> tuple[jax.Array, ...]:
        (x1, own1), (x2, own2) = first, second
        return self.cross(self._tile(x1, x2), own1, own2)

    def diagonal(self, x: Inputs) -> tuple[jax.Array, ...]:
        values, extras = self.unpack(x)
        return self.paired(self._tile(values, None), extras)

    def batch(self, x: Inputs) -> tuple[jax.Array, ...]:
        """The results for a set with itself, as one tile in which inputs may interact."""
        values, extras = self.unpack(x)
        return self._results(Pass({}, Pairs.BATCH, extras), self._tile(values, values))

    def mirror(self, result: Any) -> Any:
        return super().mirror(result) if self.all_pairs else result.swapaxes(0, 1)

    def statistics(self, paired: Tile | InputTile, extras: Extras) -> dict[int, Any]:
        """Each slot's statistics, for inputs paired with themselves."""
        own = Pass({}, Pairs.OWN, extras)
        own.run(self.in_dtype(self.statistics_plan), paired)
        return {slot: first for slot, (first, _) in own.statistics.items()}

    def cross(self, tile: Tile | InputTile, own1: Any, own2: Any) -> tuple[jax.Array, ...]:
        """The results between two sets of inputs, given the statistics of each."""
        statistics = {slot: (own1[slot], own2[slot]) for slot in own1}
        return self._results(Pass(statistics, Pairs.CROSS), tile)

    def paired(self, tile: Tile | InputTile, extras: Extras) -> tuple[jax.Array, ...]:
        """The results for inputs paired with themselves."""
        return tuple(result[:, 0] for result in self._results(Pass({}, Pairs.OWN, extras), tile))

    def unpack(self, x: Inputs) -> tuple[jax.Array, Extras]:
        """The values with their channels first, and the extras."""
        values, extras = unpack(x)
        if self.vocabulary:
            values = jnp.asarray(as_tokens(values, self.vocabulary), int)
        else:
            values = jnp.asarray(values, self.dtype)
        values = jnp.moveaxis(values.reshape(len(values), *self.shape, -1), -1, 1)
        return values, extras._replace(channel_mean=values.mean(1, self.dtype))

    def _tile(self, first: jax.Array, second: jax.Array | None) -> InputTile:
        return InputTile(first, second, "ntk" in self.wanted, self.dtype)

    def _results(self, trip: Pass, tile: Tile | InputTile) -> tuple[jax.Array, ...]:
        names = self.carried
        if self.snapshots:
            trip.history = jnp.zeros((self.snapshots, len(names), *tile.examples), self.dtype)
        kernels = trip.run(self.in_dtype(self.pair_plan), tile).kernels
        if trip.history is not None:
            kernels = tuple(jnp.moveaxis(trip.history, 0, -1))
        return tuple(kernels[names.index(name)] for name in self.wanted)

    def in_dtype(self, plan: planner.Plan) -> planner.Plan:
        def cast(leaf: Any) -> Any:
            is_real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf, self.dtype) if is_real else leaf

        return jax.tree.map(cast, plan)
