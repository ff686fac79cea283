"""A run of elementwise operations on one signal, as an activation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from nnkernels.layers.signal import ArchitectureError

ELEMENTWISE = frozenset(
    """abs add and asinh atan cbrt clamp convert_element_type copy cos cosh div eq erf erfc exp exp2
    expm1 ge gt integer_pow le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n
    sign sin sinh sqrt square sub tanh""".split()  # noqa: SIM905
)
PROBES = np.r_[-np.geomspace(1e-4, 1e4, 200), np.geomspace(1e-4, 1e4, 200)]
EXACT = (nk.Relu(), nk.Erf(), nk.Gelu(), nk.Sin(), nk.Cos(), nk.Sign())


@dataclass(frozen=True)
class _Sampled:
    """A function that is known by its values, since each reading of a module makes a new one."""

    values: bytes
    fn: Callable[[Any], Any] = field(compare=False)


@functools.lru_cache(maxsize=128)
def _fitted(function: _Sampled) -> nk.Layer:
    return nk.Activation(function.fn)


def as_layer(fn: Callable[[Any], Any]) -> nk.Layer:
    """With a closed form, if the function has the values of one."""
    with jax.enable_x64(True):
        try:
            values = np.asarray(fn(probes := jnp.asarray(PROBES)), float)
        except TypeError:
            raise ArchitectureError("it computes with whole numbers.") from None
        left, right = (values / PROBES)[[0, -1]].tolist()
        if np.allclose(values, np.where(PROBES < 0, left, right) * PROBES, rtol=1e-12, atol=0):
            if np.isclose(left, right, rtol=1e-12, atol=0):
                return nk.Identity() if right == 1 else nk.Scale(right)
            return nk.Relu() if (left, right) == (0, 1) else nk.ABRelu(left, right)
        for layer in EXACT:
            if np.allclose(values, layer(probes), rtol=1e-12, atol=1e-14):
                return layer
    try:
        return _fitted(_Sampled(values.tobytes(), fn))
    except ValueError:
        raise ArchitectureError(
            "no series resolves it. It may jump, or have a kink or a sharp bend."
        ) from None
