"""Activations that are given as a function, or as a formula for their kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from nnkernels.checks import as_scale, error_if
from nnkernels.layers.activations.base import ActivationLayer, Pair, clipped, with_slope
from nnkernels.layers.activations.mixture import Mixture
from nnkernels.layers.activations.series import Series, expand
from nnkernels.layers.activations.spline import Spline
from nnkernels.layers.signal import ArchitectureError
lazy from nnkernels.layers.activations.fitting import fit
lazy from nnkernels.layers.activations.knots import as_spline

Function = Callable[[jax.Array], jax.Array]
type Form = Mixture | Spline | Series
MODERATE_VARIANCE = 1000.0  # a fit reaches it for bumps, and before exp and cosh overflow
SAMPLED_POINTS = 4096  # `fn` always gets this many, so that it is compiled once


class Activation(ActivationLayer):
    """Any elementwise JAX function, approximated by one whose kernels have a closed form.

    `error` bounds the error of E[φφ] and of E[φ'φ'], relative to their values on the diagonal. It
    holds up to `max_variance`, which is infinite for sigmoids, smooth rectifiers and polynomials.
    A function that cannot be brought within `tolerance` is refused.

    >>> Activation(jax.nn.mish).error < 1e-6
    True
    """

    fn: Function = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)

    def __init__(self, fn: Function, *, tolerance: float = 1e-6):
        if not callable(fn):
            raise TypeError(f"Activation needs a function, such as jnp.tanh, not {fn!r}.")
        self.fn, self.tolerance = fn, as_scale(tolerance, "tolerance", positive=True)
        _resolve(fn, self.tolerance)  # refuses at once

    @property
    def form(self) -> Form:
        return _resolve(self.fn, self.tolerance)[0]

    @property
    def error(self) -> float:
        return self.form.error

    @property
    def max_variance(self) -> float:
        return self.form.max_variance

    @property
    def zero_mean(self) -> bool:
        return _resolve(self.fn, self.tolerance)[1]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fn(x)

    def statistics(self, var: jax.Array) -> Any:
        if self.max_variance < math.inf:
            var = error_if(
                var,
                (var > self.max_variance).any(),
                f"This Activation is resolved only up to a variance of {self.max_variance:.3g}, "
                "and its input has more. Lower w_std or b_std, or scale the inputs down. If the "
                "function overflows on the way, as exp and cosh do, write it with jax.nn or "
                "jnp.logaddexp.",
            )
        return self.form.statistics(var)

    def dual(self, cov: jax.Array, first: Any, second: Any) -> Pair:
        return self.form.dual(cov, first, second)


class Tanh(Activation):
    """tanh x."""

    def __init__(self) -> None:
        super().__init__(jnp.tanh)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__(jax.nn.sigmoid)


class Silu(Activation):
    """x / (1 + exp(-x))."""

    def __init__(self) -> None:
        super().__init__(jax.nn.silu)


class Softplus(Activation):
    """log(1 + exp x)."""

    def __init__(self) -> None:
        super().__init__(jax.nn.softplus)


class Elu(Activation):
    """x above 0, and exp(x) - 1 below."""

    def __init__(self) -> None:
        super().__init__(jax.nn.elu)


class DualActivation(ActivationLayer):
    """The activation for which E[φφ] = `nngp(cov, var1, var2)`. E[φ'φ'] is its derivative in `cov`.

    `nngp` must broadcast its arguments. `fn` is φ itself, which only finite networks need.
    """

    nngp: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = eqx.field(static=True)
    fn: Function | None = eqx.field(static=True, default=None)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.fn is None:
            raise ArchitectureError(
                "a finite network needs the function: DualActivation(nngp, fn)."
            )
        return self.fn(x)

    def dual(self, cov: jax.Array, first: jax.Array, second: jax.Array) -> Pair:
        cov = clipped(cov, jnp.sqrt(jax.lax.stop_gradient(first * second)))
        return with_slope(lambda c: self.nngp(c, first, second).astype(c.dtype), cov)


@functools.lru_cache(maxsize=128)
def _resolve(fn: Function, tolerance: float) -> tuple[Form, bool]:
    """The form that resolves `fn`, and whether `fn` is odd."""
    # The fit's matrices are so small that BLAS threads only get in each other's way.
    with jax.enable_x64(True), jax.core.eval_context(), threadpool_limits(1):
        sample = _sampler(fn)
        x = np.geomspace(1e-3, 30, 50)
        odd = np.allclose(sample(x)[0], -sample(-x)[0], rtol=1e-12, atol=0)
        with np.errstate(all="ignore"):  # a form that does not suit `fn` fails on its error
            form = _best_form(fn, sample, tolerance)
    if form.max_variance < 1:
        raise ValueError(
            f"Activation cannot resolve {getattr(fn, '__name__', fn)} to {tolerance:g}. It may "
            "jump, not be finite, oscillate fast, or have a kink away from 0 between pieces that "
            "are not lines or parabolas. Raise `tolerance`, smooth the function, or give its "
            "kernel to DualActivation."
        )
    return form, odd


def _best_form(fn: Function, sample: Callable, tolerance: float) -> Form:
    if everywhere := as_spline(sample, tolerance) or fit(sample, tolerance):
        return everywhere
    series = expand(fn, sample, tolerance)
    if series.max_variance >= MODERATE_VARIANCE:
        return series
    return fit(sample, tolerance, MODERATE_VARIANCE) or series


def _sampler(fn: Function) -> Callable[[np.ndarray], np.ndarray]:
    """x -> φ(x) and φ'(x), in NumPy."""
    both = jax.jit(lambda x: jnp.stack(jax.jvp(lambda x: 1.0 * fn(x), (x,), (jnp.ones_like(x),))))

    def sample(x: np.ndarray) -> np.ndarray:
        return np.asarray(both(np.resize(x, SAMPLED_POINTS)))[..., : len(x)]

    x = np.linspace(-1, 2, 7)
    try:
        shape = jax.eval_shape(lambda x: fn(x), np.zeros(SAMPLED_POINTS)).shape
    except jax.errors.JAXTypeError:
        raise TypeError("Activation needs a function written in jax.numpy.") from None
    if shape != (SAMPLED_POINTS,) or not np.allclose(
        sample(x)[:, :2], sample(x[:2]), equal_nan=True
    ):
        raise ValueError("Activation needs a function that acts on each entry alone.")
    return sample
