"""Well-known networks, in one line each. All end in Dense."""

import math

from nnkernels.checks import Scalar, as_choice, as_count
from nnkernels.layers.activations.rectifiers import Relu
from nnkernels.layers.affine import Conv, Dense, Embed
from nnkernels.layers.attention import Attention
from nnkernels.layers.base import Layer
from nnkernels.layers.branching import Residual, Sum
from nnkernels.layers.combinators import Repeat, Sequential
from nnkernels.layers.embedding import PositionalEmbedding
from nnkernels.layers.graphs import Aggregate
from nnkernels.layers.normalisation import LayerNorm
from nnkernels.layers.pooling import AvgPool, Flatten, GlobalAvgPool, GlobalSumPool

RELU = Relu()
CRITICAL = math.sqrt(2)  # the w_std that keeps a ReLU network's scale steady
MYRTLE_GROUPS = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}


def mlp(
    depth: int, activation: Layer = RELU, *, w_std: Scalar = CRITICAL, b_std: Scalar | None = None
) -> Sequential:
    """`depth` hidden layers, on flattened inputs."""
    dense = Dense(w_std=w_std, b_std=b_std)
    return Sequential(Flatten(), Repeat(depth, dense, activation), dense)


def cnn(
    depth: int,
    activation: Layer = RELU,
    *,
    pooled: bool = False,
    window: tuple[int, ...] = (3, 3),
    w_std: Scalar = CRITICAL,
    b_std: Scalar | None = None,
) -> Sequential:
    """`depth` convolutions, then Flatten or GlobalAvgPool. Arora et al. 2019, arXiv:1904.11955."""
    body = Repeat(depth, Conv(window, w_std=w_std, b_std=b_std), activation)
    return Sequential(
        body, GlobalAvgPool() if pooled else Flatten(), Dense(w_std=w_std, b_std=b_std)
    )


def myrtle(
    depth: int, activation: Layer = RELU, *, w_std: Scalar = CRITICAL, b_std: Scalar | None = None
) -> Sequential:
    """Myrtle-5, 7 or 10. Shankar et al. 2020, arXiv:2003.02237.

    On 32 x 32 images, the final GlobalAvgPool equals the paper's three 2 x 2 pools.
    """
    block = Sequential(Conv((3, 3), w_std=w_std, b_std=b_std), activation)
    first, second, third = (
        Repeat(n, block) for n in MYRTLE_GROUPS[as_choice(depth, "depth", MYRTLE_GROUPS)]
    )
    pool = AvgPool((2, 2))
    return Sequential(
        first, pool, second, pool, third, GlobalAvgPool(), Dense(w_std=w_std, b_std=b_std)
    )


def wide_resnet(
    blocks: int,
    activation: Layer = RELU,
    *,
    pooled: bool = True,
    w_std: Scalar = 1.0,
    b_std: Scalar | None = None,
) -> Sequential:
    """Three groups of `blocks` residual blocks, at strides 1, 2 and 2, without normalisation.

    Zagoruyko and Komodakis 2016, arXiv:1605.07146.
    """

    def conv(width_factor: int, strides: int = 1) -> Conv:
        return Conv((3, 3), strides=strides, w_std=w_std, b_std=b_std, width_factor=width_factor)

    def group(factor: int, strides: int) -> Sequential:
        opening = Sequential(activation, conv(factor, strides), activation, conv(factor))
        later = Residual(activation, conv(factor), activation, conv(factor))
        return Sequential(
            Sum(opening, conv(factor, strides)), Repeat(as_count(blocks, "blocks") - 1, later)
        )

    top = GlobalAvgPool() if pooled else Flatten()
    return Sequential(
        conv(1), group(1, 1), group(2, 2), group(4, 2), top, Dense(w_std=w_std, b_std=b_std)
    )


def graph_network(
    depth: int,
    activation: Layer = RELU,
    *,
    normalise: str | None = "symmetric",
    pooled: bool = True,
    w_std: Scalar = CRITICAL,
    b_std: Scalar | None = None,
) -> Sequential:
    """`depth` aggregations with self-loops, each followed by Dense and all but the last by φ.

    If `pooled`, φ, a sum over the nodes and Dense follow, for one output a graph. Otherwise there
    is one for each node. Kipf and Welling 2017, arXiv:1609.02907; Du et al. 2019, arXiv:1905.13192.
    """
    dense = Dense(w_std=w_std, b_std=b_std)
    block = Sequential(Aggregate(self_loops=True, normalise=normalise), dense)
    body = Sequential(Repeat(as_count(depth, "depth") - 1, block, activation), block)
    return Sequential(body, activation, GlobalSumPool(), dense) if pooled else body


def transformer_block(activation: Layer = RELU, *, scaling: str = "1/d") -> Sequential:
    """Attention and a feed-forward layer, each behind LayerNorm and inside a skip connection.

    It may come first in a network. Xiong et al. 2020, arXiv:2002.04745.
    """
    feed_forward = Dense(w_std=CRITICAL, width_factor=4), activation, Dense()
    return Sequential(
        Residual(LayerNorm(), Attention(scaling=scaling)), Residual(LayerNorm(), *feed_forward)
    )


def transformer(
    depth: int, activation: Layer = RELU, *, vocabulary: int | None = None, scaling: str = "1/d"
) -> Sequential:
    """An encoder with positional embeddings and mean pooling. With `vocabulary`, on token ids."""
    return Sequential(
        Dense() if vocabulary is None else Embed(vocabulary),
        PositionalEmbedding(),
        Repeat(depth, transformer_block(activation, scaling=scaling)),
        LayerNorm(),
        GlobalAvgPool(),
        Dense(),
    )
