"""Infinitely wide networks on the squared error, whose training has a closed form."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from nnkernels.checks import (
    Inputs,
    as_inputs_like,
    as_rows,
    as_training_set,
    count_rows,
    error_if,
    require_finite,
)
from nnkernels.gp.gaussian import require_covariance_room
from nnkernels.gp.prediction import Prediction, for_each_output, in_blocks
from nnkernels.kernels.network import NNGP, NTK
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import input_signal, network_job, require_flat
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.results import Kernels
from nnkernels.memory import require_memory
from nnkernels.precision import matmul
from nnkernels.spectrum import INDEFINITE, ROUNDED_AWAY, Spectrum, decompose


class ClosedForm(eqx.Module):
    """The base class of GradientFlow and GradientDescent.

    Training maps a network f₀ to f₀(x) + W(x)ᵀ (y - f₀(X)), where W(x) = g(Θ) Θ(X, x). A subclass
    gives the gain g of each eigenvalue at the time t.
    """

    net: Layer
    x: Inputs
    y: jax.Array
    nngp: jax.Array
    ntk_spectrum: Spectrum
    rounded_away: jax.Array
    dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(self, net: Layer, x: Inputs, y: ArrayLike, *, dtype: DTypeLike | None = None):
        self.net, self.dtype = net, dtype
        self.x, self.y = as_training_set(x, y)
        require_gaussian_outputs(self, net, self.x, dtype)
        require_memory(
            6 * len(self.y) ** 2 * self.y.dtype.itemsize,
            f"{type(self).__name__} on {len(self.y):,} rows",
            "Train on a subset of the rows: memory grows as the square of their number.",
        )
        nngp, ntk = net.kernels(self.x, dtype=dtype)[:2]
        self.nngp = nngp.astype(self.y.dtype)
        spectrum = decompose(ntk.astype(self.y.dtype), ntk.dtype)
        self.ntk_spectrum = error_if(spectrum, spectrum.indefinite, INDEFINITE)
        self.rounded_away = spectrum.rounds_away(self.x, self.y)

    @abc.abstractmethod
    def _duration(self, t: jax.Array) -> jax.Array:
        """The time of the gradient flow that gets as far along small eigenvalues."""

    @abc.abstractmethod
    def _parameter(self, t: jax.Array) -> Any:
        """What `_gain` needs at this time."""

    @staticmethod
    @abc.abstractmethod
    def _gain(values: jax.Array, parameter: Any) -> jax.Array:
        """The share of the residual that has been learnt along each eigenvector, over λ."""

    @classmethod
    def _remaining_squared(cls, values: jax.Array, parameter: Any) -> jax.Array:
        return (1 - values * cls._gain(values, parameter)) ** 2

    @property
    def max_learning_rate(self) -> jax.Array:
        """2 N / λ_max(Θ): above this rate, gradient descent on the infinite network diverges."""
        return stable_rate(self.ntk_spectrum.values[-1], self.y.size)

    def predict(self, x_test: Inputs, t: ArrayLike = jnp.inf) -> Prediction:
        """The mean Wᵀy over networks, and their variance K(x, x) - 2 Wᵀ K(X, x) + Wᵀ K W."""
        times = self._times(t)

        def at(block: Inputs) -> tuple[jax.Array, jax.Array]:
            cross = self.net.kernels(self.x, block, dtype=self.dtype)[:2]
            return _predict(self, times, *cross, NNGP(self.net, dtype=self.dtype).diag(block))

        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        return Prediction(*in_blocks(at, x_test, self.x, times.ndim))

    def cov(self, x_test: Inputs, t: ArrayLike = jnp.inf) -> jax.Array:
        """The (m, m) covariance over networks of each output, after t's axes."""
        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        require_covariance_room(count_rows(x_test))
        nngp, ntk = self.net.kernels(self.x, x_test, dtype=self.dtype)[:2]
        prior = NNGP(self.net, dtype=self.dtype)(x_test)

        def at(time: jax.Array) -> jax.Array:
            weights = self.ntk_spectrum.apply(self._gain, self._parameter(time), ntk)
            return trained_covariance(prior, nngp, self.nngp, weights)

        return require_finite(for_each_time(at, self._times(t)))

    def evolve(
        self, x_test: Inputs, start: ArrayLike, start_test: ArrayLike, t: ArrayLike = jnp.inf
    ) -> jax.Array:
        """f_t(x_test) for the one network whose outputs begin as f₀(x) and f₀(x_test)."""
        x_test, times = as_inputs_like(x_test, "x_test", self.x, "x"), self._times(t)
        residual = self.y - as_outputs(start, "start", self.x, self.y)
        start_test = as_outputs(start_test, "start_test", x_test, self.y)
        ntk = NTK(self.net, dtype=self.dtype)

        def at(block: Inputs) -> jax.Array:
            return _change(self, times, ntk(block, self.x), residual)

        return start_test + in_blocks(at, x_test, self.x, times.ndim)

    def loss(self, t: ArrayLike) -> jax.Array:
        """The mean training loss: tr((I - Θ g(Θ))² (y yᵀ + outputs K)) / 2N."""
        return require_finite(_loss(self, self._times(t)))

    def _times(self, t: ArrayLike) -> jax.Array:
        times = jnp.asarray(t, self.y.dtype)
        times = error_if(times, ~(times >= 0).all(), "t must be at least 0, and not NaN.")
        # Eigenvalues that were lost to rounding begin to matter only after this long.
        late = (self._duration(times) / self.y.size * self.ntk_spectrum.level > 0.01).any()
        return error_if(times, late & self.rounded_away, f"{ROUNDED_AWAY} Or stop at an earlier t.")


