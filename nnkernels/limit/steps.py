"""The primitive steps that every layer's rule is written in.

A step maps K(p, q) and Θ(p, q), the NNGP and the NTK between position p of one input and
position q of another. Steps are plain data: `planner` arranges them and `executor` runs them.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import equinox as eqx
import jax

from nnkernels.checks import Scalar
from nnkernels.limit.windows import Slide

type Shape = tuple[int, ...]


class Step(eqx.Module):
    """The base class of steps."""


type Steps = tuple[Step, ...]


class Affine(Step):
    """Fresh weights and biases: K' = w_var K + b_var, and Θ' = w_var Θ + K'.

    Given `rates` (r, s), their own share of the NTK is r K + s in place of K'.
    """

    w_var: Scalar
    b_var: Scalar
    rates: tuple[Scalar, Scalar] | None = None


class SharedWindow(Step):
    """One window laid on both inputs: K'(p, q) = mean_d K(sp + d, sq + d), for stride s."""

    slides: tuple[Slide, ...] = eqx.field(static=True)


class Pool(Step):
    """A window on each input: K'(p, q) = mean_{d, e} K(sp + d, sq + e), for stride s."""

    slides: tuple[Slide, ...] = eqx.field(static=True)


class MeanOverPairs(Step):
    """K' = mean_{p, q} K(p, q)."""


class MeanOverPositions(Step):
    """K' = mean_p K(p, p)."""


class Gather(Step):
    """Each axis keeps its `indices`, with zeros for -1. `shape` may omit axes of one."""

    indices: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)


class Decorrelate(Step):
    """K'(p, q) = K(p, p) if p = q, and 0 otherwise."""


class Dual(Protocol):
    """What the engine needs of an activation φ."""

    def statistics(self, var: jax.Array) -> Any:
        """Arrays shaped like `var` that depend on one input alone, so are computed once."""

    def dual(self, cov: jax.Array, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        """E[φ(u) φ(v)] and E[φ'(u) φ'(v)] for centred Gaussians u, v with covariance `cov`."""


class Slotted(Step):
    """A step whose rule needs statistics of each input. The planner assigns their key, `slot`."""

    slot: int = eqx.field(static=True, default=-1, kw_only=True)


class Pointwise(Slotted):
    """An activation: K' = E[φ(u) φ(v)], and Θ' = Θ E[φ'(u) φ'(v)]."""

    rule: Dual


class Local(Slotted):
    """Any other map of each entry on its own.

    `rule.statistics(var, extras)` gives arrays shaped like the inputs' variances.
    `rule.apply(tile, first, second, same_input)` gets them lined up with the tile's layout.
    """

    rule: Any


class Coupled(Slotted):
    """A map of a pair's whole grid, as matrices with a row for each position.

    `rule.statistics(kernels, extras)` sees one input with itself, and `rule.pair(kernels, first,
    second)` one pair. If `batchwise`, `rule.batch(kernels, extras)` sees all inputs at once
    instead. `entries` is the size of the largest array that the rule makes, if that exceeds the
    grid's.
    """

    rule: Any
    before: Shape = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    entries: int = eqx.field(static=True, default=1)
    batchwise: bool = eqx.field(static=True, default=False)


class Branches(Step):
    """Branches that start from the same kernels: the sum of uncorrelated ones, or their product.

    For a product, K' = K₁ K₂ and Θ' = Θ₁ K₂ + K₁ Θ₂.
    """

    branches: tuple[Steps, ...]
    product: bool = eqx.field(static=True, default=False)


class Snapshot(Step):
    """Keep mean_p K(p, p) and mean_p Θ(p, p) as entry `index` of the pass's history."""

    index: Any


class Repeat(Step):
    """`body`, `count` times. Its hyperparameters have a leading axis of that length."""

    body: Steps
    count: int = eqx.field(static=True)


def walk(steps: Steps) -> Iterator[Step]:
    """Every step, nested ones included."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from walk(step.body)
        elif isinstance(step, Branches):
            for branch in step.branches:
                yield from walk(branch)


def slots(steps: Steps) -> list[int]:
    return [step.slot for step in walk(steps) if isinstance(step, Slotted)]


def shape_after(steps: Steps, shape: Shape) -> Shape:
    """The spatial shape that `steps` turn `shape` into."""
    for step in steps:
        match step:
            case SharedWindow() | Pool():
                shape = tuple(slide.outputs for slide in step.slides)
            case MeanOverPairs() | MeanOverPositions():
                shape = ()
            case Gather() | Coupled():
                shape = step.shape
            case Branches():
                shape = shape_after(step.branches[0], shape)
    return shape


def keeps_offsets(step: Step) -> bool:
    """Whether K'(p, q) draws only on pairs of positions that lie a single offset apart."""
    mixing = Pool | MeanOverPairs | MeanOverPositions | Gather | Decorrelate | Coupled
    return not any(isinstance(inner, mixing) for inner in walk((step,)))
