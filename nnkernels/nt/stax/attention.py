"""Self-attention."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from nnkernels.layers.attention import MECHANISMS
from nnkernels.layers.base import Scope
from nnkernels.limit.steps import Shape
from nnkernels.nt.stax.axes import Axes
from nnkernels.nt.stax.requirements import ALL_PAIRS
from nnkernels.nt.stax.triples import Triple
from nnkernels.nt.stax.wrapping import Wrapped
from nnkernels.precision import matmul


class PositionalEmbedding(enum.Enum):
    NONE = "NONE"
    SUM = "SUM"
    CONCAT = "CONCAT"


class AttentionMechanism(enum.Enum):
    SOFTMAX = "SOFTMAX"
    IDENTITY = "IDENTITY"
    ABS = "ABS"
    RELU = "RELU"

    def fn(self) -> Any:
        return MECHANISMS[self.name.lower()]


def GlobalSelfAttention(
    n_chan_out: int,
    n_chan_key: int,
    n_chan_val: int,
    n_heads: int,
    linear_scaling: bool = True,
    W_key_std: Any = 1.0,
    W_value_std: Any = 1.0,
    W_query_std: Any = 1.0,
    W_out_std: Any = 1.0,
    b_std: Any = None,
    attention_mechanism: str = "SOFTMAX",
    pos_emb_type: str = "NONE",
    pos_emb_p_norm: float = 2,
    pos_emb_decay_fn: Callable | None = None,
    n_chan_pos_emb: int | None = None,
    W_pos_emb_std: Any = 1.0,
    val_pos_emb: bool = False,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """`nk.Attention`. Its parameters are for queries, keys, values, output, bias, positions."""
    axes, embedding = Axes(batch_axis, channel_axis), PositionalEmbedding(pos_emb_type)
    mechanism = AttentionMechanism(attention_mechanism).name.lower()
    is_joined = embedding is PositionalEmbedding.CONCAT

    def positions(channels: int) -> nk.PositionalEmbedding | None:
        if embedding is PositionalEmbedding.NONE:
            return None
        own = n_chan_pos_emb or channels
        share = own / (channels + own) if is_joined else None
        return nk.PositionalEmbedding(
            w_std=W_pos_emb_std, decay=pos_emb_decay_fn, p_norm=pos_emb_p_norm, share=share
        )

    def native(shape: Shape, unit: int) -> nk.Attention:
        return nk.Attention(
            scaling="1/d" if linear_scaling else "1/sqrt(d)",
            mechanism=mechanism,
            qk_std=W_query_std * W_key_std,
            w_std=W_out_std * W_value_std,
            b_std=b_std,
            width_factor=n_chan_out / unit,
            positions=positions(shape[-1]),
            embed_values=val_pos_emb,
        )

    def draw(rng: Any, shape: Shape) -> Any:
        _, *spatial, channels = shape
        own = n_chan_pos_emb or channels
        keyed = channels + own * is_joined
        shapes = (
            None if linear_scaling else (n_heads, keyed, n_chan_key),
            (n_heads, keyed, n_chan_key),
            (n_heads, keyed if val_pos_emb else channels, n_chan_val),
            (n_chan_val * n_heads, n_chan_out),
            None if b_std is None else axes.restored_shape((*[1] * len(shape[1:]), n_chan_out)),
            axes.restored_shape((1, *spatial, own)) if positions(channels) else None,
        )
        keys = jax.random.split(rng, len(shapes))
        return tuple(s and jax.random.normal(key, s) for key, s in zip(keys, shapes, strict=True))

    def arrange(params: Any, shape: Shape) -> Any:
        *projections, output, bias, vectors = params
        given: dict[str, Any] = {
            kind: (weights.swapaxes(0, 1), None)
            for kind, weights in zip(("Queries", "Keys", "Values"), projections, strict=True)
            if weights is not None
        }
        given["Attention"] = output.reshape(n_chan_val, n_heads, -1).swapaxes(0, 1), bias
        if layer := positions(shape[-1]):
            root = np.linalg.cholesky(layer.correlations(shape[1:-1])).astype(vectors.dtype)
            rows = W_pos_emb_std * matmul(root, axes.native(vectors).reshape(len(root), -1))
            given["PositionalEmbedding"] = lambda x: jnp.broadcast_to(rows, (len(x), *rows.shape))
        return given

    def forward(layer: Any, x: jax.Array, scope: Scope) -> jax.Array:
        return layer.attend(x, scope, None, (n_heads, n_chan_key, n_chan_val))

    wrapped = Wrapped(native, axes, draw=draw, arrange=arrange, forward=forward)
    return wrapped.triple("GlobalSelfAttention", diagonal_spatial=ALL_PAIRS)
