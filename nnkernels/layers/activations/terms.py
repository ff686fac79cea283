"""Gaussian expectations of a quadratic plus a sum of terms, given those of each pair of terms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkernels.layers.activations.base import Pair


class Means(NamedTuple):
    """For one input: the means of the sum of terms, and of its first two derivatives."""

    value: jax.Array
    slope: jax.Array
    bend: jax.Array


def sum_over_pairs(of_pair: Callable[[Any, Any], Pair], c: jax.Array, one: Any, two: Any) -> Pair:
    """Σᵢⱼ `of_pair(one[i], two[j])`, each shaped like `c`, in loops that a gradient recomputes."""

    def summed(add: Callable[[Pair, Any], Pair], sums: Pair, terms: Any) -> Pair:
        step = jax.checkpoint(lambda sums, term: (add(sums, term), None), prevent_cse=False)
        return jax.lax.scan(step, sums, terms)[0]

    def add_pair(left: Any, sums: Pair, right: Any) -> Pair:
        return jax.tree.map(jnp.add, sums, of_pair(left, right))

    def add_row(sums: Pair, left: Any) -> Pair:
        return summed(functools.partial(add_pair, left), sums, two)

    return summed(add_row, (jnp.zeros_like(c), jnp.zeros_like(c)), one)


def with_quadratic(
    quadratic: tuple[float, ...], c: jax.Array, sums: Pair, first: Any, second: Any
) -> Pair:
    """Both expectations of p₀ + p₁ x + p₂ x² + terms. `first` and `second` have `var` and `means`.

    `sums` are those of the terms alone, less the product of their means. The quadratic meets the
    terms only in the first three orders of Mehler's series.
    """
    constant, line, curve = quadratic
    one, two = first.means, second.means
    mean1, mean2 = (own.means.value + constant + curve * own.var for own in (first, second))
    linear = line * (line + one.slope + two.slope)
    square = 2 * curve * (2 * curve + one.bend + two.bend)
    return sums[0] + mean1 * mean2 + c * (linear + 0.5 * c * square), sums[1] + linear + c * square
