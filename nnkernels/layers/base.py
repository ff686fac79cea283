"""The base class of layers, with the calls that a network offers."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike

from nnkernels.checks import Inputs, as_choice, as_count, is_traced
from nnkernels.layers import evaluation
from nnkernels.layers.covariances import Covariances, covariances, propagate
from nnkernels.layers.scope import Scope as Scope
from nnkernels.layers.signal import Signal
from nnkernels.limit.results import LayerKernels
from nnkernels.limit.steps import Steps
from nnkernels.precision import resolve_dtype
lazy from nnkernels.finite.twin import FiniteNetwork


class Layer(eqx.Module):
    """A layer or a whole network. Layers are immutable pytrees of their hyperparameters."""

    channelwise: ClassVar[bool] = False  # it has no weights, and treats each channel alone

    @abc.abstractmethod
    def rule(self, signal: Signal) -> tuple[Steps, Signal]:
        """The infinite-width form: steps that map the kernels, and the signal that results."""

    @abc.abstractmethod
    def forward(self, x: jax.Array, scope: Scope, outputs: int | None) -> jax.Array:
        """The finite form. `outputs`, if given, is the size of the last affine layer."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def has_weights(self) -> bool:
        return False

    def flattened(self) -> tuple[Layer, ...]:
        """The layers that run one after another here, nested Sequentials opened."""
        return (self,)

    def followed_by(self, layer: Layer) -> Layer | None:
        """One layer in place of this and the next, if they have a rule only together."""
        return None

    def following(self, layer: Layer) -> Layer | None:
        """One layer in place of the previous and this, if they have a rule only together."""
        return None

    def kernels(
        self, x1: Inputs, x2: Inputs | None = None, *, dtype: DTypeLike | None = None
    ) -> Any:
        """The NNGP and the NTK between the rows of `x1` and of `x2`, or of `x1` with itself.

        The result is `Kernels` or, if a layer is sampled, `MonteCarloKernels` with standard errors.

        >>> import nnkernels as nk
        >>> k = nk.Sequential(nk.Dense(), nk.Relu(), nk.Dense()).kernels([[1, 0], [0, 1]])
        >>> print(k.ntk.round(4))
        [[0.5    0.0796]
         [0.0796 0.5   ]]
        """
        return evaluation.kernels(self, x1, x2, dtype)

    def batch_kernels(self, x: Inputs, *, dtype: DTypeLike | None = None) -> Any:
        """Like `kernels(x)`, for a network whose examples interact. It holds for this batch."""
        return evaluation.batch_kernels(self, x, dtype)

    def layer_kernels(
        self, x1: Inputs, x2: Inputs | None = None, *, dtype: DTypeLike | None = None
    ) -> LayerKernels:
        """Both kernels after each layer, from one pass. A Residual or Sum is one layer."""
        return evaluation.layer_kernels(self, x1, x2, dtype)

    def covariances(
        self, x1: Inputs, x2: Inputs | None = None, *, dtype: DTypeLike | None = None
    ) -> Covariances:
        """The kernels at the output, with all else that `propagate` needs to go on from there."""
        return covariances(self, x1, x2, dtype)

    def propagate(self, covariances: Covariances) -> Covariances:
        """Carry another network's `covariances` through this one."""
        if not isinstance(covariances, Covariances):
            raise TypeError("propagate starts from what `net.covariances(x1, x2)` returns.")
        return propagate(self, covariances)

    def finite(
        self,
        width: int,
        outputs: int | None = 1,
        *,
        dtype: DTypeLike | None = None,
        parameterisation: str = "ntk",
        base_width: int | None = None,
    ) -> FiniteNetwork:
        """This network as a Flax module whose layers have `width_factor * width` units.

        The last affine layer has `outputs` units, or is as wide as the others if that is None.

        With `parameterisation="mup"`, features move at every width. The model equals the usual one
        at `base_width`. SGD needs no more; for Adam, use `model.adaptive(optax.adam(rate), x)`.
        """
        outputs = None if outputs is None else as_count(outputs, "outputs")
        # Floats in place of arrays keep the module hashable, which `jit` needs.
        net = jax.tree.map(
            lambda leaf: leaf if is_traced(leaf) or np.ndim(leaf) else float(leaf), self
        )
        maximal = as_choice(parameterisation, "parameterisation", ("ntk", "mup")) == "mup"
        if base_width is not None and not maximal:
            raise ValueError('base_width belongs to muP. Pass parameterisation="mup" too.')
        base = as_count(1 if base_width is None else base_width, "base_width") if maximal else None
        return FiniteNetwork(net, as_count(width, "width"), outputs, resolve_dtype(dtype), base)


def as_network(net: object) -> Layer:
    if not isinstance(net, Layer):
        raise TypeError(
            f"net must be a layer, such as a Sequential, not a {type(net).__name__}. For a Flax "
            "module, nk.from_flax(module, x) gives one."
        )
    return net
