"""The primitive steps that every layer's rule is written in.

A step maps K(p, q) and Θ(p, q), the NNGP and the NTK between position p of one input and
position q of another. Steps are plain data: `planner` arranges them and `executor` runs them.
"""

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import equinox as eqx
import jax

from nnkernels.checks import Scalar
from nnkernels.limit.windows import Slide

Shape: TypeAlias = tuple[int, ...]


class Step(eqx.Module):
    """The base class of steps."""


Steps: TypeAlias = tuple[Step, ...]


class Affine(Step):
    """Fresh weights and biases: K' = w_var K + b_var, and Θ' = w_var Θ + K'."""

    w_var: Scalar
    b_var: Scalar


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


class Dual(Protocol):
    """What the engine needs of an activation φ."""

    def statistics(self, var: jax.Array) -> Any:
        """Arrays shaped like `var` that depend on one input alone, so are computed once."""

    def dual(self, cov: jax.Array, first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        """E[φ(u) φ(v)] and E[φ'(u) φ'(v)] for centred Gaussians u, v with covariance `cov`."""


class Pointwise(Step):
    """An activation: K' = E[φ(u) φ(v)], and Θ' = Θ E[φ'(u) φ'(v)].

    `slot` is the key of this step's statistics. The planner assigns it.
    """

    rule: Dual
    slot: int = eqx.field(static=True, default=-1)


class Branches(Step):
    """The sum of uncorrelated branches, each of which starts from the same kernels."""

    branches: tuple[Steps, ...]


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
    return [step.slot for step in walk(steps) if isinstance(step, Pointwise)]


def shape_after(steps: Steps, shape: Shape) -> Shape:
    """The spatial shape that `steps` turn `shape` into."""
    for step in steps:
        match step:
            case SharedWindow() | Pool():
                shape = tuple(slide.outputs for slide in step.slides)
            case MeanOverPairs() | MeanOverPositions():
                shape = ()
            case Branches():
                shape = shape_after(step.branches[0], shape)
    return shape


def keeps_offsets(step: Step) -> bool:
    """Whether K'(p, q) draws only on pairs of positions that lie a single offset apart."""
    mixing = Pool | MeanOverPairs | MeanOverPositions
    return not any(isinstance(inner, mixing) for inner in walk((step,)))
