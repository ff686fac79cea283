"""Gradients in a matrix of weights, kept as the factors that they are the product of."""

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.precision import HIGHEST, matmul


class Factors(eqx.Module):
    """An output's gradient in one set of weights is Σ_p inputs[p] ⊗ cotangents[p].

    p runs over the positions that share the weights. Most layers have one set. Products of two
    such gradients need only Gram matrices of the factors. Novak et al. 2022, arXiv:2206.08720.

    Products are between all outputs if `full`, and otherwise summed over equal ones. Each example's
    factors are stored as one row, since XLA copies arrays with further axes.
    """

    inputs: jax.Array | None  # without them, `cotangents` is the gradient itself
    cotangents: jax.Array
    sets: int = eqx.field(static=True)
    positions: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)  # that are kept apart

    @classmethod
    def cheapest(cls, inputs: jax.Array, cotangents: jax.Array, full: bool = False) -> Factors:
        """These factors, or the gradient itself if products of that cost less.

        Shapes are (n, sets, positions, fan-in) and (n, sets, positions, outputs, units).
        """
        (n, sets, positions, outputs, units), fan_in = cotangents.shape, inputs.shape[-1]
        per_pair = units * outputs ** (2 if full else 1)
        if positions == 1 or positions**2 * (fan_in + per_pair) < fan_in * per_pair:
            rows = inputs.reshape(n, -1), cotangents.reshape(n, -1)
            return cls(*rows, sets, positions, outputs if full else 1)
        gradient = matmul(inputs.mT, cotangents.reshape(n, sets, positions, -1))
        if full:
            gradient = gradient.reshape(n, -1, outputs, units).swapaxes(1, 2)
        return cls.explicit(gradient, full)

    @classmethod
    def explicit(cls, gradient: jax.Array, full: bool = False) -> Factors:
        """From the gradient itself, shaped (n, outputs, ...)."""
        rows = gradient.reshape(len(gradient), -1)
        return cls(None, rows, 1, 1, gradient.shape[1] if full else 1)

    @property
    def entries_per_pair(self) -> int:
        """In the Gram matrices."""
        return self.sets * (self.positions * self.outputs) ** 2

    def gram(self, other: Factors) -> jax.Array:
        """The gradients' products, shaped (n1, n2, outputs, outputs)."""
        products = self._products(self.cotangents, other.cotangents, self.outputs)
        if self.inputs is not None and other.inputs is not None:
            products *= self._products(self.inputs, other.inputs, 1)
        return products.sum((0, 2, 5)).swapaxes(1, 2)

    def _products(self, left: jax.Array, right: jax.Array, outputs: int) -> jax.Array:
        """Shaped (sets, n1, positions, outputs, n2, positions, outputs)."""

        def matrices(rows: jax.Array) -> jax.Array:
            by_set = rows.reshape(len(rows), self.sets, -1).swapaxes(0, 1)
            sets = (self.sets,) if self.sets > 1 else ()
            return by_set.reshape(*sets, len(rows) * self.positions * outputs, -1)

        both = matrices(left), matrices(right)
        products = jnp.einsum("...ac,...bc->...ab", *both, precision=HIGHEST)
        own = self.positions, outputs
        return products.reshape(self.sets, len(left), *own, len(right), *own)
