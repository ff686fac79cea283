"""Recurrent layers, over inputs with one spatial axis of any length. States start at 0."""

import abc
import copy
import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from nnkernels.checks import Scalar, as_count, as_scale
from nnkernels.inputs import Extras
from nnkernels.layers.activations.base import ActivationLayer
from nnkernels.layers.affine import WeightedLayer
from nnkernels.layers.base import Scope
from nnkernels.layers.branching import Concat
from nnkernels.layers.masks import MaskRecipe, mask_of_one
from nnkernels.layers.scales import Scales
from nnkernels.layers.scope import refuse_outputs
from nnkernels.layers.signal import ArchitectureError, ChannelMean, Signal
from nnkernels.limit.executor import nan_if_out_of_range
from nnkernels.limit.sampling import REPLICATES, Arrays, Sampled, gaussians, with_tangent
from nnkernels.limit.steps import Coupled, Shape, Steps
from nnkernels.precision import matmul


class Recurrent(WeightedLayer):
    """The base class of RNN and GRU.

    `w_std` and `b_std` are for the input, and `recurrent_std` for the state. The output is the
    state at every step or, unless `sequence`, after the last real one. Masked steps are skipped.
    """

    recurrent_std: Scalar
    sequence: bool = eqx.field(static=True)
    reverse: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        w_std: Scalar = 1.0,
        recurrent_std: Scalar = 1.0,
        b_std: Scalar | None = None,
        width_factor: float = 1,
        sequence: bool = False,
        reverse: bool = False,
    ):
        super().__init__(w_std=w_std, b_std=b_std, width_factor=width_factor)
        self.recurrent_std = as_scale(recurrent_std, "recurrent_std")
        self.sequence, self.reverse = sequence, reverse

    @property
    @abc.abstractmethod
    def gates(self) -> int:
        """How many pairs of input and recurrent weights there are."""

    @abc.abstractmethod
    def cell(
        self, state: jax.Array, drives: Any, products: Any
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The next state, and what each gate's recurrent weights multiplied."""

    @abc.abstractmethod
    def _coupled(self, signal: Signal, shape: Shape) -> tuple[Coupled, ChannelMean]:
        """The step from the drives' kernels to the output's, and the output's mean."""

    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        _require_sequence(signal.shape)
        steps, driven = self._affine_rule(signal)
        shape = signal.shape if self.sequence else ()
        step, mean = self._coupled(signal, shape)
        return (*steps, step), replace(driven.mixed(shape), gaussian=False, mean=mean)

    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        _require_sequence(x.shape[1:-1])
        refuse_outputs(outputs, "a recurrent layer")
        mask = jnp.ones(x.shape[:2], bool) if scope.mask is None else scope.mask
        order = jax.vmap(self.order)(mask)
        units = scope.units(self.width_factor)
        kind = type(self).__name__
        x = jnp.take_along_axis(x, order[..., None], 1)
        drives = [
            scope.weights(kind, self.scales, x.shape[-1:], units)(x) for _ in range(self.gates)
        ]
        recurrent = [
            scope.weights(kind, Scales(self.recurrent_std), (units,), units, wide=True)
            for _ in drives
        ]
        drives = [weights.nudged(drive) for weights, drive in zip(recurrent, drives, strict=True)]
        states, used = self.run(drives, [weights.product for weights in recurrent])
        for weights, inputs in zip(recurrent, used, strict=True):
            weights.record(inputs)
        scope.wide, scope.mask = True, scope.mask if self.sequence else None
        states = jax.vmap(self.read_out)(states, mask)
        return states if self.sequence else states[:, 0]

    def order(self, mask: jax.Array) -> jax.Array:
        """The steps as they are visited, with the masked ones last."""
        steps = jnp.arange(len(mask))[:: -1 if self.reverse else 1]
        return steps[jnp.argsort(~mask[steps], stable=True)]

    def read_out(self, visited: jax.Array, mask: jax.Array) -> jax.Array:
        """The output's rows, from rows in the order of `order`."""
        if self.sequence:
            return visited[jnp.argsort(self.order(mask))]
        return visited[jnp.maximum(mask.sum() - 1, 0)][None] * mask.any()

    def run(self, drives: list[jax.Array], products: Any) -> tuple[jax.Array, list[jax.Array]]:
        """The states and the recurrent weights' inputs. All arrays are (examples, steps, units)."""

        def step(state: jax.Array, now: Any) -> Any:
            state, used = self.cell(state, now, products)
            return state, (state, used)

        by_time = [drive.swapaxes(0, 1) for drive in drives]
        _, history = jax.lax.scan(step, jnp.zeros_like(by_time[0][0]), by_time)
        return jax.tree.map(lambda array: array.swapaxes(0, 1), history)


class RNN(Recurrent):
    """hₜ = φ(W hₜ₋₁ + U xₜ + b). With D the kernels of U x + b, and r = recurrent_std:

    K(s, t) = D(s, t) + r² K'(s - 1, t - 1), and Θ(s, t) = D_Θ(s, t) + r² (Θ' + K')(s - 1, t - 1),
    where K' and Θ' are those after φ. Alemohammad et al. 2021, arXiv:2006.10246.
    """

    activation: ActivationLayer

    def __init__(self, activation: ActivationLayer, **recurrent: Any):
        if not isinstance(activation, ActivationLayer):
            raise TypeError(f"RNN needs an activation layer, such as Tanh(), not {activation!r}.")
        super().__init__(**recurrent)
        self.activation = activation

    @property
    def gates(self) -> int:
        return 1

    def cell(
        self, state: jax.Array, drives: Any, products: Any
    ) -> tuple[jax.Array, list[jax.Array]]:
        return self.activation(drives[0] + products[0](state)).astype(state.dtype), [state]

    def _coupled(self, signal: Signal, shape: Shape) -> tuple[Coupled, ChannelMean]:
        step = Coupled(_Recursion(self, signal.mask, signal.learning_rate), signal.shape, shape)
        return step, ChannelMean.ZERO if self.activation.zero_mean else ChannelMean.OTHER


class _Recursion(eqx.Module):
    layer: RNN
    recipe: MaskRecipe | None = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)

    def statistics(self, kernels: Arrays, extras: Extras) -> Any:
        mask = mask_of_one(self.recipe, extras, len(kernels[0]))
        activation = self.layer.activation

        def step(state_var: jax.Array, drive_var: jax.Array) -> Any:
            var = drive_var + self.layer.recurrent_std**2 * state_var
            own = activation.statistics(nan_if_out_of_range(var))
            return activation.dual(var, own, own)[0], own

        drive = kernels[0].diagonal()[self.layer.order(mask)]
        return mask, jax.lax.scan(step, jnp.zeros_like(drive[0]), drive)[1]

    def pair(self, kernels: Arrays, first: Any, second: Any) -> Arrays:
        (mask1, own1), (mask2, own2), layer = first, second, self.layer

        def row(previous: Arrays, now: Any) -> tuple[Arrays, Arrays]:
            drives, own = now
            carried = [layer.recurrent_std**2 * jnp.pad(kernel[:-1], (1, 0)) for kernel in previous]
            nngp, slope = layer.activation.dual(drives[0] + carried[0], own, own2)
            fresh = self.learning_rate * carried[0]
            ntk = [slope * (d + c + fresh) for d, c in zip(drives[1:], carried[1:], strict=True)]
            return (nngp, *ntk), (nngp, *ntk)

        drives = tuple(kernel[layer.order(mask1)][:, layer.order(mask2)] for kernel in kernels)
        _, rows = jax.lax.scan(row, tuple(jnp.zeros_like(d[0]) for d in drives), (drives, own1))
        return tuple(layer.read_out(layer.read_out(kernel, mask1).T, mask2).T for kernel in rows)


