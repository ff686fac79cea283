"""The kernels between the positions p and p + offset, as loops over p.

Both positions must lie inside the image, so p covers a rectangle. Beyond it a window meets the
padding of at least one input, where the kernels are 0. With circular padding the offset is cyclic,
and p covers the whole image.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnkernels.limit.fused.machine import Code, Index, Span, Vectors
from nnkernels.limit.steps import Shape
from nnkernels.limit.windows import Slide

type Position = tuple[Index, ...]
type Row = Callable[[Index], Vectors]


@dataclass(frozen=True)
class Region:
    shape: Shape
    offset: Position
    spans: tuple[tuple[Index, Index], ...]
    cyclic: bool = False

    @classmethod
    def of(cls, shape: Shape, offset: Position, cyclic: bool = False) -> Region:
        each = zip((o * 0 if cyclic else o for o in offset), shape, strict=True)
        spans = tuple(((-o).at_least(0), (-o + n).at_most(n)) for o, n in each)
        return cls(shape, offset, spans, cyclic)

    def wrapped(self, position: Position) -> Position:
        return tuple(map(Index.__mod__, position, self.shape, strict=True))

    def partner(self, position: Position) -> Position:
        """The second input's position."""
        shifted = tuple(map(Index.__add__, position, self.offset, strict=True))
        return self.wrapped(shifted) if self.cyclic else shifted


@dataclass(frozen=True)
class Plane:
    """Kernels that are computed only when a loop asks, so that steps fuse into one loop.

    `row(outer)` starts a row, and what it returns must then be called for each position in turn.
    `buffers` are those that this reads.
    """

    region: Region
    row: Callable[[Position], Row]
    buffers: frozenset[int] = frozenset()
    stored: Stored | None = None

    def map(self, fn: Callable[[Vectors, Position], Vectors]) -> Plane:
        def row(outer: Position) -> Row:
            inner = self.row(outer)
            return lambda x: fn(inner(x), (*outer, x))

        return replace(self, row=row, stored=None)

    def total(self, code: Code, zeros: Vectors) -> Vectors:
        *outer, last = self.region.spans
        return code.total(outer, lambda *at: code.total([last], self.row(at), zeros), zeros)


@dataclass(frozen=True)
class Stored:
    """A region's kernels in memory, side by side for each position. `blank` points to `zeros`."""

    code: Code
    zeros: Vectors
    blank: Any
    base: Any
    region: Region

    def _address(self, position: Position) -> Any:
        place = self.code.index(0)
        for at, size in zip(position, self.region.shape, strict=True):
            place = place * size + at
        return self.code.address(self.base, self.zeros[0].type, place * len(self.zeros))

    def _load(self, address: Any) -> Vectors:
        code, kind = self.code, self.zeros[0].type
        places = (code.address(address, kind, k) for k in range(len(self.zeros)))
        return tuple(code.load(place, align=64, typ=kind) for place in places)

    def read(self, position: Position) -> Vectors:
        return self._load(self._address(position))

    def read_wrapped(self, position: Position) -> Vectors:
        return self.read(self.region.wrapped(position))

    def read_or_zero(self, position: Position) -> Vectors:
        code, address = self.code, self._address(position)
        each = zip(position, self.region.spans, strict=True)
        # As an unsigned number, what lies before the start lies beyond the end.
        tests = (
            code.icmp_unsigned("<", (at - start).value, (stop - start).at_least(0).value)
            for at, (start, stop) in each
        )
        return self._load(code.select(functools.reduce(code.and_, tests), address, self.blank))

    def write(self, position: Position, kernels: Vectors) -> None:
        address = self._address(position)
        for k, kernel in enumerate(kernels):
            self.code.store(kernel, self.code.address(address, kernel.type, k), align=64)

    def fill(self, plane: Plane) -> None:
        with self.code.loops(self.region.spans[:-1]) as outer:
            row = plane.row(outer)
            with self.code.loop(*self.region.spans[-1]) as x:
                self.write((*outer, x), row(x))

    def plane(self, *buffers: int) -> Plane:
        return Plane(
            self.region, lambda at: lambda x: self.read((*at, x)), frozenset(buffers), self
        )


def scaled(code: Code, kernels: Vectors, factor: float) -> Vectors:
    kind = kernels[0].type
    return tuple(code.fmul(k, kind([factor] * kind.count), flags=["contract"]) for k in kernels)


def shared_window(source: Plane, slides: Sequence[Slide]) -> Plane:
    """`SharedWindow`. The sums over a window's columns stay in registers as it moves along."""
    stored = source.stored
    assert stored is not None
    code, (*across, along) = stored.code, slides
    offset = tuple(o // s.stride for o, s in zip(source.region.offset, slides, strict=True))
    region = Region.of(tuple(slide.outputs for slide in slides), offset, source.region.cyclic)
    kept = max(along.window - along.stride, 0)
    read = stored.read_wrapped if along.circular else stored.read_or_zero

    def row(outer: Position) -> Row:
        lines = [*itertools.product(*map(_taps, outer, across, strict=True))]

        def column(x: Index) -> Vectors:
            return functools.reduce(code.plus, (read((*at, x)) for at in lines))

        earlier = [code.variables(column(x)) for x in _taps(region.spans[-1][0], along)[:kept]]

        def mean(x: Index) -> Vectors:
            columns = [own.get() for own in earlier] + [*map(column, _taps(x, along)[kept:])]
            for own, values in zip(earlier, columns[along.stride :], strict=True):
                own.set(values)
            return scaled(code, functools.reduce(code.plus, columns), 1 / len(lines) / along.window)

        return mean

    return Plane(region, row, source.buffers)


def _taps(at: Index, slide: Slide) -> list[Index]:
    return [at * slide.stride + (place - slide.before) for place in range(slide.window)]


def add_pooled(
    source: Stored, slides: Sequence[Slide], reach: Sequence[int], target: Callable[..., Stored]
) -> None:
    """Add one offset's share to the planes behind a `Pool`, whose offsets go up to `reach`.

    The windows at P and P + Δ meet this offset where their own places differ by offset - stride Δ.
    """
    code, shape, offset = source.code, source.region.shape, source.region.offset
    if source.region.cyclic:  # it holds the plain offsets that differ from it by the image's size
        with code.loops([(-1, 2)] * len(shape)) as turns:
            plain = tuple(o + turn * n for o, turn, n in zip(offset, turns, shape, strict=True))
            add_pooled(replace(source, region=Region.of(shape, plain)), slides, reach, target)
        return
    spans: list[Span] = [
        (
            ((o - s.window) // s.stride + 1).at_least(-r),
            ((o + s.window - 1) // s.stride).at_most(r) + 1,
        )
        for o, s, r in zip(offset, slides, reach, strict=True)
    ]
    with code.loops(spans) as pooled_offset:
        pooled = target(pooled_offset)
        shifts = (o - p * s.stride for o, p, s in zip(offset, pooled_offset, slides, strict=True))
        places = Region.of(tuple(slide.window for slide in slides), tuple(shifts)).spans
        with code.loops(pooled.region.spans) as position:
            corner = [_taps(at, slide)[0] for at, slide in zip(position, slides, strict=True)]

            def term(*place: Index) -> Vectors:
                return source.read_or_zero(tuple(map(Index.__add__, corner, place, strict=True)))

            share = code.total(places, term, source.zeros)
            share = scaled(code, share, math.prod(slide.window for slide in slides) ** -2)
            pooled.write(position, code.plus(pooled.read(position), share))
