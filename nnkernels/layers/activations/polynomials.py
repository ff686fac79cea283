"""Polynomial activations."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np

from nnkernels.checks import as_count, as_real
from nnkernels.layers.activations.base import ActivationLayer, Pair
from nnkernels.polynomials import horner


class Polynomial(ActivationLayer):
    """Σₖ coefficients[k] xᵏ. With mₖ(a) = E[φ⁽ᵏ⁾(u)], itself a polynomial in a:

    E[φφ] = Σₖ mₖ(a) mₖ(b) cᵏ / k!, and E[φ'φ'] is its derivative in c. Mehler 1866.
    """

    coefficients: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, coefficients: Sequence[float]):
        self.coefficients = tuple(as_real(value, "A coefficient") for value in coefficients) or (0,)

    @property
    def zero_mean(self) -> bool:
        return not any(self.coefficients[::2])

    def __call__(self, x: jax.Array) -> jax.Array:
        return horner(self.coefficients, x)

    def statistics(self, var: jax.Array) -> list[jax.Array]:
        """mₖ / sqrt(k!). The mean of the k-th derivative of xᵏ⁺²ʲ is (k + 2j)! (a / 2)ʲ / j!."""

        def moment(k: int) -> jax.Array:
            terms = enumerate(self.coefficients[k::2])
            weights = [p * (math.factorial(k + 2 * j) / math.factorial(j)) for j, p in terms]
            return horner([w / math.sqrt(math.factorial(k)) for w in weights], var / 2)

        return [moment(k) for k in range(len(self.coefficients))]

    def dual(self, cov: jax.Array, first: list, second: list) -> Pair:
        terms = [a * b for a, b in zip(first, second, strict=True)]
        return horner(terms, cov), horner([k * term for k, term in enumerate(terms)][1:], cov)


class Monomial(Polynomial):
    """xⁿ."""

    def __init__(self, degree: int):
        super().__init__([0] * as_count(degree, "degree", 0) + [1])


class Hermite(Polynomial):
    """Heₙ(x) / sqrt(n!), for which E[φφ] = cⁿ at unit variances."""

    def __init__(self, degree: int):
        powers = np.polynomial.hermite_e.herme2poly([0] * as_count(degree, "degree", 0) + [1])
        super().__init__((powers / math.sqrt(math.factorial(degree))).tolist())
