"""Folds repeated steps into loops, so that compile time does not grow with depth."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.limit.steps import (
    Branches,
    Coupled,
    Repeat,
    SharedWindow,
    Slotted,
    Step,
    Steps,
    keeps_offsets,
    walk,
)

LONGEST_BODY = 32  # steps; keeps the search linear in the depth


def fold_repeats(steps: Steps) -> Steps:
    """`steps` with each periodic run as one `Repeat`, and a slot for each step that needs one."""
    return _assign_slots(_fold_runs(steps), itertools.count())


def _fold_runs(steps: Steps) -> Steps:
    steps = tuple(
        Branches(tuple(map(_fold_runs, step.branches)), step.product)
        if isinstance(step, Branches)
        else step
        for step in steps
    )
    labels: dict[Hashable, int] = {}
    kinds = [labels.setdefault(_kind(step), len(labels)) for step in steps]
    folded: list[Step] = []
    start = 0
    while start < len(steps):
        period, count = _longest_run(kinds, start)
        bodies = [steps[start + i * period : start + (i + 1) * period] for i in range(count)]
        folded.append(Repeat(jax.tree.map(_stack, *bodies), count) if count > 1 else steps[start])
        start += period * count
    return tuple(folded)


def _kind(step: Step) -> Hashable:
    """Equal for steps that one loop body can stand for. A loop must keep its layout."""
    if not all(map(_keeps_layout, walk((step,)))):
        return object()
    leaves, structure = jax.tree.flatten(step)
    return structure, tuple(np.shape(leaf) for leaf in leaves)


def _keeps_layout(step: Step) -> bool:
    match step:
        case SharedWindow():
            return all(slide.stride == 1 and slide.outputs == slide.size for slide in step.slides)
        case Coupled():
            return step.shape == step.before and not step.batchwise
        case Branches() | Repeat():
            return True  # their inner steps are asked too
    return keeps_offsets(step)


def _longest_run(kinds: Sequence[int], start: int) -> tuple[int, int]:
    """The period and the count of the repetition from `start` that covers most steps."""
    best = (1, 1)
    for period in range(1, LONGEST_BODY + 1):
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        count = (end - start) // period
        if count > 1 and period * count > best[0] * best[1]:
            best = (period, count)
    return best


def _stack(*values: Any) -> Any:
    on_device = any(isinstance(value, jax.Array) for value in values)
    return jnp.array(values) if on_device else np.array(values)


def _assign_slots(steps: Steps, counter: Iterator[int]) -> Steps:
    def number(step: Any) -> Any:
        return dataclasses.replace(step, slot=next(counter)) if isinstance(step, Slotted) else step

    return jax.tree.map(number, steps, is_leaf=lambda node: isinstance(node, Slotted))
