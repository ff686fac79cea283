"""Two ways to evaluate a polynomial. Its coefficients run from the constant up."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def horner(coefficients: Sequence, x: jax.Array) -> jax.Array:
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def estrin(coefficients: list, x: jax.Array) -> jax.Array:
    """Estrin's scheme, whose chains of dependent operations are shorter than Horner's."""
    terms: list = list(coefficients)
    while len(terms) > 1:
        pairs = [low + x * high for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]
