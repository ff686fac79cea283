"""The gradients of any model's outputs in their cheapest form, and their products as a job."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Inputs, take_rows
from nnkernels.finite.factors import Factors
from nnkernels.finite.model import NOT_FINITE, Model
from nnkernels.finite.taps import Taps, View
from nnkernels.limit.jobs import Job
from nnkernels.limit.windows import add_up

GRADIENT_ENTRIES = 2**22  # of one example; outputs are taken in groups to stay below it


class Survey(eqx.Module):
    """What tracing a model on one example shows.

    Attributes:
        tapped: the parameters whose gradients are kept as factors.
        group: how many of the `outputs` are differentiated at a time.
        entries: the size of one example's gradients for such a group.
        products: the size of the largest Gram matrix for one pair of examples.
    """

    outputs: int = eqx.field(static=True)
    tapped: frozenset[int] = eqx.field(static=True)
    group: int = eqx.field(static=True)
    entries: int = eqx.field(static=True)
    products: int = eqx.field(static=True)

    @property
    def groups(self) -> int:
        return math.ceil(self.outputs / self.group)


class Rows(NamedTuple):
    """Examples, and for each the group of outputs to differentiate."""

    x: Inputs
    group: Any


@jax.jit
def survey(model: Model, x: Inputs) -> Survey:
    """Its result holds no arrays, so `jit` serves only as a cache."""
    example = take_rows(x, 0)
    everything = frozenset(range(len(model.trained)))
    outputs, taps = _tapped_pass(model, everything, model.trained, None, example)
    tapped = taps.factored(everything)
    one = jax.eval_shape(
        lambda: gradients(model, tapped, take_rows(x, slice(1)), outputs[None, None])
    )
    # The backward pass also holds a cotangent of each product's size.
    entries = sum(leaf.size for leaf in jax.tree.leaves(one)) + sum(u.zeros.size for u in taps.uses)
    groups = math.ceil(outputs.size / max(1, GRADIENT_ENTRIES // max(1, entries)))
    group = math.ceil(outputs.size / groups)
    products = max((factors.entries_per_pair for factors in one), default=1)
    return Survey(outputs.size, tapped, group, max(1, entries * group), products)


def gradients(
    model: Model, tapped: frozenset[int], x: Inputs, directions: jax.Array, full: bool = False
) -> list[Factors]:
    """Factors of each example's gradients along its `directions`, shaped (n, group, outputs)."""

    def one(example: Inputs, directions: jax.Array) -> tuple[list[tuple], list[jax.Array]]:
        uses = _tapped_pass(model, tapped, model.trained, None, example)[1].uses

        def outputs(nudges: list, others: dict[int, jax.Array]) -> tuple[jax.Array, list]:
            trained = [others.get(at, leaf) for at, leaf in enumerate(model.trained)]
            result, taps = _tapped_pass(model, tapped, trained, nudges, example)
            return result, [use.tap.inputs for use in taps.uses]

        others = {at: leaf for at, leaf in enumerate(model.trained) if at not in tapped}
        _, pull_back, inputs = jax.vjp(outputs, [u.zeros for u in uses], others, has_aux=True)
        cotangents, explicit = jax.vmap(pull_back)(directions)
        by_leaf = defaultdict(list)
        for use, own_inputs, cotangent in zip(uses, inputs, cotangents, strict=True):
            arranged = jax.vmap(use.tap.arrange, out_axes=2)(cotangent)
            by_leaf[use.leaf].append((own_inputs, arranged))
        # Shared weights see all their uses as further positions.
        joined = [jax.tree.map(lambda *a: jnp.concatenate(a, 1), *own) for own in by_leaf.values()]
        return joined, list(explicit.values())

    factored, explicit = jax.tree.map(lambda a: a.astype(model.dtype), jax.vmap(one)(x, directions))
    return [
        *(Factors.cheapest(inputs, cotangents, full) for inputs, cotangents in factored),
        *(Factors.explicit(gradient, full) for gradient in explicit),
    ]


def _tapped_pass(
    model: Model, tapped: frozenset[int], trained: list, nudges: list | None, example: Inputs
) -> tuple[jax.Array, Taps]:
    jaxpr, taps = jax.make_jaxpr(model.single)(model.trained, example), Taps(nudges)
    leaves = [View(leaf, at) if at in tapped else leaf for at, leaf in enumerate(trained)]
    (outputs,) = taps.run(jaxpr, [*leaves, *jax.tree.leaves(example)])
    return outputs, taps


class ModelJob(Job):
    """Products for a model's outputs: summed over equal outputs, or else `full`."""

    distinct_diagonal = False
    not_finite = NOT_FINITE
    model: Model
    full: bool = eqx.field(static=True)
    side: int = eqx.field(static=True)

    @property
    def longest_side(self) -> int:
        return self.side


class TangentJob(ModelJob):
    """Products of gradients in a group of outputs."""

    panel_bytes = 2**29  # gradients cost far more than their products, so keep many
    survey: Survey

    @property
    def working_entries(self) -> int:
        return self.survey.products * (self.survey.group**2 if self.full else 1)

    @property
    def prepared_entries(self) -> int:
        return self.survey.entries

    def prepare(self, x: Rows) -> list[Factors]:
        chosen = x.group[:, None] * self.survey.group + jnp.arange(self.survey.group)
        directions = jax.nn.one_hot(chosen, self.survey.outputs, dtype=self.model.dtype)
        nothing = Factors.explicit(jnp.zeros((*chosen.shape, 1), self.model.dtype), self.full)
        return gradients(self.model, self.survey.tapped, x.x, directions, self.full) or [nothing]

    def pair(self, first: list[Factors], second: list[Factors]) -> Any:
        total = add_up(list(map(Factors.gram, first, second, strict=True)))
        return total if self.full else total[..., 0, 0]
