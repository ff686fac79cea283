"""Infinitely wide networks under gradient descent on the squared error, in closed form."""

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
from nnkernels.gp.prediction import Prediction, for_each_output, in_blocks
from nnkernels.kernels.network import NNGP, NTK
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.evaluation import input_signal, network_job, require_flat
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.results import Kernels
from nnkernels.memory import require_memory
from nnkernels.precision import matmul
from nnkernels.spectrum import INDEFINITE, ROUNDED_AWAY, Spectrum, decompose


class GradientFlow(eqx.Module):
    """Infinitely many infinitely wide networks, trained on (x, y) from random parameters.

    The loss is half the squared error, averaged over all N entries of y, and the time t is learning
    rate x steps. A network that starts as f₀ becomes

        f_t(x) = f₀(x) + W(x)ᵀ (y - f₀(X)),  with  W(x) = Θ⁻¹ (I - exp(-Θ t / N)) Θ(X, x).

    f₀ is a Gaussian process with the NNGP kernel K, so f_t is one too. One eigendecomposition of Θ
    serves all times. `t` is a number, infinity included, or an array whose axes then lead.
    Lee et al. 2019, arXiv:1902.06720, section 2.

    >>> import nnkernels as nk
    >>> flow = nk.GradientFlow(nk.Dense(), [[1.0]], [2.0])
    >>> print(flow.predict([[1.0]], t=[0, 1, float("inf")]).mean.round(3).T)
    [[0.    1.264 2.   ]]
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
        _, output = network_job(as_network(net), input_signal(net, self.x), Kernels._fields, dtype)
        require_flat(output.shape, "GradientFlow")
        if not output.gaussian:
            raise ArchitectureError(
                "GradientFlow needs Gaussian outputs. End the network in Dense."
            )
        require_memory(
            6 * len(self.y) ** 2 * self.y.dtype.itemsize,
            f"Gradient flow on {len(self.y):,} rows",
            "Train on a subset of the rows: memory grows as the square of their number.",
        )
        nngp, ntk = net.kernels(self.x, dtype=dtype)[:2]
        self.nngp = nngp.astype(self.y.dtype)
        spectrum = decompose(ntk.astype(self.y.dtype), ntk.dtype)
        self.ntk_spectrum = error_if(spectrum, spectrum.indefinite, INDEFINITE)
        self.rounded_away = spectrum.rounds_away(self.x, self.y)

    @property
    def max_learning_rate(self) -> jax.Array:
        """2 N / λ_max(Θ): above this rate, gradient descent on the infinite network diverges."""
        return 2 * self.y.size / self.ntk_spectrum.values[-1]

    def predict(self, x_test: Inputs, t: ArrayLike = jnp.inf) -> Prediction:
        """The mean Wᵀy over networks, and their variance K(x, x) - 2 Wᵀ K(X, x) + Wᵀ K W."""
        times = self._scaled(t)

        def at(block: Inputs) -> tuple[jax.Array, jax.Array]:
            cross = self.net.kernels(self.x, block, dtype=self.dtype)[:2]
            return _predict(self, times, *cross, NNGP(self.net, dtype=self.dtype).diag(block))

        x_test = as_inputs_like(x_test, "x_test", self.x, "x")
        return Prediction(*in_blocks(at, x_test, self.x, times.ndim))

    def evolve(
        self, x_test: Inputs, start: ArrayLike, start_test: ArrayLike, t: ArrayLike = jnp.inf
    ) -> jax.Array:
        """f_t(x_test) for the one network whose outputs begin as f₀(x) and f₀(x_test)."""
        x_test, times = as_inputs_like(x_test, "x_test", self.x, "x"), self._scaled(t)
        residual = self.y - self._outputs(start, "start", self.x)
        start_test = self._outputs(start_test, "start_test", x_test)
        ntk = NTK(self.net, dtype=self.dtype)

        def at(block: Inputs) -> jax.Array:
            return _change(self.ntk_spectrum, times, ntk(block, self.x), residual)

        return start_test + in_blocks(at, x_test, self.x, times.ndim)

    def loss(self, t: ArrayLike) -> jax.Array:
        """The mean training loss: tr(exp(-2 Θ t / N) (y yᵀ + outputs K)) / 2N."""
        return require_finite(_loss(self, self._scaled(t)))

    def _scaled(self, t: ArrayLike) -> jax.Array:
        times = jnp.asarray(t, self.y.dtype) / self.y.size
        times = error_if(times, ~(times >= 0).all(), "t must be at least 0, and not NaN.")
        # Eigenvalues that were lost to rounding begin to matter only after this long.
        late = (times * self.ntk_spectrum.level > 0.01).any()
        return error_if(times, late & self.rounded_away, f"{ROUNDED_AWAY} Or stop at an earlier t.")

    def _outputs(self, values: ArrayLike, name: str, x: Inputs) -> jax.Array:
        outputs, shape = as_rows(values, name), (count_rows(x), *self.y.shape[1:])
        if outputs.shape not in (shape, (*shape, 1)):
            raise ValueError(f"{name} must have shape {shape}, not {outputs.shape}.")
        return jnp.asarray(outputs, self.y.dtype).reshape(shape)


def _progress(values: jax.Array, time: jax.Array) -> jax.Array:
    """1 - exp(-λ t): how much of the residual along an eigenvector has been learnt."""
    ended = jnp.isinf(time)
    return jnp.where(ended, values > 0, -jnp.expm1(-values * jnp.where(ended, 0, time)))


def _gain(values: jax.Array, time: jax.Array) -> jax.Array:
    return _progress(values, time) / jnp.where(values > 0, values, 1)


def _remaining_squared(values: jax.Array, time: jax.Array) -> jax.Array:
    return (1 - _progress(values, time)) ** 2


def _for_each_time(fn: Any, times: jax.Array) -> Any:
    results = jax.lax.map(fn, times.ravel())
    return jax.tree.map(lambda leaf: leaf.reshape(times.shape + leaf.shape[1:]), results)


@jax.jit
def _predict(
    flow: GradientFlow, times: jax.Array, nngp: jax.Array, ntk: jax.Array, prior_var: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def at(time: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = flow.ntk_spectrum.apply(_gain, time, ntk)
        var = prior_var + (weights * (matmul(flow.nngp, weights) - 2 * nngp)).sum(0)
        return matmul(weights.T, flow.y), for_each_output(var.clip(0), flow.y)

    return _for_each_time(at, times)


@jax.jit
def _change(spectrum: Spectrum, times: jax.Array, ntk: jax.Array, residual: jax.Array) -> jax.Array:
    def at(time: jax.Array) -> jax.Array:
        weights = spectrum.apply(_gain, time, residual.reshape(len(residual), -1))
        return matmul(ntk, weights.reshape(residual.shape))

    return _for_each_time(at, times)


@jax.jit
def _loss(flow: GradientFlow, times: jax.Array) -> jax.Array:
    y = flow.y.reshape(len(flow.y), -1)
    moment = matmul(y, y.T) + y.shape[1] * flow.nngp
    trace = jax.checkpoint(lambda time: flow.ntk_spectrum.trace(_remaining_squared, time, moment))
    traces = jax.lax.map(trace, times.ravel(), batch_size=16)  # a gradient holds n² for each
    return traces.reshape(times.shape).clip(0) / (2 * y.size)
