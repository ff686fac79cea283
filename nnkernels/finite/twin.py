"""A network description as a Flax module."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
lazy import optax

from nnkernels.checks import Inputs, as_inputs
from nnkernels.finite.parameterisations import Role, Scaling, scalings
from nnkernels.finite.weights import Probe, ScaledWeights
from nnkernels.inputs import Structured, unpack
from nnkernels.layers.base import Layer, Scope
from nnkernels.layers.combinators import Sequential
from nnkernels.layers.evaluation import find
from nnkernels.layers.scales import Scales


class FiniteNetwork(nn.Module):
    """What `net.finite` returns. Its parameters come in Flax's usual tree:

    {"params": {"Conv_0": {"kernel": ..., "bias": ...}, "Dense_0": ...}}

    Dropout acts only if the call has a random stream named "dropout". A `base_width` means muP.
    """

    net: Layer
    width: int
    outputs: int | None
    dtype: DTypeLike
    base_width: int | None = None

    @nn.compact
    def __call__(self, x: Inputs, probe: Probe | None = None) -> jax.Array:
        values, extras = unpack(x if isinstance(x, Structured) else jnp.asarray(x))
        values = jnp.asarray(values, None if find(self.net, "reads_tokens") else self.dtype)
        values = values[:, None] if values.ndim == 1 else values
        scope = _FlaxScope(self.width, jnp.dtype(self.dtype), extras, extras.mask)
        scope.probe, scope.base_width = probe, self.base_width
        if self.has_rng("dropout"):
            rows = jnp.arange(len(values)) if probe is None or probe.rows is None else probe.rows
            scope.keys = jax.vmap(jax.random.fold_in, (None, 0))(self.make_rng("dropout"), rows)
        return Sequential(self.net).forward(scope.masked(values), scope, self.outputs)

    @nn.nowrap
    def adaptive(self, optimizer: Any, x: Inputs) -> Any:
        """`optimizer`, which is Adam or another that normalises its steps, with muP's rates.

        `x` gives the inputs' shape. Gradients are rescaled too, so that Adam's ε keeps its size
        relative to them. Yang et al. 2022, Tensor Programs V, arXiv:2203.03466.
        """
        probe, x = Probe(), as_inputs(x, "x")
        jax.eval_shape(lambda: self.init(jax.random.key(0), x, probe))
        factors = {
            (layer, name): scaling.adaptive
            for layer, own in probe.scalings.items()
            for name, scaling in own.items()
        }

        def rescale(power: int) -> Any:
            def one(path: Any, leaf: jax.Array) -> jax.Array:
                return leaf * factors[path[-2].key, path[-1].key] ** power

            return optax.stateless(lambda updates, _: jax.tree.map_with_path(one, updates))

        return optax.chain(rescale(-1), optimizer, rescale(1))


@dataclass
class _FlaxScope(Scope):
    probe: Probe | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def weights(
        self,
        kind: str,
        scales: Scales,
        fan_in: tuple[int, ...],
        units: int,
        places: int | None = None,
        *,
        wide: bool | None = None,
        readout: bool = False,
    ) -> ScaledWeights:
        name = f"{kind}_{self.counts[kind]}"
        self.counts[kind] += 1
        role = Role(math.prod(fan_in), self.wide if wide is None else wide, readout)
        own = scalings(scales, role, self.width, self.base_width)
        own = {part: scaling.faster(self.learning_rate or 1) for part, scaling in own.items()}
        leading = (places,) if places else ()
        shapes = {"kernel": (*leading, *fan_in, units), "bias": (*leading, units)}
        values = _Parameters(name=name)(own, shapes, self.dtype)
        if self.learning_rate == 0:
            values = jax.lax.stop_gradient(values)
        values["kernel"] = values["kernel"].reshape(*leading, role.fan_in, units)
        if self.probe is not None:
            self.probe.scalings[name] = own
        return ScaledWeights(name, values, own, self.probe, self.learning_rate > 0)


class _Parameters(nn.Module):
    @nn.compact
    def __call__(self, own: dict[str, Scaling], shapes: dict, dtype: Any) -> dict[str, jax.Array]:
        def normal(key: jax.Array, part: str) -> jax.Array:
            return jnp.asarray(own[part].start, dtype) * jax.random.normal(key, shapes[part], dtype)

        return {part: self.param(part, functools.partial(normal, part=part)) for part in own}
