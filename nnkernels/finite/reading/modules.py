"""Flax's own layers, as native ones. Each is given its module and the arguments of its call."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np

import nnkernels as nk
from nnkernels.finite.reading.initialisers import variance, weight_std
from nnkernels.layers.signal import ArchitectureError

NEARLY_ZERO = 1e-24  # a variance that no kernel feels, but whose inverse float32 holds


def _dense(module: nn.Dense, inputs: Any) -> nk.Layer:
    _require_defaults(module, "dot_general", "dot_general_cls")
    return nk.Dense(**_weights(module, (inputs.shape[-1], module.features)))


def _conv(module: nn.Conv, inputs: Any) -> nk.Layer:
    _require_defaults(
        module, "feature_group_count", "mask", "conv_general_dilated", "conv_general_dilated_cls"
    )
    if {*np.ravel(module.input_dilation or 1), *np.ravel(module.kernel_dilation or 1)} != {1}:
        raise ArchitectureError("it is dilated.")
    window, strides = np.ravel(module.kernel_size).tolist(), module.strides or 1
    padding: Any = [(window[0] - 1, 0)] if module.padding == "CAUSAL" else module.padding
    if padding == "REFLECT" or (padding == "CIRCULAR" and np.max(strides) > 1):
        raise ArchitectureError(f"it has the padding {padding} with strides {strides}.")
    weights = _weights(module, (*window, inputs.shape[-1], module.features))
    return nk.Conv(window, strides=strides, padding=padding, **weights)


def _weights(module: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    b_var = variance(module.bias_init, shape[-1:], "bias_init") if module.use_bias else None
    return {
        "w_std": weight_std(module.kernel_init, shape),
        "b_std": None if b_var is None else math.sqrt(b_var),
        "width_factor": module.features,
        "parameterisation": "standard",
    }


def _embed(module: nn.Embed, inputs: Any) -> nk.Layer:
    var = table_variance(module)
    if not var:
        raise ArchitectureError("its embeddings start at zero.")
    table = nk.Embed(module.num_embeddings, w_std=var**0.5, width_factor=module.features)
    return nk.LearningRate(1 / var, table)  # the entries themselves are trained


def table_variance(module: nn.Embed) -> float:
    return variance(
        module.embedding_init, (module.num_embeddings, module.features), "embedding_init"
    )


def _layer_norm(module: nn.LayerNorm, x: Any, *, mask: Any = None) -> nk.Layer:
    _require_defaults(module, "scale_init", "bias_init", "axis_name")
    if mask is not None:
        raise ArchitectureError("it has a mask.")
    return nk.LayerNorm(module.reduction_axes, eps=module.epsilon)


def _dropout(
    module: nn.Dropout, inputs: Any, deterministic: Any = None, rng: Any = None
) -> nk.Layer:
    if not module.rate or nn.merge_param("deterministic", module.deterministic, deterministic):
        return nk.Identity()
    _require_defaults(module, "broadcast_dims")
    return nk.Dropout(1 - module.rate)


def _attention(module: Any, inputs_q: Any, *others: Any, **options: Any) -> nk.Layer:
    """In the limit of many heads, each with many channels."""
    products = (name for name in vars(module) if "dot_general" in name or "einsum" in name)
    _require_defaults(module, "attention_fn", "decode", "normalize_qk", *products)
    sources = *others, *(options.get(f"inputs_{name}") for name in ("k", "v", "kv"))
    if any(source is not None and source is not inputs_q for source in sources):
        raise ArchitectureError("its keys or values come from another signal than its queries.")
    if options.get("mask") is not None or inputs_q.ndim != 3:
        raise ArchitectureError("it has a mask, or its input has not exactly one spatial axis.")
    if module.dropout_rate and not (options.get("deterministic") or module.deterministic):
        raise ArchitectureError("it has dropout on its weights.")
    channels = inputs_q.shape[-1]
    inner, outer = module.qkv_features or channels, module.out_features or channels
    var = variance(module.kernel_init, (channels, inner), "kernel_init")
    last = variance(module.out_kernel_init or module.kernel_init, (inner, outer), "out_kernel_init")
    biases = (variance(b, (2,), "bias_init") for b in (module.bias_init, module.out_bias_init) if b)
    if not var or not math.isclose(var, last, rel_tol=1e-6) or (module.use_bias and any(biases)):
        raise ArchitectureError("its four matrices must have one variance, and its biases be zero.")
    scales = {"qk_std": channels * var, "w_std": math.sqrt(channels * inner) * var}
    layer = nk.LearningRate(
        1 / var, nk.Attention(scaling="1/sqrt(d)", width_factor=outer, **scales)
    )
    if not module.use_bias:
        return layer
    # Each row of weights sums to 1, so the values' bias moves all positions as the output's does.
    return nk.Sequential(layer, learned_vectors(0, 1 + inner * var, decay=np.ones_like))


def learned_vectors(var: float, rate: float = 1, **options: Any) -> nk.Layer:
    """Added parameters, which give the NNGP `var` and the NTK `rate`."""
    var = var or NEARLY_ZERO
    return nk.LearningRate(rate / var, nk.PositionalEmbedding(w_std=var**0.5, **options))


def _batch_norm(*_: Any, **__: Any) -> nk.Layer:
    raise ArchitectureError("its statistics belong to a batch, or to a training.")


def _require_defaults(module: nn.Module, *names: str) -> None:
    fields = module.__dataclass_fields__
    for name in names:
        value, default = getattr(module, name), fields[name].default
        if value is not default and not (isinstance(value, int | tuple) and value == default):
            raise ArchitectureError(f"it sets {name}.")


# By exact class, since a subclass may compute anything.
READERS: dict[type, Callable[..., nk.Layer]] = {
    nn.BatchNorm: _batch_norm,
    nn.Conv: _conv,
    nn.Dense: _dense,
    nn.Dropout: _dropout,
    nn.Embed: _embed,
    nn.LayerNorm: _layer_norm,
    nn.MultiHeadAttention: _attention,
    nn.MultiHeadDotProductAttention: _attention,
    nn.SelfAttention: _attention,
}
