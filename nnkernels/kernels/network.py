"""A network's two infinite-width kernels, each on its own."""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax
from jax.typing import DTypeLike

from nnkernels.checks import Inputs
from nnkernels.kernels.tiled import TiledKernel
from nnkernels.kernels.tuning import Glimpse
from nnkernels.layers.base import Layer, as_network
from nnkernels.layers.combinators import unrolled
from nnkernels.layers.evaluation import input_signal, network_job, require_flat
from nnkernels.limit.jobs import Job
from nnkernels.precision import resolve_dtype


class NetworkKernel(TiledKernel):
    """The base class of NNGP and NTK."""

    wanted: ClassVar[str]
    shared = ("w_std", "b_std")
    net: Layer
    dtype: DTypeLike | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        as_network(self.net)
        resolve_dtype(self.dtype)

    def job(self, x: Inputs, other: Inputs | None = None) -> Job:
        job, output = network_job(
            self.net, input_signal(self.net, x, other), (self.wanted,), self.dtype
        )
        require_flat(output.shape, type(self).__name__)
        return job

    def per_layer(self) -> Self:
        return dataclasses.replace(self, net=unrolled(self.net))

    def guess(self, data: Glimpse, variance: float) -> Self:
        factors = {"w_std": data.factor(0.7, 1.4), "b_std": data.factor(0.3, 10)}
        return jax.tree.map_with_path(
            lambda path, leaf: leaf * factors.get(getattr(path[-1], "name", ""), 1), self
        )


class NNGP(NetworkKernel):
    """K(x, x') = E[f(x) f(x')], over the random parameters of an infinitely wide network f.

    Lee et al. 2018, arXiv:1711.00165.
    """

    wanted = "nngp"


class NTK(NetworkKernel):
    """Θ(x, x') = ∇f(x) · ∇f(x'), with gradients in the parameters of an infinitely wide network f.

    A GP with this kernel and no noise has the mean of trained networks, but not their variance:
    `GradientFlow` gives that. Jacot et al. 2018, arXiv:1806.07572.
    """

    wanted = "ntk"
