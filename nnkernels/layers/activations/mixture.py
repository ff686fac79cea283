"""A sum of blurred steps and kinks, whose Gaussian expectations have closed forms."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.layers.activations.base import Pair
from nnkernels.layers.activations.blurred import blurred, correlation
from nnkernels.layers.activations.terms import Means, sum_over_pairs, with_quadratic
from nnkernels.polynomials import estrin
from nnkernels.precision import matmul, resolve_dtype

CANCELLING = 8  # weights whose sizes add up to more than this lose too many float32 digits
ORDERS = 32  # of the series, which serves the tiles where it reaches rounding
ARCSINE = np.array([2 / math.pi * math.comb(2 * j, j) / 4**j / (2 * j + 1) for j in range(ORDERS)])


@dataclass(frozen=True)
class Mixture:
    """φ(x) = p₀ + p₁ x + p₂ x² + Σᵢ E[stepsᵢ sign(x + nᵢ) + kinksᵢ (|x + nᵢ| - |nᵢ|)].

    The noise nᵢ has variance blursᵢ, so the terms are erfs and their integrals. Two terms give the
    kernels of Sign and Abs at the blurred correlation, whatever the variances are.
    """

    quadratic: tuple[float, ...]
    blurs: tuple[float, ...]
    steps: tuple[float, ...]
    kinks: tuple[float, ...]
    error: float
    max_variance: float = math.inf

    def statistics(self, var: jax.Array) -> _Own:
        if sum(map(abs, self.steps + self.kinks)) > CANCELLING:
            var = var.astype(resolve_dtype())
        blurs, steps, kinks = (np.array(v, var.dtype) for v in (self.blurs, self.steps, self.kinks))
        std = jnp.sqrt(var[..., None] + blurs)
        terms = (kinks * var[..., None] / (std + np.sqrt(blurs)), steps / std, kinks / std)
        means = Means(*(math.sqrt(2 / math.pi) * term.sum(-1) for term in terms))
        # Moments for every position of an image would take too much memory.
        powers = _powers(std, steps, kinks) if var.ndim == 1 and self.blurs else None
        return _Own(var, means, powers)

    def dual(self, cov: jax.Array, first: _Own, second: _Own) -> Pair:
        c = cov.astype(first.var.dtype)
        if first.powers is None or second.powers is None:
            sums = self._by_pairs(c, first.var, second.var)
        else:
            one, two = first.powers, second.powers
            t = c * one.inverse * two.inverse
            largest = jnp.minimum((t * t).max(), 1)
            dropped = largest**ORDERS * one.tail.max() * two.tail.max()
            sums = jax.lax.cond(
                dropped < 256 * jnp.finfo(c.dtype).eps * (1 - largest),
                lambda: self._by_powers(c, t, one, two),
                lambda: self._by_pairs(c, first.var, second.var),
            )
        product, slope = with_quadratic(self.quadratic, c, sums, first, second)
        return product.astype(cov.dtype), slope.astype(cov.dtype)

    def _by_powers(self, c: jax.Array, t: jax.Array, one: _Powers, two: _Powers) -> Pair:
        """The same sums by the arcsine's Taylor series, in which the two inputs separate."""
        j = np.arange(ORDERS)

        def series(left: jax.Array, right: jax.Array, *weights: np.ndarray) -> list[jax.Array]:
            left, right = jax.lax.optimization_barrier(
                [jnp.moveaxis(m, -1, 0) for m in (left, right)]
            )
            terms = [left[k] * right[k] for k in j]
            return [
                estrin([term * float(w) for term, w in zip(terms, ws, strict=True)], t * t)
                for ws in weights
            ]

        product = slope = jnp.zeros_like(c)
        if any(self.steps):
            angle, density = series(one.steps, two.steps, ARCSINE, ARCSINE * (2 * j + 1))
            product, slope = t * angle, one.inverse * two.inverse * density
        if any(self.kinks):
            area, angle = series(one.kinks, two.kinks, ARCSINE / (2 * j + 2), ARCSINE)
            product, slope = product + c * t * area, slope + t * angle
        return product, slope

    def _by_pairs(self, c: jax.Array, var1: jax.Array, var2: jax.Array) -> Pair:
        """The sum's share of both expectations, less the product of the means."""
        floor = jnp.finfo(c.dtype).eps ** 3  # keeps 1 / sqrt(gap) and its slope finite
        blurs = np.array(self.blurs, c.dtype)
        weights = [math.sqrt(2 / math.pi) * np.array(w, c.dtype) for w in (self.steps, self.kinks)]
        first, second = (
            (
                jax.vmap(lambda blur, var: blurred(var, blur + floor * var), (0, None))(blurs, var),
                *weights,
            )
            for var in (var1, var2)
        )

        def of_pair(left: Any, right: Any) -> Pair:
            (one, step1, kink1), (two, step2, kink2) = left, right
            rho, gap, angle = correlation(c, one, two)
            steps, kinks = step1 * step2, kink1 * kink2
            product = slope = jnp.zeros_like(c)
            if any(self.steps):
                product += steps * angle
                slope += steps * one.inverse * two.inverse * jax.lax.rsqrt(gap)
            if any(self.kinks):
                product += kinks * c * (angle - rho / (1 + jnp.sqrt(gap)))
                slope += kinks * angle
            return product, slope

        return sum_over_pairs(of_pair, c, first, second)


class _Powers(NamedTuple):
    """Σᵢ weightᵢ (s / sᵢ)²ʲ⁺¹ for each j, where sᵢ² = var + blursᵢ, and s is the least of them."""

    inverse: jax.Array  # 1 / s
    steps: jax.Array
    kinks: jax.Array
    tail: jax.Array  # a bound on all later sums, relative to the first


class _Own(NamedTuple):
    var: jax.Array
    means: Means
    powers: _Powers | None


def _powers(std: jax.Array, steps: np.ndarray, kinks: np.ndarray) -> _Powers:
    least = std.min(-1)
    exponents = np.arange(1, 2 * ORDERS + 2, 2, dtype=std.dtype)[:, None]
    powers = jnp.exp(exponents * jnp.log(least[:, None] / std)[:, None])
    odd, even = matmul(powers[:, :-1], steps), matmul(powers[:, :-1], kinks)
    tail = matmul(powers[:, -1], np.abs(steps) + np.abs(kinks))
    return _Powers(1 / least, odd, even, jax.lax.stop_gradient(tail / (abs(odd) + abs(even))[:, 0]))
