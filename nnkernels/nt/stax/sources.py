"""Where a stream starts: at inputs, or at a Kernel. Either runs a native network from there."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.checks import as_input_pair, branch
from nnkernels.inputs import Extras, Structured
from nnkernels.layers import evaluation
from nnkernels.layers.base import Layer
from nnkernels.layers.covariances import Covariances, covariances, propagate
from nnkernels.layers.masks import MaskRecipe
from nnkernels.layers.signal import ArchitectureError, ChannelMean, Signal
from nnkernels.limit import tiles
from nnkernels.limit.steps import Shape
from nnkernels.nt.arguments import are_same, precision_of
from nnkernels.nt.kernel import Kernel
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.masks import from_real, real_examples, real_positions, unpacked

type Source = Raw | Started


@dataclasses.dataclass(frozen=True)
class Raw:
    """One or two sets of native inputs. `reals` are their masks, which flat inputs cannot carry."""

    sets: tuple[Any, ...]
    reals: tuple[Any, ...]

    @classmethod
    def of(cls, sets: list[Any], axes: Axes, mask_constant: Any, pattern: Any) -> Raw:
        inputs, reals = [], []
        for x, edges in zip(sets, _patterns(pattern), strict=False):
            values, mask = unpacked(x, mask_constant)
            reals.append(real := real_positions(mask, values.shape, axes))
            extras, values = Extras(real if values.ndim > 2 else None, edges), axes.native(values)
            inputs.append(Structured(values, extras) if jax.tree.leaves(extras) else values)
        return cls(tuple(inputs), tuple(reals))

    @property
    def is_symmetric(self) -> bool:
        return len(self.sets) == 1

    def within(self, side: int) -> Raw:
        """One set with itself."""
        side = 0 if self.is_symmetric else side
        return Raw((self.sets[side],), (self.reals[side],))

    def kernels(self, net: Layer, names: tuple[str, ...], equal_positions: bool) -> Any:
        """Just these, which spares what a whole Kernel needs."""
        x1, x2 = as_input_pair(self.sets[0], None if self.is_symmetric else self.sets[1])
        signal, dtype = evaluation.input_signal(net, x1), self._dtype
        job, _ = evaluation.network_job(net, signal, names, dtype, equal_positions=equal_positions)
        if x2 is not None and evaluation.find(net, "marks_own_input"):
            results = branch(
                are_same(x1, x2),
                lambda: tiles.pairwise(job, x1, None),
                lambda: tiles.pairwise(job, x1, x2),
            )
        else:
            results = tiles.pairwise(job, x1, x2)
        return [_between_real(result, self.reals[0], self.reals[-1]) for result in results]

    def through(self, net: Layer, equal_positions: bool) -> Covariances:
        x1, x2 = self.sets[0], None if self.is_symmetric else self.sets[1]
        if evaluation.find(net, "batchwise"):
            return self._as_batch(net)
        end = covariances(net, x1, x2, self._dtype, equal_positions)
        if x2 is not None and evaluation.find(net, "marks_own_input"):
            nngp, ntk = self.kernels(net, ("nngp", "ntk"), equal_positions)
            end = dataclasses.replace(end, nngp=nngp, ntk=ntk)
        return _with_masks(dataclasses.replace(end, same_inputs=are_same(x1, x2)), self.reals)

    def _as_batch(self, net: Layer) -> Covariances:
        if not self.is_symmetric:
            raise ArchitectureError("A network whose examples interact needs x2=None.")
        nngp, ntk = net.batch_kernels(x := self.sets[0], dtype=self._dtype)[:2]
        start = dataclasses.replace(evaluation.input_signal(net, x), examples=len(x))
        own, signal = _diagonal(nngp), dataclasses.replace(net.rule(start)[1], examples=None)
        return Covariances(nngp, ntk, own, own, (Extras(), Extras()), True, signal)

    @property
    def _dtype(self) -> Any:
        return precision_of([x.values if isinstance(x, Structured) else x for x in self.sets])


@dataclasses.dataclass(frozen=True)
class Started:
    """A Kernel tells little of its signal. As in neural-tangents, that is taken to be wide."""

    kernel: Kernel
    pattern: Any = None

    @property
    def is_symmetric(self) -> bool:
        return self.kernel.cov2 is None

    def within(self, side: int) -> Started:
        k, side = self.kernel, 1 if self.is_symmetric else side + 1
        if k.diagonal_batch:
            raise ValueError("The Kernel has diagonal_batch=True, so it cannot give one without.")
        cov, mask, shape = (vars(k)[f"{name}{side}"] for name in ("cov", "mask", "shape"))
        own = k.replace(nngp=cov, ntk=None, cov1=cov, cov2=None, x1_is_x2=True, mask1=mask)
        return Started(
            own.replace(shape1=shape, shape2=shape), (_patterns(self.pattern)[side - 1],) * 2
        )

    def through(self, net: Layer, equal_positions: bool, keep_mask: bool = True) -> Covariances:
        if evaluation.find(net, "batchwise"):
            raise ArchitectureError("A network whose examples interact must start from its inputs.")
        k = self.kernel.reverse() if self.kernel.is_reversed else self.kernel
        axes, sides = Axes(k.batch_axis, k.channel_axis), ("1", "1" if self.is_symmetric else "2")
        owns = [vars(k)[f"cov{side}"] for side in sides]
        own1, own2 = owns if k.diagonal_batch else map(_diagonal, owns)
        reals = [real_positions(vars(k)[f"mask{s}"], vars(k)[f"shape{s}"], axes) for s in sides]
        _, *shape, channels = axes.native_shape(k.shape1)
        masked = keep_mask and reals[0] is not None and bool(shape)
        first, second = (
            Extras(real if masked else None, edges)
            for real, edges in zip(reals, _patterns(self.pattern), strict=True)
        )
        signal = dataclasses.replace(
            Signal(tuple(shape)).after_weights(channels),
            gaussian=k.is_gaussian,
            mean=ChannelMean.ZERO if k.is_gaussian else ChannelMean.OTHER,
            mask=MaskRecipe() if masked else None,
            nodes=None if first.adjacency is None else 0,
        )
        ntk = jnp.zeros_like(k.nngp) + (0 if k.ntk is None else k.ntk)
        start = Covariances(k.nngp, ntk, own1, own2, (first, second), k.x1_is_x2, signal)
        end = propagate(net, start)
        return _with_masks(end, reals) if keep_mask else end


def as_kernel(end: Covariances, shape: Shape, axes: Axes, is_symmetric: bool) -> Kernel:
    """`end.extras` must hold the masks of its own positions."""
    mask1, mask2 = (from_real(extras.mask, axes) for extras in end.extras)
    return Kernel(
        *(end.nngp, end.ntk, end.own1, None if is_symmetric else end.own2, end.same_inputs),
        is_gaussian=end.signal.gaussian,
        is_reversed=False,
        is_input=False,
        diagonal_batch=True,
        diagonal_spatial=not end.layout.all_pairs,
        shape1=shape,
        shape2=shape,
        batch_axis=axes.batch,
        channel_axis=axes.channel,
        mask1=mask1,
        mask2=None if is_symmetric else mask2,
    ).shaped(shape)


def _with_masks(end: Covariances, reals: Any) -> Covariances:
    """With the masks of the output in place of the input's."""
    if reals[0] is None:
        return end
    if end.signal.shape:
        masks = [end.signal.mask and end.signal.mask(extras.mask) for extras in end.extras]
        return dataclasses.replace(end, extras=(Extras(masks[0]), Extras(masks[1])))
    first, second = real_examples(reals[0]), real_examples(reals[-1])
    return dataclasses.replace(
        end,
        nngp=_between_real(end.nngp, first, second),
        ntk=_between_real(end.ntk, first, second),
        own1=end.own1 * first,
        own2=end.own2 * second,
        extras=(Extras(first), Extras(second)),
    )


def _between_real(kernel: jax.Array, real1: Any, real2: Any) -> jax.Array:
    """An example that is all padding has a kernel of 0, even behind a pool and a bias."""
    if real1 is None or kernel.ndim > 2:
        return kernel
    return kernel * real_examples(real1)[:, None] * real_examples(real2)


def _patterns(pattern: Any) -> tuple[Any, Any]:
    if pattern is None:
        return None, None
    if not isinstance(pattern, tuple | list) or len(pattern) != 2:
        raise ValueError("A kernel_fn needs pattern=(pattern1, pattern2), one for each set.")
    return pattern[0], pattern[1]


def _diagonal(kernel: jax.Array) -> jax.Array:
    return jnp.moveaxis(jnp.diagonal(kernel, axis1=0, axis2=1), -1, 0)