def stable_rate(top_eigenvalue: Any, entries: Any, momentum: Any = 0.0) -> Any:
    """2 N (1 + β) / λ_max, for N entries of y and momentum β. Lee et al. 2019, arXiv:1902.06720."""
    return 2 * entries * (1 + momentum) / top_eigenvalue


def trained_covariance(prior: Any, cross: Any, train: Any, weights: Any) -> jax.Array:
    """That of f(x) - Wᵀ f(X), given the covariances of x with x, X with x, and X with X."""
    half = prior / 2 + matmul(weights.T, matmul(train, weights) / 2 - cross)
    return half + half.T


def require_gaussian_outputs(owner: object, net: Layer, x: Inputs, dtype: DTypeLike | None) -> None:
    name = type(owner).__name__
    _, output = network_job(as_network(net), input_signal(net, x), Kernels._fields, dtype)
    require_flat(output.shape, name)
    if not output.gaussian:
        raise ArchitectureError(f"{name} needs Gaussian outputs. End the network in Dense.")


def as_outputs(values: ArrayLike, name: str, x: Inputs, y: jax.Array) -> jax.Array:
    """A network's outputs on `x`, shaped like the targets `y`."""
    outputs, shape = as_rows(values, name), (count_rows(x), *y.shape[1:])
    if outputs.shape not in (shape, (*shape, 1)):
        raise ValueError(f"{name} must have shape {shape}, not {outputs.shape}.")
    return jnp.asarray(outputs, y.dtype).reshape(shape)


def for_each_time(fn: Any, times: jax.Array) -> Any:
    results = jax.lax.map(fn, times.ravel())
    return jax.tree.map(lambda leaf: leaf.reshape(times.shape + leaf.shape[1:]), results)


@jax.jit
def _predict(
    flow: ClosedForm, times: jax.Array, nngp: jax.Array, ntk: jax.Array, prior_var: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def at(time: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = flow.ntk_spectrum.apply(flow._gain, flow._parameter(time), ntk)
        var = prior_var + (weights * (matmul(flow.nngp, weights) - 2 * nngp)).sum(0)
        return matmul(weights.T, flow.y), for_each_output(var.clip(0), flow.y)

    return for_each_time(at, times)


@jax.jit
def _change(flow: ClosedForm, times: jax.Array, ntk: jax.Array, residual: jax.Array) -> jax.Array:
    def at(time: jax.Array) -> jax.Array:
        columns = residual.reshape(len(residual), -1)
        weights = flow.ntk_spectrum.apply(flow._gain, flow._parameter(time), columns)
        return matmul(ntk, weights.reshape(residual.shape))

    return for_each_time(at, times)


@jax.jit
def _loss(flow: ClosedForm, times: jax.Array) -> jax.Array:
    y = flow.y.reshape(len(flow.y), -1)
    moment = matmul(y, y.T) + y.shape[1] * flow.nngp

    @jax.checkpoint
    def trace(time: jax.Array) -> jax.Array:
        return flow.ntk_spectrum.trace(type(flow)._remaining_squared, flow._parameter(time), moment)

    traces = jax.lax.map(trace, times.ravel(), batch_size=16)  # a gradient holds n² for each
    return traces.reshape(times.shape).clip(0) / (2 * y.size)
