"""A network's job, with the pairs handed to its compiled program."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from nnkernels.checks import Inputs, count_rows, take_rows
from nnkernels.limit.covariances import InputTile
from nnkernels.limit.executor import SCALAR
from nnkernels.limit.fused.compiler import Routine
from nnkernels.limit.fused.machine import SIDE, Unfusable
from nnkernels.limit.fused.packing import packed
from nnkernels.limit.fused.program import Program
from nnkernels.limit.fused.segments import segments, steps_of
from nnkernels.limit.jobs import Job
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.steps import Repeat, Snapshot, Steps, slots, walk
from nnkernels.loops import padded_blocks
from nnkernels.memory import aligned_empty
from nnkernels.progress import CORES, threaded_map

MOST_CHANNELS = 128  # of inputs with positions; beyond, XLA's matrix products are faster
MOST_TOKENS = 2**24  # which float32 tells apart
TASKS_PER_THREAD = 8
MOST_SCRATCH = 2**25  # numbers, for each thread


class Runner:
    """Calls a program on NumPy arrays. Each thread keeps its own scratch memory."""

    def __init__(self, program: Program, names: tuple[str, ...], wanted: tuple[str, ...]):
        self.routine, self.dtype = Routine(program.text), program.dtype
        self.scratch_size, self.own = program.scratch_size, threading.local()
        self.entries = sum(segment.entries for segment in program.segments) or 1
        self.prepared_entries = sum(program.sets[0].lengths.values()) or 1
        self.kernels, self.chosen = len(names), [names.index(name) for name in wanted]

    def __call__(
        self,
        wanted: Any,
        shared: Any,
        first: Any,
        second: Any,
        counts: tuple[int, int],
        workers: int,
    ) -> None:
        """Fill in what is `wanted`, shaped (rows, snapshots, columns), for `counts` inputs."""
        wanted, (hyperparameters, product), first, second = jax.tree.map(
            np.asarray, (wanted, shared, first, second)
        )
        shape, given = wanted[0].shape, dict(zip(self.chosen, wanted, strict=True))
        results = [
            given[k] if k in given else aligned_empty(shape, self.dtype)
            for k in range(self.kernels)
        ]
        rows, columns = (math.ceil(count / SIDE) for count in counts)
        same = (
            product.size == 1
            and rows == columns
            and all(map(np.array_equal, first, second, strict=True))
        )

        def run(spans: tuple[tuple[int, int], ...]) -> None:
            if not hasattr(self.own, "scratch"):
                self.own.scratch = aligned_empty((self.scratch_size,), self.dtype)
            arrays = *hyperparameters, *first, *second, product, *results, self.own.scratch
            self.routine(arrays, *spans[0], *spans[1], len(second[0]), same)

        tasks = TASKS_PER_THREAD * workers if workers > 1 else 1
        parts = _spans(rows, tasks), _spans(columns, math.ceil(tasks / rows))
        for _ in threaded_map(run, itertools.product(*parts), workers):
            pass
        if same:
            for matrix in (*result.swapaxes(0, 1) for result in wanted):
                np.copyto(matrix, matrix.T, where=np.tri(len(matrix), k=-1, dtype=bool))


def _spans(count: int, parts: int) -> list[tuple[int, int]]:
    size = math.ceil(count / parts)
    return [(start, min(start + size, count)) for start in range(0, count, size)]


class FusedJob(Job):
    """The network's own job in all but how it computes pairs. It has no derivatives."""

    network: NetworkJob
    runner: Runner = eqx.field(static=True)

    @property
    def working_entries(self) -> int:
        return self.network.working_entries

    def prepare(self, x: Inputs) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The values if they have no positions, and blocks of all else."""
        network = self.network

        def block(rows: Inputs) -> tuple[jax.Array, ...]:
            inside = _by_input(network, rows)
            each = [packed(take_rows(inside, row)) for row in range(SIDE)]
            return jax.tree.map(lambda *rows: jnp.stack(rows, -1), *each)

        values = jnp.zeros((count_rows(x), 0)) if network.shape else network.unpack(x)[0]
        return values, self._for_each_block(block, x)

    def _for_each_block(self, fn: Callable[[Inputs], Any], x: Inputs) -> Any:
        """With positions, one block at a time is what fits the cache."""
        blocks = take_rows(x, padded_blocks(count_rows(x), SIDE)[0])
        return jax.lax.map(fn, blocks) if self.network.shape else jax.vmap(fn)(blocks)

    def shared(self, first: Any, second: Any) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """The hyperparameters and, for inputs without positions, their products."""
        network, product = self.network, jnp.zeros(1, self.network.dtype)
        if not network.shape:
            inputs = InputTile(first[0], second[0], False, network.dtype).at(SCALAR).kernels[0]
            product = jnp.pad(inputs, [(0, -size % SIDE) for size in inputs.shape])
        return packed(_steps(network)), product

    def pair(self, first: Any, second: Any) -> tuple[jax.Array, ...]:
        counts = len(first[0]), len(second[0])
        padded = jax.ShapeDtypeStruct(self._padded(first, second), self.network.dtype)
        run = functools.partial(self.runner, counts=counts, workers=CORES)
        fill = buffer_callback(  # a pure_callback would copy the results
            lambda _, *arrays: run(*arrays),
            [padded] * len(self.network.wanted),
            vmap_method="sequential",
        )
        results = fill(self.shared(first, second), first[1], second[1])
        return tuple(self._arranged(result)[: counts[0], : counts[1]] for result in results)

    def compile_pair(self, compiled: Callable[[str], Any]) -> tuple[Any, Callable]:
        shared, network = compiled("shared"), self.network

        def pair(first: Any, second: Any, counts: tuple[int, int]) -> list[np.ndarray]:
            shape = self._padded(first, second)
            results = [aligned_empty(shape, network.dtype) for _ in network.wanted]
            self.runner(results, shared(first, second), first[1], second[1], counts, workers=1)
            return [*map(self._arranged, results)]

        entry = self._arranged(np.empty((1, max(network.snapshots, 1), 1), network.dtype))
        return (entry,) * len(network.wanted), pair

    def _padded(self, first: Any, second: Any) -> tuple[int, int, int]:
        return SIDE * len(first[1][0]), max(self.network.snapshots, 1), SIDE * len(second[1][0])

    def _arranged(self, result: Any) -> Any:
        return result.swapaxes(1, 2) if self.network.snapshots else result[:, 0]

    def mirror(self, result: Any) -> Any:
        return self.network.mirror(result)

    def diagonal(self, x: Inputs) -> tuple[jax.Array, ...]:
        blocks = self._for_each_block(lambda rows: self.network.diagonal(rows), x)
        return tuple(jax.lax.collapse(own, 0, 2)[: count_rows(x)] for own in blocks)


def fused(job: NetworkJob, x: Inputs) -> FusedJob | None:
    """The same job for inputs like `x`, unless it has a step that only JAX can run."""
    leaves, structure = jax.tree.flatten((job, x))
    types = [jax.typeof(leaf) for leaf in leaves]
    of_job = len(jax.tree.leaves(job))
    described = (
        ((1, *t.shape[1:]) if i >= of_job else t.shape, t.dtype) for i, t in enumerate(types)
    )
    runner = _runner(structure, tuple(described))
    return FusedJob(job, runner) if runner else None


@functools.lru_cache(maxsize=64)
def _runner(structure: Any, types: tuple[tuple[Any, Any], ...]) -> Runner | None:
    job, x = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*own) for own in types])

    def describe(job: NetworkJob, x: Inputs) -> Any:
        return _steps(job), take_rows(_by_input(job, x), 0)

    try:
        segments(steps_of(job.pair_plan), job.shape)  # which refuses most, and at once
        steps, (values, statistics) = jax.eval_shape(describe, job, x)
        if job.shape and (values.shape[0] > MOST_CHANNELS or job.vocabulary > MOST_TOKENS):
            return None
        program = Program(job, steps, (values, statistics))
    except Unfusable:
        return None
    fits = program.scratch_size <= MOST_SCRATCH
    return Runner(program, job.carried, job.wanted) if fits else None


def _steps(job: NetworkJob) -> Steps:
    """With arrays of floats, since only those are packed."""

    def cast(node: Any) -> Any:
        if isinstance(node, Snapshot):
            return Snapshot(jnp.asarray(node.index, job.dtype))
        return jnp.asarray(node)

    plan = job.in_dtype(job.pair_plan)
    return steps_of(jax.tree.map(cast, plan, is_leaf=lambda node: isinstance(node, Snapshot)))


def _by_input(job: NetworkJob, x: Inputs) -> tuple[jax.Array | None, Any]:
    """The values and statistics that the program reads, all with the inputs on their first axis."""
    values, statistics = job.prepare(x)
    depths = dict.fromkeys(statistics, 0)
    for step in walk(steps_of(job.pair_plan)):
        for slot in slots(step.body) if isinstance(step, Repeat) else ():
            depths[slot] += 1
    statistics = jax.vmap(lambda own: own, (depths,), axis_size=len(values))(statistics)
    return values.astype(job.dtype) if job.shape else None, statistics
