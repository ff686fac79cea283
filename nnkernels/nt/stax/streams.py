"""A stax network is translated by passing a stream through it, which gathers native layers.

Nothing is computed until a result is asked for, or a user's layer needs a Kernel. So a network of
built-in layers becomes one native network, and runs in tiles.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.layers import paths
from nnkernels.layers.base import Layer
from nnkernels.layers.branching import Fork
from nnkernels.layers.combinators import Sequential
from nnkernels.layers.covariances import merge
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape
from nnkernels.nt.kernel import Kernel
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.sources import Source, Started, as_kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """The layers that a source has passed, and the shape and axes of x1's values behind them."""

    source: int
    shape: Shape
    axes: Axes
    links: paths.Path = ()

    @property
    def net(self) -> Sequential:
        return paths.as_network(self.links)

    def then(self, layer: Layer, shape: Shape, axes: Axes | None = None) -> Stream:
        own = (axes or self.axes).within(len(shape))
        return Stream(self.source, shape, own, (*self.links, paths.Link(layer)))

    def require(self, axes: Axes, name: str) -> None:
        if axes.within(len(self.shape)) != self.axes:
            raise ArchitectureError(
                f"{name} has batch_axis={axes.batch} and channel_axis={axes.channel}, but its "
                f"input has them at {self.axes.batch} and {self.axes.channel}."
            )


@dataclasses.dataclass
class Call:
    """One call of a kernel_fn. A layer of `unit` channels gets the width factor 1."""

    sources: list[Source]
    options: Mapping[str, Any]
    diagonal_batch: bool = True
    diagonal_spatial: bool = False
    unit: int = 1

    def source(self, stream: Stream) -> Source:
        if stream.source >= len(self.sources):
            raise ArchitectureError(
                "Only a network of built-in layers on one input, which keeps its examples, has a "
                "native form. nk.FunctionKernel takes any kernel_fn."
            )
        return self.sources[stream.source]

    def kernel(self, stream: Stream) -> Kernel:
        """Computes it."""
        source, net = self.source(stream), stream.net

        def through(start: Source) -> Any:
            return start.through(net, self.diagonal_spatial)

        kernel = as_kernel(through(source), stream.shape, stream.axes, source.is_symmetric)
        if self.diagonal_batch:
            return kernel
        cov1 = kernel.nngp if source.is_symmetric else through(source.within(0)).nngp
        cov2 = None if source.is_symmetric else through(source.within(1)).nngp
        return kernel.replace(cov1=cov1, cov2=cov2, diagonal_batch=False)

    def stream(self, kernel: Kernel) -> Stream:
        self.sources.append(Started(kernel, self.options.get("pattern")))
        axes = Axes(kernel.batch_axis, kernel.channel_axis).within(len(kernel.shape1))
        return Stream(len(self.sources) - 1, kernel.shape1, axes)

    def joined(self, fork: Callable[..., Fork], streams: Sequence[Stream], shape: Shape) -> Stream:
        """Streams as the branches of a Sum, Product or Concat, from where they parted."""
        first = streams[0]
        if len({stream.axes for stream in streams}) > 1:
            raise ArchitectureError("The branches have their examples or channels on other axes.")
        if len({stream.source for stream in streams}) == 1:
            links = paths.merged(fork, [stream.links for stream in streams])
            return dataclasses.replace(first, shape=shape, links=links)
        if len({(s.source, s.links[:1]) for s in streams}) < len(streams):
            raise ArchitectureError("Branches that share weights must be merged before others.")
        kernels = [self.kernel(stream) for stream in streams]

        def merged(starts: list[Started]) -> Any:
            unmasked = [start.through(Sequential(), False, keep_mask=False) for start in starts]
            return merge(fork(Sequential()), unmasked)

        starts = [Started(kernel) for kernel in kernels]
        kernel = as_kernel(merged(starts), shape, first.axes, starts[0].is_symmetric)
        if not self.diagonal_batch:
            cov1, cov2 = (merged([start.within(side) for start in starts]).nngp for side in (0, 1))
            kernel = kernel.replace(cov1=cov1, diagonal_batch=False)
            kernel = kernel if kernel.cov2 is None else kernel.replace(cov2=cov2)
        masks = {
            name: padding_of_all([vars(k)[name] for k in kernels]) for name in ("mask1", "mask2")
        }
        return self.stream(kernel.replace(**masks))


def padding_of_all(masks: Sequence[Any]) -> Any:
    """Padding wherever every branch is."""
    if any(mask is None for mask in masks):
        return None
    return jax.tree.reduce(jnp.logical_and, masks)
