"""The activations. `do_stabilize` and `do_clip` change nothing: the native ones always do both."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import nnkernels as nk
from nnkernels.layers.activations.base import Pair
from nnkernels.nt.stax.masks import same_mask, with_masks
from nnkernels.nt.stax.requirements import Diagonal
from nnkernels.nt.stax.triples import Triple, triple

FINE_DEGREE = 100


def _elementwise(name: str, fn: Callable, native: Callable[[], nk.Layer]) -> Triple:
    return triple(
        name,
        lambda rng, input_shape: (input_shape, ()),
        with_masks(lambda params, inputs, **_: fn(inputs), same_mask),
        lambda stream, call: stream.then(native(), stream.shape),
        diagonal_spatial=Diagonal(),
    )


def _of(layer: nk.ActivationLayer) -> Triple:
    return _elementwise(
        layer.name, lambda x: layer(x).astype(jnp.result_type(x, float)), lambda: layer
    )


def Erf(a: Any = 1.0, b: Any = 1.0, c: Any = 0.0) -> Triple:
    return _of(nk.Erf(a, b, c))


def Sigmoid_like() -> Triple:
    return _of(nk.SigmoidLike())


def Gabor() -> Triple:
    return _of(nk.Gabor())


def Gelu(approximate: bool = False) -> Triple:
    return _of(nk.Gelu(approximate))


def Sin(a: Any = 1.0, b: Any = 1.0, c: Any = 0.0) -> Triple:
    return _of(nk.Sin(a, b, c))


def Cos(a: Any = 1.0, b: Any = 1.0, c: Any = 0.0) -> Triple:
    return _of(nk.Cos(a, b, c))


def Rbf(gamma: Any = 1.0) -> Triple:
    return _of(nk.Rbf(gamma))


def ABRelu(a: Any, b: Any, do_stabilize: bool = False) -> Triple:
    return _of(nk.ABRelu(a, b))


def Relu(do_stabilize: bool = False) -> Triple:
    return _of(nk.Relu())


def LeakyRelu(alpha: Any, do_stabilize: bool = False) -> Triple:
    return _of(nk.LeakyRelu(alpha))


def Abs(do_stabilize: bool = False) -> Triple:
    return _of(nk.Abs())


def Sign() -> Triple:
    return _of(nk.Sign())


def Exp(a: Any = 1, b: Any = 1) -> Triple:
    return _of(nk.Exp(a, b))


def Gaussian(a: Any = 1, b: Any = -1) -> Triple:
    return _of(nk.Gaussian(a, b))


def ExpNormalized(gamma: Any = 1, shift: Any = -1, do_clip: bool = False) -> Triple:
    """Its finite form, which neural-tangents lacks, takes the last axis for the channels."""
    return _of(nk.ExpNormalized(gamma, shift))


def Hermite(degree: int) -> Triple:
    return _of(nk.Hermite(degree))


def Monomial(degree: int) -> Triple:
    return _of(nk.Monomial(degree))


def RectifiedMonomial(degree: int) -> Triple:
    return _of(nk.RectifiedMonomial(degree))


def Polynomial(coef: Sequence[float]) -> Triple:
    return _of(nk.Polynomial(coef))


def Elementwise(
    fn: Callable | None = None, nngp_fn: Callable | None = None, d_nngp_fn: Callable | None = None
) -> Triple:
    """`nk.DualActivation` or, without `nngp_fn`, `nk.Activation`."""
    if nngp_fn is None:
        if fn is None:
            raise ValueError("Elementwise needs fn, nngp_fn or both.")
        return ElementwiseNumerical(fn, 0)
    if d_nngp_fn is None:
        return _of(nk.DualActivation(jnp.vectorize(nngp_fn), fn))
    return _of(_WithSlope(jnp.vectorize(nngp_fn), fn, slope=jnp.vectorize(d_nngp_fn)))


def ElementwiseNumerical(fn: Callable, deg: int, df: Callable | None = None) -> Triple:
    """`nk.Activation`, which differentiates `fn` itself. A high `deg` tightens its tolerance."""

    @functools.cache
    def native() -> nk.Layer:
        if deg >= FINE_DEGREE:
            with contextlib.suppress(ValueError):  # only smooth functions resolve so finely
                if (fine := nk.Activation(fn, tolerance=1e-8)).max_variance == math.inf:
                    return fine
        return nk.Activation(fn)

    return _elementwise("ElementwiseNumerical", fn, native)


class _WithSlope(nk.DualActivation):
    slope: Callable = eqx.field(static=True, kw_only=True)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        product, _ = super().dual(cov, first, second)
        return product, self.slope(cov, first, second).astype(cov.dtype)