class GRU(Recurrent):
    """hₜ = (1 - z) hₜ₋₁ + z tanh(W (r hₜ₋₁) + U xₜ + b), for sigmoid gates z and r.

    Its limit needs integrals over all past gates. They are sampled, by `samples` units in 8 groups
    whose drives come from the limit. Cho et al. 2014, arXiv:1406.1078; Yang 2019, arXiv:1910.12478.
    """

    samples: int = eqx.field(static=True)

    def __init__(self, *, samples: int = 2048, **recurrent: Any):
        super().__init__(**recurrent)
        self.samples = as_count(samples, "samples", REPLICATES)

    @property
    def gates(self) -> int:
        return 3

    def cell(
        self, state: jax.Array, drives: Any, products: Any
    ) -> tuple[jax.Array, list[jax.Array]]:
        update, reset = (jax.nn.sigmoid(drives[i] + products[i](state)) for i in range(2))
        candidate = jnp.tanh(drives[2] + products[2](reset * state))
        return state + update * (candidate - state), [state, state, reset * state]

    def _coupled(self, signal: Signal, shape: Shape) -> tuple[Coupled, ChannelMean]:
        count = math.ceil(self.samples / REPLICATES)
        rule = _Units(self, signal.mask, signal.learning_rate, count)
        return Coupled(rule, signal.shape, shape, signal.shape[0] * count), ChannelMean.ZERO


class _Units(Sampled):
    layer: GRU
    recipe: MaskRecipe | None = eqx.field(static=True)
    learning_rate: float = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def mask(self, extras: Extras, positions: int) -> jax.Array:
        return mask_of_one(self.recipe, extras, positions)

    def features(self, joint: Arrays, masks: jax.Array, key: jax.Array) -> Arrays:
        layer, count = self.layer, self.count
        order = jax.vmap(layer.order)(masks)[..., None]

        def outputs(draws: jax.Array, weights: jax.Array) -> jax.Array:
            drives = jnp.take_along_axis(draws.reshape(*masks.shape, -1), order, 1)
            products = [lambda state, w=w: matmul(state, w) for w in weights]
            states, _ = layer.run(jnp.split(drives, layer.gates, -1), products)
            return jax.vmap(layer.read_out)(states, masks) * count**-0.5

        drives_key, weights_key = jax.random.split(key)
        draws = gaussians(joint, drives_key, layer.gates * count)
        weights = jax.random.normal(weights_key, (2, layer.gates, count, count), draws[0].dtype)
        weights *= layer.recurrent_std * count**-0.5
        both = weights[0], weights[1] * self.learning_rate**0.5
        return with_tangent(outputs, list(zip(draws, both, strict=False)))


class Bidirectional(Concat):
    """A recurrent layer beside an independent copy that runs the other way."""

    def __init__(self, layer: Recurrent):
        if not isinstance(layer, Recurrent):
            raise TypeError(f"Bidirectional needs an RNN or a GRU, not {layer!r}.")
        backward = copy.copy(layer)
        object.__setattr__(backward, "reverse", not layer.reverse)
        super().__init__(layer, backward)


def _require_sequence(shape: Shape) -> None:
    if len(shape) != 1:
        raise ArchitectureError(
            f"it needs inputs (examples, steps, channels), not spatial shape {shape}."
        )
