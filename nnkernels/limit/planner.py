"""Decides, from the output backwards, which pairs of positions each step must cover.

The need is a *reach*: how far apart two positions can be along the first spatial axis and still
matter. Reach 0 means only equal positions. A plan cuts the steps into stages that each work in
one layout.
"""

import math

import equinox as eqx

from nnkernels.limit.steps import (
    Branches,
    Coupled,
    Decorrelate,
    Gather,
    MeanOverPairs,
    MeanOverPositions,
    Pool,
    Repeat,
    Shape,
    SharedWindow,
    Step,
    Steps,
    keeps_offsets,
    shape_after,
    slots,
    walk,
)
from nnkernels.limit.windows import Slide

LARGEST_WHOLE_GRID = 2**12  # pairs of positions; larger grids are cut into bands


class Stage(eqx.Module):
    """The base class of stages."""


type Plan = tuple[Stage, ...]


class Whole(Stage):
    """Steps run on all pairs of positions at once or, if not `all_pairs`, on equal ones."""

    steps: Steps
    all_pairs: bool = eqx.field(static=True)


class Banded(Stage):
    """Steps run on one band at a time: the pairs one cyclic offset apart on the first axis.

    Bands do not interact until `closing`, which shrinks each before they are put together.
    `offsets` and `period` hold at the stage's end; at its start they are `stride` times larger.
    """

    steps: Steps
    closing: Pool | MeanOverPairs | None
    offsets: tuple[int, ...] = eqx.field(static=True)
    period: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)


class Forked(Stage):
    """Branches that mix offsets, and so need plans of their own."""

    plans: tuple[Plan, ...]
    product: bool = eqx.field(static=True)


def plan(steps: Steps, shape: Shape, reach: float) -> Plan:
    """Stages that take inputs of spatial `shape` to an output that is right within `reach`."""
    reaches = _reaches(steps, reach)
    stages: list[Stage] = []
    start = 0
    while start < len(steps):
        end = next((i for i in range(start, len(steps)) if not keeps_offsets(steps[i])), len(steps))
        run, closing = steps[start:end], steps[end] if end < len(steps) else None
        joins_run = closing is None or isinstance(closing, Pool | MeanOverPairs | MeanOverPositions)
        if joins_run and (run or not stages):
            stages.append(_stage(run, closing, shape, reaches[end]))
        else:
            stages += [_stage(run, None, shape, reaches[end])] if run else []
            if isinstance(closing, Branches):
                inner_shape = shape_after(run, shape)
                plans = (plan(branch, inner_shape, reaches[end + 1]) for branch in closing.branches)
                stages.append(Forked(tuple(plans), closing.product))
            else:
                stages.append(Whole(steps[end : end + 1], reaches[end] > 0))
        shape = shape_after(steps[start : end + 1], shape)
        start = end + 1
    return (*stages, Whole((), all_pairs=reach > 0))


def plan_statistics(steps: Steps, shape: Shape) -> Plan:
    """The least work that gives each input's statistics for every step that needs some."""
    last = max((i for i, step in enumerate(steps) if slots((step,))), default=-1)
    return plan(steps[: last + 1], shape, reach=0)


def _reaches(steps: Steps, reach: float) -> list[float]:
    """The reach that is needed before each step, followed by the final one."""
    reaches = [reach]
    for step in reversed(steps):
        reaches.append(_reach_before(step, reaches[-1]))
    return reaches[::-1]


def _reach_before(step: Step, reach: float) -> float:
    match step:
        case SharedWindow(slides=(first, *_)) if reach > 0:
            return math.inf if first.circular else first.stride * reach
        case Pool(slides=(first, *_)):
            # At least 1, because the other axes may be pooled even if the first is not.
            return math.inf if first.circular else first.stride * reach + max(first.window - 1, 1)
        case MeanOverPairs() | Coupled():
            return math.inf
        case Gather() if reach > 0:
            return math.inf
        case MeanOverPositions() | Decorrelate():
            return 0
        case Branches():
            return max(_reaches(branch, reach)[0] for branch in step.branches)
        case Repeat():
            return _reaches(step.body, reach)[0]
    return reach


def _stage(run: Steps, closing: Step | None, shape: Shape, reach: float) -> Stage:
    """The stage for `run`, whose output `closing` needs within `reach`."""
    whole = Whole(run if closing is None else (*run, closing), all_pairs=reach > 0)
    if reach == 0 or math.prod(shape) ** 2 <= LARGEST_WHOLE_GRID:
        return whole
    path = _first_axis_path(run, 1)
    if path is None:
        return whole
    slides, stride = path
    # The shortest cycle that holds the axis at every step, in units of the final positions.
    sizes = [math.ceil(slide.size / later) for slide, later in slides]
    period = max([shape_after(run, shape)[0], *sizes])
    if any(slide.circular and slide.size != period * later for slide, later in slides):
        return whole
    offsets = tuple(o for o in range(period) if min(o, period - o) <= reach)
    assert closing is None or isinstance(closing, Pool | MeanOverPairs)
    return Banded(run, closing, offsets, period, stride)


def _first_axis_path(steps: Steps, later: int) -> tuple[list[tuple[Slide, int]], int] | None:
    """Each slide along the first axis, with the total stride from it on; and the whole stride.

    None if two branches stride differently, so that their bands would not line up.
    """
    slides: list[tuple[Slide, int]] = []
    for step in reversed(steps):
        if isinstance(step, SharedWindow):
            later *= step.slides[0].stride
            slides.append((step.slides[0], later))
        elif isinstance(step, Branches | Repeat):
            parts = step.branches if isinstance(step, Branches) else (step.body,)
            paths = [path for part in parts if (path := _first_axis_path(part, later))]
            if len(paths) < len(parts) or len({stride for _, stride in paths}) > 1:
                return None
            slides += [slide for inner, _ in paths for slide in inner]
            later = paths[0][1]
    return slides, later


def footprint(stages: Plan, shape: Shape) -> tuple[int, int, Shape]:
    """Entries per pair of inputs: the most worked on at once, and the most held. And the shape."""
    working = held = 1
    for stage in stages:
        match stage:
            case Whole():
                size = max(map(math.prod, _shapes(stage.steps, shape)))
                inner = (step.entries for step in walk(stage.steps) if isinstance(step, Coupled))
                working = max(working, size**2 if stage.all_pairs else size, *inner)
                shape = shape_after(stage.steps, shape)
            case Banded():
                bands = (s[0] * math.prod(s[1:]) ** 2 for s in _shapes(stage.steps, shape))
                working = max(working, *bands)
                rows = shape_after(stage.steps, shape)[0]
                shape = shape_after((*stage.steps, *filter(None, [stage.closing])), shape)
                held = max(held, (rows * math.prod(shape[1:])) ** 2 if shape else 1)
            case Forked():
                parts = [footprint(branch, shape) for branch in stage.plans]
                working = max(working, *(part[0] for part in parts))
                held = max(held, *(part[1] for part in parts))
                shape = parts[0][2]
    return working, max(working, held), shape


def _shapes(steps: Steps, shape: Shape) -> list[Shape]:
    windows = (step for step in walk(steps) if isinstance(step, SharedWindow | Gather | Coupled))
    return [shape, *(shape_after((window,), shape) for window in windows)]
