"""Cuts a plan at its pools, and finds which offsets between two positions each part must cover."""

import math
from dataclasses import dataclass, replace

from nnkernels.limit import planner
from nnkernels.limit.fused.machine import Unfusable
from nnkernels.limit.steps import (
    Affine,
    Branches,
    Local,
    MeanOverPairs,
    MeanOverPositions,
    Pointwise,
    Pool,
    Repeat,
    Shape,
    SharedWindow,
    Snapshot,
    Steps,
    shape_after,
    walk,
)
from nnkernels.limit.windows import Slide

Averaging = MeanOverPairs | MeanOverPositions
FUSABLE = (
    Affine | Branches | Local | Averaging | Pointwise | Pool | Repeat | SharedWindow | Snapshot
)


@dataclass(frozen=True)
class Segment:
    """Steps that never mix offsets, and the one that then does. Tuples have an entry an axis."""

    steps: Steps
    closing: Pool | Averaging
    shape: Shape
    strides: tuple[int, ...]
    reach: tuple[int, ...] = ()  # the largest offset that matters, behind `steps`

    @property
    def entries(self) -> int:
        """Roughly, for one pair of inputs."""
        return math.prod(self.shape) * math.prod(reach + 1 for reach in self.reach)

    @property
    def slides(self) -> list[Slide]:
        return [*step.slides for step in walk(self.steps) if isinstance(step, SharedWindow)]

    @property
    def cyclic(self) -> bool:
        return any(self.reach) and any(slide.circular for slide in self.slides)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """The span of each axis. No cyclic offset comes twice."""
        each = zip(self.reach, shape_after(self.steps, self.shape), strict=True)
        return [(-r, min(r + 1, n - r) if self.cyclic else r + 1) for r, n in each]

    @property
    def reach_before(self) -> tuple[int, ...]:
        if self.cyclic:
            return tuple(size - 1 for size in self.shape)
        each = zip(self.reach, self.strides, self.shape, strict=True)
        return tuple(min(reach * stride, size - 1) for reach, stride, size in each)


def steps_of(plan: planner.Plan) -> Steps:
    steps: Steps = ()
    for stage in plan:
        if not isinstance(stage, planner.Whole | planner.Banded):
            raise Unfusable("a branch mixes offsets")
        steps += (*stage.steps, *filter(None, [getattr(stage, "closing", None)]))
    return steps


def segments(steps: Steps, shape: Shape) -> tuple[list[Segment], Steps]:
    """The parts that have spatial axes, and the steps behind them."""
    for step in walk(steps):
        if not isinstance(step, FUSABLE) or (isinstance(step, Pool) and step.slides[0].circular):
            raise Unfusable(step)
    found: list[Segment] = []
    while shape:
        ends = (i for i, step in enumerate(steps) if isinstance(step, Pool | Averaging))
        if (end := next(ends, None)) is None:
            raise Unfusable("the output has spatial axes")
        run, closing = steps[:end], steps[end]
        assert isinstance(closing, Pool | Averaging)
        found.append(Segment(run, closing, shape, _strides(run, len(shape))))
        shape, steps = shape_after((*run, closing), shape), steps[end + 1 :]
    for i in reversed(range(len(found))):
        found[i] = replace(found[i], reach=_reach(*found[i : i + 2]))
        if found[i].cyclic and not all(map(_keeps_cycle, found[i].slides)):
            raise Unfusable("some windows wrap around, and others break the cycle")
    return found, tuple(step for step in steps if not isinstance(step, Averaging))


def _keeps_cycle(slide: Slide) -> bool:
    return (slide.circular or slide.window == 1) and slide.outputs * slide.stride == slide.size


def _reach(segment: Segment, following: Segment | None = None) -> tuple[int, ...]:
    sizes = shape_after(segment.steps, segment.shape)
    if following and isinstance(segment.closing, Pool):
        each = zip(segment.closing.slides, following.reach_before, strict=True)
        return tuple(min(s.stride * reach + s.window, s.size) - 1 for s, reach in each)
    return tuple((size - 1) * isinstance(segment.closing, MeanOverPairs) for size in sizes)


def _strides(steps: Steps, axes: int) -> tuple[int, ...]:
    each = [(1,) * axes]
    for step in steps:
        if isinstance(step, SharedWindow):
            each.append(tuple(slide.stride for slide in step.slides))
        elif isinstance(step, Branches):
            each += (own := {_strides(branch, axes) for branch in step.branches})
            if len(own) > 1:
                raise Unfusable("branches stride differently")
    return tuple(map(math.prod, zip(*each, strict=True)))
