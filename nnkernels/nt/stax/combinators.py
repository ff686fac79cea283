"""Layers made of layers, and those that split and merge. JAX's own stax runs the finite side."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import stax as plain

import nnkernels as nk
from nnkernels.checks import as_count, take_rows
from nnkernels.layers.signal import ArchitectureError
from nnkernels.nt.kernel import ARRAYS, Kernel
from nnkernels.nt.stax.masks import packed, same_mask, unpacked, with_masks
from nnkernels.nt.stax.requirements import joint_needs, needs_of
from nnkernels.nt.stax.streams import Call, Stream, padding_of_all
from nnkernels.nt.stax.triples import Triple, translation, triple


def Identity() -> Triple:
    init_fn, apply_fn = cast(Any, plain.Identity)
    return triple("Identity", init_fn, with_masks(apply_fn, same_mask), lambda streams, _: streams)


def serial(*layers: Triple) -> Triple:
    """`nk.Sequential`."""
    translations = [*map(translation, layers)]

    def translate(streams: Any, call: Call) -> Any:
        for own in translations:
            streams = own(streams, call)
        return streams

    needs = joint_needs((layer[2] for layer in layers), operator.rshift)
    init_fn, apply_fn = plain.serial(*(layer[:2] for layer in layers))
    return triple("serial", init_fn, apply_fn, translate, **needs)


def parallel(*layers: Triple) -> Triple:
    """Each layer on its own one of a list or a tuple of inputs."""
    translations = [*map(translation, layers)]
    init_fn, apply_fn = plain.parallel(*(layer[:2] for layer in layers))

    def like(inputs: Any) -> Callable:
        if not isinstance(inputs, list | tuple) or len(inputs) != len(layers):
            raise ArchitectureError(f"parallel needs {len(layers)} inputs, as FanOut gives.")
        return type(inputs)

    return triple(
        "parallel",
        lambda rng, input_shape: like(input_shape)(init_fn(rng, input_shape)),
        lambda params, inputs, **kwargs: like(inputs)(apply_fn(params, inputs, **kwargs)),
        lambda streams, call: like(streams)(
            own(s, call) for own, s in zip(translations, streams, strict=True)
        ),
        **joint_needs((layer[2] for layer in layers), operator.and_),
    )


def repeat(layer: Triple, n: int) -> Triple:
    """`nk.Repeat`. The parameters are stacked on a leading axis."""
    own, (init_one, apply_one, kernel_fn) = translation(layer), layer
    n = as_count(n, "n", 0)

    def init_fn(rng: Any, input_shape: Any) -> Any:
        def draw(rng: Any, _: None) -> Any:
            rng, key = jax.random.split(rng)
            shape, params = init_one(key, input_shape)
            if shape != input_shape:
                raise ValueError(f"repeat needs a layer that keeps {input_shape}, not {shape}.")
            return rng, params

        return input_shape, jax.lax.scan(draw, rng, None, n)[1]

    def apply_fn(params: Any, inputs: Any, *, mask_constant: Any = None, **kwargs: Any) -> Any:
        start = inputs if mask_constant is None else packed(*unpacked(inputs, mask_constant))
        for index in range(n):  # XLA would run convolutions far slower in its own loop
            start = apply_one(take_rows(params, index), start, **kwargs)
        return start

    def translate(streams: Any, call: Call) -> Any:
        return functools.reduce(lambda streams, _: own(streams, call), range(n), streams)

    return triple("repeat", init_fn, apply_fn, translate, **needs_of(kernel_fn))


def FanOut(num: int) -> Triple:
    init_fn, apply_fn = plain.FanOut(num)
    return triple("FanOut", init_fn, apply_fn, lambda streams, call: [streams] * num)


def FanInSum() -> Triple:
    """`nk.Sum`."""
    return _fan_in("FanInSum", nk.Sum, operator.add)


def FanInProd() -> Triple:
    """`nk.Product`."""
    return _fan_in("FanInProd", nk.Product, operator.mul)


def _fan_in(name: str, fork: Any, join: Callable) -> Triple:
    def translate(streams: Sequence[Stream], call: Call) -> Stream:
        if len(shapes := {stream.shape for stream in _as_branches(streams, name)}) > 1:
            raise ArchitectureError(f"{name} needs branches of one shape, not {sorted(shapes)}.")
        return call.joined(fork, streams, streams[0].shape)

    apply_fn = with_masks(
        lambda params, inputs, **_: functools.reduce(join, inputs),
        lambda masks, shapes: padding_of_all(masks),
    )
    return triple(name, cast(Any, plain.FanInSum)[0], apply_fn, translate)


def FanInConcat(axis: int = -1) -> Triple:
    """`nk.Concat`."""
    init_fn, apply_fn = plain.FanInConcat(axis)

    def translate(streams: Sequence[Stream], call: Call) -> Stream:
        shape, _ = init_fn(None, [stream.shape for stream in _as_branches(streams, "FanInConcat")])
        place = streams[0].axes.order(len(shape)).index(axis % len(shape))
        if place == 0:
            return call.stream(_stacked([*map(call.kernel, streams)], streams))
        fork = functools.partial(nk.Concat, axis=-1 if place == len(shape) - 1 else place)
        return call.joined(fork, streams, shape)

    def mask_fn(masks: Any, shapes: Any) -> Any:
        if all(mask is None for mask in masks):
            return None
        whole = (
            jnp.broadcast_to(m is not None and m, s) for m, s in zip(masks, shapes, strict=True)
        )
        return jnp.concatenate([*whole], axis)

    return triple("FanInConcat", init_fn, with_masks(apply_fn, mask_fn), translate)


def _as_branches(streams: Any, name: str) -> Sequence[Stream]:
    if not isinstance(streams, list | tuple) or not all(isinstance(s, Stream) for s in streams):
        raise ArchitectureError(f"{name} needs a list of inputs, as FanOut and parallel give.")
    return streams


def _stacked(kernels: list[Kernel], streams: Sequence[Stream]) -> Kernel:
    """The examples of independent branches, one after another."""
    first = kernels[0]
    shared = len({stream.links[-1:] or stream.source for stream in streams}) < len(streams)
    if shared or not all(k.is_gaussian and k.mask1 is None for k in kernels):
        raise ArchitectureError(
            "To join the examples, each branch must end in weights of its own, and have no mask."
        )

    def joined(name: str) -> Any:
        parts = [getattr(k, name) for k in kernels]
        if parts[0] is None:
            return None
        if name.startswith("cov") and first.diagonal_batch:
            return jnp.concatenate(parts)
        ends = np.cumsum([part.shape[:2] for part in parts], 0)
        whole = jnp.zeros((*ends[-1], *parts[0].shape[2:]), parts[0].dtype)
        for part, (row, column) in zip(parts, ends, strict=True):
            whole = whole.at[row - len(part) : row, column - part.shape[1] : column].set(part)
        return whole

    return first.replace(**{name: joined(name) for name in ARRAYS}).shaped(first.shape1)
