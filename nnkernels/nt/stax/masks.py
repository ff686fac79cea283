"""neural-tangents' masks, which have a value for each entry and are true at the padding."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnkernels.nt.kernel import Kernel
from nnkernels.nt.stax.axes import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskedArray:
    """What an apply_fn returns if its input was masked."""

    masked_value: Any
    mask: Any

    def replace(self, **changes: Any) -> MaskedArray:
        return dataclasses.replace(self, **changes)


def unpacked(x: Any, mask_constant: Any = None) -> tuple[Any, Any]:
    """The values, with zeros for padding, and the mask or None."""
    if isinstance(x, MaskedArray):
        x, mask = x.masked_value, x.mask
    elif mask_constant is None:
        mask = None
    else:
        constant = jnp.asarray(mask_constant, jnp.result_type(x, mask_constant))
        mask = (x == constant) | (jnp.isnan(x) & jnp.isnan(constant))
    return x if mask is None else jnp.where(mask, 0, x), mask


def packed(values: Any, mask: Any) -> Any:
    return values if mask is None else MaskedArray(values, mask)


def real_positions(mask: Any, shape: tuple[int, ...], axes: Axes) -> Any:
    """The native mask: a position is padding if all its channels are."""
    return None if mask is None else ~axes.native(jnp.broadcast_to(mask, shape)).all(-1)


def from_real(real: Any, axes: Axes) -> Any:
    return None if real is None else axes.restored(~real[..., None])


def map_outputs(fn: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(fn, tree, is_leaf=lambda node: isinstance(node, MaskedArray | Kernel))


def unmask_fn(fn: Callable) -> Callable:
    """`fn`, returning plain arrays with zeros for padding."""

    @functools.wraps(fn)
    def unmasked(*args: Any, **kwargs: Any) -> Any:
        return map_outputs(lambda x: unpacked(x)[0], fn(*args, **kwargs))

    return unmasked


def with_masks(apply_fn: Callable, mask_fn: Callable) -> Callable:
    """`apply_fn` gets plain values and `mask=`. `mask_fn(mask, input_shape)` moves the mask."""

    def apply(params: Any, inputs: Any, *, mask_constant: Any = None, **kwargs: Any) -> Any:
        values = map_outputs(lambda x: unpacked(x, mask_constant)[0], inputs)
        mask = map_outputs(lambda x: unpacked(x, mask_constant)[1], inputs)
        moved = None if mask is None else mask_fn(mask, jax.tree.map(jnp.shape, values))
        return packed(apply_fn(params, values, mask=mask, **kwargs), moved)

    return apply


def same_mask(mask: Any, input_shape: Any) -> Any:
    return mask


def supports_masking(remask_kernel: bool) -> Callable[[Callable], Callable]:
    """For your own layer, which may return `mask_fn(mask, input_shape)` as a fourth function.

    The kernel is set to 0 at the padding afterwards, whatever `remask_kernel` says.
    """

    def decorate(layer_fn: Callable) -> Callable:
        @functools.wraps(layer_fn)
        def masking_layer(*args: Any, **kwargs: Any) -> tuple[Callable, ...]:
            init_fn, apply_fn, kernel_fn, *more = layer_fn(*args, **kwargs)
            mask_fn = more[0] if more else same_mask

            def moved(kernels: Any, side: int) -> Any:
                names = f"mask{side}", f"shape{side}"
                mask, shape = (map_outputs(operator.attrgetter(name), kernels) for name in names)
                return None if mask is None else mask_fn(mask, shape)

            @functools.wraps(kernel_fn)
            def masking_kernel_fn(k: Any, **options: Any) -> Any:
                return kernel_fn(k, **options).replace(mask1=moved(k, 1), mask2=moved(k, 2))

            return init_fn, with_masks(apply_fn, mask_fn), masking_kernel_fn

        return masking_layer

    return decorate


def real_examples(real: Any) -> Any:
    """Those that are not all padding."""
    return real.reshape(len(real), -1).any(1)
