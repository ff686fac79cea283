"""Makes (init_fn, apply_fn, kernel_fn) out of a translation, or out of a user's own layer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from nnkernels.layers.affine import WeightedLayer
from nnkernels.layers.base import Layer
from nnkernels.layers.evaluation import find
from nnkernels.layers.signal import ArchitectureError
from nnkernels.limit.steps import Shape
from nnkernels.nt.arguments import BOTH, Get, answer, is_absent, wanted
from nnkernels.nt.kernel import Kernel
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.masks import MaskedArray, map_outputs
from nnkernels.nt.stax.requirements import Bool, needs_of
from nnkernels.nt.stax.sources import Raw
from nnkernels.nt.stax.streams import Call, Stream

type Triple = tuple[Callable, Callable, Callable]
type Translate = Callable[[Any, Call], Any]  # on a stream, or on lists and tuples of them

FIELDS = tuple(field.name for field in dataclasses.fields(Kernel))
MOST_KEPT = 32  # translations, one for each shape of the inputs


def triple(name: str, init_fn: Any, apply_fn: Any, translate: Translate, **needs: Any) -> Triple:
    kept: dict[Any, Any] = {}

    def kernel_fn(
        x1_or_kernel: Any,
        x2: Any = None,
        get: Get = None,
        *,
        pattern: Any = None,
        mask_constant: Any = None,
        diagonal_batch: bool | None = None,
        diagonal_spatial: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """The kernels that `get` names, or by default a whole Kernel, from inputs or a Kernel."""
        names = wanted(get, FIELDS)
        layout = {"diagonal_batch": diagonal_batch, "diagonal_spatial": diagonal_spatial}
        settled = {"diagonal_batch": True, **needs} | _given(layout)
        flags = (bool(settled.get(name)) for name in layout)
        call = Call([], {"pattern": pattern, **layout, **kwargs}, *flags)
        starts = _starts(call, x1_or_kernel, x2, needs, mask_constant, diagonal_batch)
        leaves, structure = jax.tree.flatten(starts)
        key = structure, *((start.shape, start.axes) for start in leaves)
        if (ends := kept.get(key)) is None:
            ends = translate(starts, call)
            nets = [end.net for end in jax.tree.leaves(ends)]
            plain = all(type(leaf) is float for leaf in jax.tree.leaves(nets))
            if plain and len(call.sources) == len(leaves) and len(kept) < MOST_KEPT:
                kept[key] = ends
        return jax.tree.map(lambda end: _result(call, end, get, names), ends)

    vars(kernel_fn).update(input_req=frozendict(needs), translate=translate, is_tiled=True)
    kernel_fn.__name__ = name
    return init_fn, apply_fn, kernel_fn


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _starts(
    call: Call, x1: Any, x2: Any, needs: Mapping, mask_constant: Any, diagonal_batch: bool | None
) -> Any:
    def from_kernel(k: Kernel) -> Stream:
        spatial = needs.get("diagonal_spatial")
        if k.diagonal_spatial and len(k.shape1) > 2 and getattr(spatial, "input", None) is Bool.NO:
            raise ValueError("This network needs a Kernel made with diagonal_spatial=False.")
        call.diagonal_batch = k.diagonal_batch if diagonal_batch is None else diagonal_batch
        return call.stream(k)

    def from_inputs(*sets: Any) -> Stream:
        arrays = [x.masked_value if isinstance(x, MaskedArray) else x for x in sets]
        if not all(isinstance(x, np.ndarray | jax.Array) and x.ndim > 1 for x in arrays):
            raise TypeError(
                "x1 and x2 must be arrays with axes of examples and channels, or else x1 a Kernel "
                "and x2 None."
            )
        axes = _input_axes(needs, arrays[0].ndim)
        call.sources.append(Raw.of([*sets], axes, mask_constant, call.options["pattern"]))
        return Stream(len(call.sources) - 1, arrays[0].shape, axes)

    if is_absent(x2):
        return map_outputs(
            lambda x: from_kernel(x) if isinstance(x, Kernel) else from_inputs(x), x1
        )
    return jax.tree.map(from_inputs, x1, x2, is_leaf=lambda x: isinstance(x, MaskedArray | Kernel))


def _input_axes(needs: Mapping[str, Any], ndim: int) -> Axes:
    batch, channel = needs.get("batch_axis", 0), needs.get("channel_axis", -1)
    if channel is None:  # Flatten comes first, and takes any
        channel = -2 if batch % ndim == ndim - 1 else -1
    return Axes(batch, channel).within(ndim)


def _result(call: Call, end: Stream, get: Get, names: tuple[str, ...]) -> Any:
    source, net = call.source(end), end.net
    if isinstance(source, Raw) and get and set(names) <= set(BOTH) and not find(net, "batchwise"):
        values = source.kernels(net, names, call.diagonal_spatial)
        return answer("AnalyticKernel", get, dict(zip(names, values, strict=True)))
    kernel = call.kernel(end)
    if get is None:
        return kernel
    return answer("AnalyticKernel", get, {name: getattr(kernel, name) for name in names})


def layer(layer_fn: Callable[..., Any]) -> Callable[..., Triple]:
    """For a function that returns your own layer, whose kernel_fn maps a Kernel to a Kernel."""

    @functools.wraps(layer_fn)
    def made(*args: Any, **kwargs: Any) -> Triple:
        init_fn, apply_fn, kernel_fn = own = layer_fn(*args, **kwargs)
        return triple(layer_fn.__name__, init_fn, apply_fn, translation(own), **needs_of(kernel_fn))

    return made


def translation(given: Any) -> Translate:
    if not (isinstance(given, tuple | list) and len(given) == 3 and all(map(callable, given))):
        raise TypeError(
            f"A layer is (init_fn, apply_fn, kernel_fn), not a {type(given).__name__}. Call each "
            "one, and give them one by one, as in stax.serial(stax.Dense(8), stax.Relu())."
        )
    init_fn, _, kernel_fn = given
    if _is_plain(kernel_fn):
        return kernel_fn.translate

    def translate(streams: Any, call: Call) -> Any:
        kernels = jax.tree.map(call.kernel, streams)
        shapes = output_shape(init_fn, jax.tree.map(lambda stream: stream.shape, streams))

        def onward(k: Kernel, shape: Shape) -> Stream:
            return call.stream(k.shaped(shape))

        results = kernel_fn(kernels, **call.options)
        return jax.tree.map(onward, results, shapes, is_leaf=lambda k: isinstance(k, Kernel))

    return translate


def _is_plain(kernel_fn: Any) -> bool:
    """A wrapper copies the attributes of what it wraps, but may compute something else."""
    return hasattr(kernel_fn, "translate") and not hasattr(kernel_fn, "__wrapped__")


def output_shape(init_fn: Callable, input_shape: Any) -> Any:
    """What `init_fn` says, without drawing its parameters."""
    found: list[Any] = []
    jax.eval_shape(lambda: found.append(init_fn(jax.random.key(0), input_shape)[0]))
    return found[0]


def to_native(network: Any, input_shape: Shape) -> Layer:
    """A stax layer, or its kernel_fn, as a native network for inputs of this shape.

    It takes inputs with their examples first and their channels last. `net.finite(width)` gives the
    first layer that width, and the others in proportion. In the standard parameterisation, whose
    NTK depends on the widths, `net.finite(1)` has the stax network's own.
    """
    kernel_fn = network if callable(network) else network[2]
    if not _is_plain(kernel_fn):
        raise TypeError("to_native takes a stax layer, or its kernel_fn without any wrapper.")
    start = Stream(0, tuple(input_shape), _input_axes(needs_of(kernel_fn), len(input_shape)))

    def translated(unit: int) -> Layer:
        if not isinstance(end := kernel_fn.translate(start, Call([], {}, unit=unit)), Stream):
            raise ArchitectureError("A native network has one output. End in a FanIn layer.")
        return end.net

    nodes = jax.tree.leaves(net := translated(1), is_leaf=lambda n: isinstance(n, WeightedLayer))
    weighted = [node for node in nodes if isinstance(node, WeightedLayer)]
    if not weighted or any(node.standard for node in weighted):
        return net
    return translated(round(weighted[0].width_factor))
