"""The leading corrections in 1 / width to an MLP's NNGP.

For a pair of inputs a and b, write k = (Kₐₐ, Kₐᵦ, Kᵦᵦ) for one network's NNGP at a layer, and
F(k) = E[(φₐ², φₐ φᵦ, φᵦ²)]. To first order k has mean K + M / width and covariance V / width, and
a hidden layer of `width_factor` f gives

    M' = w_std² (F' M + ½ F'' : V),    V' = w_std⁴ (Cov[(φₐ², φₐ φᵦ, φᵦ²)] / f + F' V F'ᵀ).

Yaida 2020, arXiv:1910.00019; Roberts, Yaida and Hanin 2022, arXiv:2106.10165, chapter 4.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnkernels.checks import Inputs, as_input_pair, as_scale, error_if, example_shape
from nnkernels.layers.activations.base import ActivationLayer
from nnkernels.layers.activations.polynomials import Monomial
from nnkernels.layers.affine import Dense
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import require_flat
from nnkernels.layers.pooling import Flatten
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit import tiles
from nnkernels.limit.jobs import Job
from nnkernels.precision import matmul, resolve_dtype
from nnkernels.spectrum import square_root

ANGLES, RADII, LARGEST_RADIUS = 24, 40, 10.0  # quadrature: nodes on each of four arcs, and outwards
TOLERANCE = 1e-3
UNRESOLVED = (
    "The activation varies too fast, or grows too steeply, for quadrature at these variances. "
    "Lower w_std or the inputs' scale, or measure the corrections with kernel_draws."
)


class WidthCorrections(NamedTuple):
    """The limit `nngp`, and the coefficients of 1 / width in the finite NNGP's mean and covariance.

    `shift` is (n1, n2). `vertex` is (n1, n2, 3, 3), for the entries (Kₐₐ, Kₐᵦ, Kᵦᵦ) of each pair.
    """

    nngp: jax.Array
    shift: jax.Array
    vertex: jax.Array

    def mean(self, width: float) -> jax.Array:
        """The mean of one network's NNGP, up to terms in 1 / width²."""
        return self.nngp + self.shift / _as_width(width)

    def var(self, width: float) -> jax.Array:
        """The variance of each entry of one network's NNGP, up to terms in 1 / width²."""
        return self.vertex[..., 1, 1] / _as_width(width)


def width_corrections(net: Layer, x1: Inputs, x2: Inputs | None = None) -> WidthCorrections:
    """For Dense layers with activations between them, perhaps after Flatten.

    >>> import nnkernels as nk
    >>> found = width_corrections(nk.architectures.mlp(3), [[1.0, 0.0]])
    >>> print((found.var(100) / found.nngp**2).round(6))  # 5 depth / width for ReLU
    [[0.15]]
    """
    x1, x2 = as_input_pair(x1, x2)
    layers = as_network(net).flattened()
    if layers and isinstance(layers[0], Flatten):
        layers = layers[1:]
    else:
        require_flat(example_shape(x1)[:-1], "width_corrections")
    *results, miss = tiles.pairwise(_CorrectionJob.of(layers), x1, x2)
    return error_if(WidthCorrections(*results), miss.max() > TOLERANCE, UNRESOLVED)


class _Block(NamedTuple):
    """A hidden layer's activation, and the Dense that reads it."""

    activation: Any
    width_factor: Any
    w_var: Any
    b_var: Any


