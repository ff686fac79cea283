"""Writes the program that takes blocks of pairs through a whole network."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from nnkernels.limit import executor
from nnkernels.limit.covariances import Tile
from nnkernels.limit.fused import formulas, planes
from nnkernels.limit.fused.machine import LANES, SIDE, Code, Index, Unfusable, Vectors, number_type
from nnkernels.limit.fused.packing import TYPES, Source, entries
from nnkernels.limit.fused.planes import Plane, Position, Region, Stored
from nnkernels.limit.fused.segments import Segment, segments
from nnkernels.limit.network_job import NetworkJob
from nnkernels.limit.steps import (
    Branches,
    MeanOverPairs,
    Pool,
    Repeat,
    SharedWindow,
    Snapshot,
    Step,
    Steps,
    shape_after,
    walk,
)

CHUNK = 64  # blocks in a row that go through the layers without positions together


class _NoLayout:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection, such as doctest's
            raise AttributeError(name)
        raise Unfusable("a rule looks at the positions")


NO_LAYOUT: Any = _NoLayout()


@dataclass(frozen=True)
class _Scope:
    """Where in the loop nest a step runs. If not `spatial`, a plane runs along blocks of pairs."""

    column: Index
    spatial: bool
    repeats: Position = ()
    busy: frozenset[int] = frozenset()

    def keeping(self, *kept: Plane) -> _Scope:
        return replace(self, busy=self.busy.union(*(plane.buffers for plane in kept)))


class Program:
    """`text` is that of kernel(hyperparameters..., first..., second..., product, results...,
    scratch, row, last row, column, last column, width, triangle), which counts in blocks.

    A result has a row for each snapshot within each of its rows. `steps` and `prepared`, the
    values and the statistics of one input, describe arrays. Token ids come as floats.
    """

    def __init__(self, job: NetworkJob, steps: Steps, prepared: Any):
        shape, dtype, kernels = job.shape, job.dtype, len(job.carried)
        self.tokens, self.snapshots = bool(job.vocabulary), job.snapshots
        self.code = code = Code(3 * len(TYPES) + kernels + 2, 6)
        steps, lengths = entries(steps)
        (self.values, self.statistics), input_lengths = entries(prepared)
        own, first, second, *_ = itertools.batched(code.pointers, len(TYPES), strict=False)
        self.hyperparameters = Source(code, own, lengths)
        self.sets = Source(code, first, input_lengths, 0), Source(code, second, input_lengths, 1)
        self.product, *self.results, self.scratch = code.pointers[3 * len(TYPES) :]
        self.dtype, self.zeros = dtype, (code.constant(0, dtype),) * kernels
        self.segments, self.head = segments(steps, shape)
        self.blank = code.address(self.scratch, self.zeros[0].type, 0)
        self.reserved = 1  # places in the scratch memory, each for one position's kernels
        windows = (step for step in walk(steps) if isinstance(step, SharedWindow))
        shapes = [
            shape,
            *(s.shape for s in self.segments),
            *(shape_after((w,), ()) for w in windows),
        ]
        self.buffer_size = max(CHUNK, *map(math.prod, shapes))
        self.buffer_starts: list[int] = []
        self._write()
        self.text, self.scratch_size = code.text(), self.reserved * kernels * LANES

    def _write(self) -> None:
        code = self.code
        first_row, last_row, first_column, last_column, self.width, triangle = code.integers
        for k, zero in enumerate(self.zeros):
            code.store(zero, code.address(self.blank, zero.type, k), align=64)
        with code.loop(first_row, last_row) as self.row:
            start = first_column.at_least(self.row * triangle)
            with code.loop(0, (last_column - start + (CHUNK - 1)) // CHUNK) as chunk:
                scope = _Scope(start + chunk * CHUNK, spatial=False)
                count = (last_column - scope.column).at_most(CHUNK)
                region = Region((CHUNK,), (), ((code.index(0), count),))
                inputs = Plane(region, lambda _: lambda x: self._start(scope.column + x))
                end = self._steps(self.head, self._stored(inputs, scope), scope)
                if not self.snapshots:
                    self._publish(end, scope, 0)

    def _publish(self, plane: Plane, scope: _Scope, snapshot: Index | int) -> None:
        """Write a plane to the results: with positions, the mean over equal ones."""
        code, region = self.code, plane.region

        def write(kernels: Vectors, column: Index) -> None:
            for pointer, kernel in zip(self.results, kernels, strict=True):
                rows = self._rows(pointer, column, max(self.snapshots, 1), snapshot)
                for i, address in enumerate(rows):
                    code.store(code.lanes(kernel, range(i * SIDE, (i + 1) * SIDE)), address, 4)

        if scope.spatial:
            distance = functools.reduce(Index.__add__, (o * o for o in region.offset))
            with code.if_then(distance.below(1)):
                total = plane.total(code, self.zeros)
                write(planes.scaled(code, total, 1 / math.prod(region.shape)), scope.column)
        else:
            row = plane.row(())
            with code.loop(*region.spans[0]) as x:
                write(row(x), scope.column + x)

    def _rows(
        self, matrix: Any, column: Index, depth: int = 1, level: Index | int = 0
    ) -> list[Any]:
        """Where each row of a block of pairs lies in a matrix, which has `depth` levels a row."""
        kind = ir.VectorType(number_type(self.dtype), SIDE)
        rows = ((self.row * SIDE + i) * depth + level for i in range(SIDE))
        return [self.code.address(matrix, kind, row * self.width + column) for row in rows]

    def _start(self, column: Index) -> Vectors:
        """A block's kernels where they first have no positions."""
        if self.segments:
            return self._through_space(_Scope(column, spatial=True, busy=frozenset([0])))
        code, kind = self.code, ir.VectorType(number_type(self.dtype), SIDE)
        parts = [code.read_input(address, kind) for address in self._rows(self.product, column)]
        while len(parts) > 1:
            twos = itertools.batched(parts, 2, strict=True)
            parts = [code.lanes(a, range(2 * a.type.count), b) for a, b in twos]
        return parts[0], *self.zeros[1:]

    def _through_space(self, scope: _Scope) -> Vectors:
        code, last = self.code, self.segments[-1]
        source: Callable[[Position, bool], Plane] = functools.partial(self._inputs, scope)

        def plane(segment: Segment, *offset: Index) -> Plane:
            before = tuple(map(Index.__mul__, offset, segment.strides, strict=True))
            return self._steps(segment.steps, source(before, segment.cyclic), scope)

        for segment, following in itertools.pairwise(self.segments):
            assert isinstance(segment.closing, Pool)
            grid = self._grid(following)
            with code.loops(segment.offsets) as offset:
                stored = self._stored(plane(segment, *offset), scope).stored
                assert stored is not None
                planes.add_pooled(stored, segment.closing.slides, following.reach_before, grid)
            source = functools.partial(lambda grid, *where: grid(*where).plane(), grid)
        total = code.total(
            last.offsets, lambda *o: plane(last, *o).total(code, self.zeros), self.zeros
        )
        positions = math.prod(shape_after(last.steps, last.shape))
        return planes.scaled(
            code, total, positions ** (-1 - isinstance(last.closing, MeanOverPairs))
        )

    def _inputs(self, scope: _Scope, offset: Position, cyclic: bool) -> Plane:
        code, (channels, *shape) = self.code, self.values.shape
        region = Region.of(tuple(shape), offset, cyclic)

        def product(*position: Index) -> Vectors:
            def term(channel: Index | int) -> Vectors:
                sites = zip(self.sets, self._sites(region, position, scope), strict=True)
                two = (
                    own.reader(self.values, (channel, *at), block)() for own, (block, at) in sites
                )
                if self.tokens:
                    return (code.uitofp(code.fcmp_ordered("==", *two), self.zeros[0].type),)
                return (code.fmul(*two),)

            total = code.total([(0, channels)], term, self.zeros[:1])
            return *planes.scaled(code, total, 1 / channels), *self.zeros[1:]

        return Plane(region, lambda outer: functools.partial(product, *outer))

    def _sites(self, region: Region, position: Position, scope: _Scope) -> list[tuple]:
        """The block and the position of each of the two inputs."""
        if not scope.spatial:
            return [(self.row, ()), (scope.column + position[0], ())]
        return [(self.row, position), (scope.column, region.partner(position))]

    def _steps(self, steps: Steps, plane: Plane, scope: _Scope) -> Plane:
        for step in steps:
            match step:
                case SharedWindow():
                    plane = planes.shared_window(self._stored(plane, scope), step.slides)
                case Branches():
                    plane = self._branches(step, self._stored(plane, scope), scope)
                case Repeat():
                    plane = self._repeat(step, plane, scope)
                case Snapshot():
                    plane = self._stored(plane, scope)
                    index = self.hyperparameters.reader(step.index, scope.repeats)()
                    self._publish(plane, scope, self.code.first_as_index(index))
                case _:
                    plane = plane.map(functools.partial(self._entrywise, step, plane.region, scope))
        return plane

    def _entrywise(
        self, step: Step, region: Region, scope: _Scope, kernels: Vectors, position: Position
    ) -> Vectors:
        def described(tree: Any, source: Source, block: Any = None, at: Position = ()) -> Any:
            def array(entry: Any) -> jax.ShapeDtypeStruct:
                shape = entry.shape[len(known := (*scope.repeats, *at)) :]
                tables.append(
                    formulas.table(shape, lambda i: source.reader(entry, known + i, block))
                )
                return jax.ShapeDtypeStruct(shape, entry.dtype)

            return jax.tree.map(array, tree)

        def apply(kernels: Any, *rest: Any) -> Any:
            return executor.entrywise(Tile(kernels, NO_LAYOUT), *rest).kernels

        tables = [*map(formulas.single, kernels)]
        own = self.statistics.get(getattr(step, "slot", None))
        sites = zip(self.sets, self._sites(region, position, scope), strict=True)
        arguments = (
            described(step, self.hyperparameters),
            *(described(own, s, *at) for s, at in sites),
        )
        return self._traced(apply, tables, self._scalars(), *arguments)

    def _scalars(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (jax.ShapeDtypeStruct((), self.dtype),) * len(self.zeros)

    def _traced(self, fn: Callable, tables: list[np.ndarray], *arguments: Any) -> Vectors:
        results = formulas.evaluate(self.code, jax.make_jaxpr(fn)(*arguments), tables)
        if any(r.shape or formulas.vector_at(r).type != self.zeros[0].type for r in results):
            raise Unfusable("a rule changes the kernels' shape or type")
        return tuple(map(formulas.vector_at, results))

    def _branches(self, step: Branches, source: Plane, scope: _Scope) -> Plane:
        ends: list[Plane] = []
        for branch in step.branches:
            ends.append(self._steps(branch, source, scope.keeping(source, *ends)))

        def merge(*each: Any) -> Any:
            return executor.merge(
                [Tile(own, executor.SCALAR) for own in each], step.product
            ).kernels

        def row(outer: Position) -> planes.Row:
            rows = [end.row(outer) for end in ends]
            scalars = [self._scalars()] * len(ends)
            return lambda x: self._traced(
                merge, [formulas.single(kernel) for own in rows for kernel in own(x)], *scalars
            )

        return Plane(ends[0].region, row, frozenset().union(*(end.buffers for end in ends)))

    def _repeat(self, step: Repeat, plane: Plane, scope: _Scope) -> Plane:
        """Two buffers take turns."""
        start = self._stored(plane, scope, fresh=True)
        two = (*start.buffers, self._free(scope.keeping(start)))

        def in_turn(turn: Index) -> Stored:
            first, second = (self.buffer_starts[buffer] for buffer in two)
            return self._memory(turn % 2 * (second - first) + first, plane.region)

        with self.code.loop(0, step.count) as turn:
            inner = replace(scope, repeats=(*scope.repeats, turn), busy=scope.busy.union(two))
            in_turn(turn + 1).fill(self._steps(step.body, in_turn(turn).plane(*two), inner))
        return in_turn(self.code.index(step.count)).plane(two[step.count % 2])

    def _stored(self, plane: Plane, scope: _Scope, fresh: bool = False) -> Plane:
        if plane.stored and not fresh:
            return plane
        buffer = self._free(scope.keeping(plane))
        memory = self._memory(self.code.index(self.buffer_starts[buffer]), plane.region)
        memory.fill(plane)
        return memory.plane(buffer)

    def _free(self, scope: _Scope) -> int:
        """The first buffer that nothing still reads. Few buffers stay in the cache."""
        buffer = next(number for number in itertools.count() if number not in scope.busy)
        while buffer >= len(self.buffer_starts):
            self.buffer_starts.append(self._reserve(self.buffer_size))
        return buffer

    def _reserve(self, places: int) -> int:
        self.reserved += places
        return self.reserved - places

    def _memory(self, start: Index, region: Region) -> Stored:
        base = self.code.address(self.scratch, self.zeros[0].type, start * len(self.zeros))
        return Stored(self.code, self.zeros, self.blank, base, region)

    def _grid(self, segment: Segment) -> Callable[..., Stored]:
        """Zeros for each plane that a segment starts from.

        Offsets that differ by the image's size cover different positions, so they share memory.
        """
        code, size = self.code, math.prod(segment.shape)
        periods = [*map(min, segment.shape, (2 * r + 1 for r in segment.reach_before), strict=True)]
        start = code.index(self._reserve(count := size * math.prod(periods)))
        whole = self._memory(start, Region.of((count,), (code.index(0),)))
        whole.fill(Plane(whole.region, lambda _: lambda _: self.zeros))

        def at(offset: Position, cyclic: bool = False) -> Stored:
            number = code.index(0)
            for own, period in zip(offset, periods, strict=True):
                number = number * period + own % period
            return self._memory(start + number * size, Region.of(segment.shape, offset, cyclic))

        return at