class _CorrectionJob(Job):
    distinct_diagonal = False
    not_finite = UNRESOLVED
    first: tuple[Any, Any]
    runs: list[_Block]  # each stacks blocks of one kind, for a loop

    @classmethod
    def of(cls, layers: tuple[Layer, ...]) -> _CorrectionJob:
        blocks, before, activation = [], None, None
        for index, layer in enumerate(layers):
            unit_by_unit = isinstance(layer, ActivationLayer) and layer.elementwise
            if isinstance(layer, Dense):
                step = layer.scales.step(learning_rate=1)
                factor = 1.0 if before is None else before.width_factor
                blocks.append(_Block(activation or Monomial(1), factor, step.w_var, step.b_var))
                before, activation = layer, None
            elif unit_by_unit and before and not activation:
                activation = layer
            else:
                raise ArchitectureError(
                    f"Layer {index} ({layer.name}): corrections are known for Dense layers with at "
                    "most one elementwise activation between them. kernel_draws measures others."
                )
        if activation or not blocks:
            raise ArchitectureError("width_corrections needs a network that ends in Dense.")
        runs = itertools.groupby(blocks[1:], jax.tree.structure)
        stacked = [jax.tree.map(lambda *a: jnp.array(a), *run) for _, run in runs]
        return cls((blocks[0].w_var, blocks[0].b_var), stacked)

    @property
    def working_entries(self) -> int:
        return ANGLES * RADII

    def prepare(self, x: Inputs) -> jax.Array:
        rows = jnp.asarray(x, resolve_dtype()).reshape(len(x), -1)
        return rows / math.sqrt(rows.shape[1])

    def pair(self, first: jax.Array, second: jax.Array) -> tuple[jax.Array, ...]:
        products = (first**2).sum(1)[:, None], matmul(first, second.T), (second**2).sum(1)
        k = self.first[0] * jnp.stack(jnp.broadcast_arrays(*products), -1) + self.first[1]
        return jax.vmap(jax.vmap(self._one_pair))(k)

    def mirror(self, result: Any) -> Any:
        swapped = result.swapaxes(0, 1)
        return swapped[..., ::-1, ::-1] if result.ndim == 4 else swapped

    def _one_pair(self, k: jax.Array) -> tuple[jax.Array, ...]:
        state = k, jnp.zeros_like(k), jnp.zeros((3, 3), k.dtype), jnp.zeros((), k.dtype)
        for run in self.runs:
            state, _ = jax.lax.scan(_through_block, state, run)
        return state[0][1], state[1][1], *state[2:]


def _through_block(state: Any, block: _Block) -> tuple[Any, None]:
    (k, shift, vertex, miss), activation = state, block.activation

    def expectations(k: jax.Array) -> jax.Array:
        # A trailing axis keeps a fitted activation off its series, which is for whole tiles.
        first, second = (activation.statistics(k[ends, None]) for ends in (_FIRST, _SECOND))
        return activation.dual(k[:, None], first, second)[0][:, 0]

    mean, slope = expectations(k), jax.jacfwd(expectations)(k)
    bend = (jax.jacfwd(jax.jacfwd(expectations))(k) * vertex).sum((1, 2))
    integrated, cov = _moments(activation, k)
    size = square_root(mean[_FIRST] * mean[_SECOND])
    miss = jnp.maximum(miss, (jnp.abs(integrated - mean) / jnp.where(size > 0, size, 1)).max())
    shift = block.w_var * (matmul(slope, shift) + bend / 2)
    vertex = block.w_var**2 * (cov / block.width_factor + matmul(matmul(slope, vertex), slope.T))
    return (block.w_var * mean + block.b_var, shift, vertex, miss), None


_FIRST, _SECOND = np.array([0, 0, 2]), np.array([0, 2, 2])  # the variances behind each entry of k


def _moments(activation: ActivationLayer, k: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and covariance of (φₐ², φₐ φᵦ, φᵦ²), by quadrature in polar coordinates.

    The arcs end where an input changes sign, so a kink or a jump at 0 costs no accuracy.
    """
    std1, std2 = square_root(k[0]), square_root(k[2])
    angle = jnp.arctan2(square_root(k[0] * k[2] - k[1] ** 2), jnp.where(std1 * std2 > 0, k[1], 1))
    starts = jnp.array([0, angle, math.pi, math.pi + angle])[:, None]
    spans = jnp.array([angle, math.pi - angle] * 2)[:, None]
    (places, arc_weights), (radii, weights) = _legendre(ANGLES, 1), _legendre(RADII, LARGEST_RADIUS)
    turns = (starts + spans * places).reshape(-1, 1)
    weights = (spans * arc_weights).reshape(-1, 1) * (weights * radii * np.exp(-(radii**2) / 2))
    weights = (weights / (2 * math.pi)).astype(k.dtype)
    a, b = (activation(s * jnp.sin(t) * radii) for s, t in ((std1, turns), (std2, turns - angle)))
    squares = a * a, a * b, b * b
    mean = jnp.array([(weights * square).sum() for square in squares])
    centred = [square - own for square, own in zip(squares, mean, strict=True)]
    return mean, jnp.array([[(weights * u * v).sum() for u in centred] for v in centred])


def _legendre(count: int, length: float) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return length * (nodes + 1) / 2, length * weights / 2


def _as_width(width: Any) -> Any:
    return as_scale(width, "width", positive=True)
