"""Every layer, alone and inside a convolutional network with pooling, with inputs that suit it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import nnkernels as nk
from tests.architectures import normal

S = nk.Sequential
DENSE, RELU, MEAN = nk.Dense(w_std=1.1, b_std=0.3), nk.Relu(), nk.GlobalAvgPool()
CONV, CONV1 = nk.Conv((2, 2), w_std=0.9, b_std=0.3), nk.Conv((3,), b_std=0.3)
VECTORS, IMAGES, SEQUENCES = 0.6 * normal(0, 4, 3), 0.6 * normal(1, 4, 3, 4, 2), normal(2, 4, 5, 3)
MASK = np.arange(5) < np.array([[5], [3], [4], [2]])
PADDED = nk.Masked(SEQUENCES, MASK)
GRAPHS = nk.Graphs(SEQUENCES, (normal(3, 4, 5, 5) > 0) * 0.7)
TOKENS = nk.Masked(np.random.default_rng(4).integers(0, 4, (4, 5)), MASK)


def decay(distance):
    return jnp.exp(-distance / 3)


class Case(NamedTuple):
    make: Any  # gives the network
    x: Any
    peer: bool = True  # neural-tangents has it, and gets it right


def activations():
    """By name, so that fitting waits until a test needs one."""
    return {
        "ABRelu": lambda: nk.ABRelu(-0.4, 1.2),
        "LeakyRelu": lambda: nk.LeakyRelu(0.2),
        "Abs": nk.Abs,
        "Sign": nk.Sign,
        "Step": lambda: nk.RectifiedMonomial(0),
        "RectifiedMonomial": lambda: nk.RectifiedMonomial(3),
        "Erf": lambda: nk.Erf(1.2, 0.7, 0.3),
        "SigmoidLike": nk.SigmoidLike,
        "Gelu": nk.Gelu,
        "Gelu approximate": lambda: nk.Gelu(approximate=True),
        "Sin": lambda: nk.Sin(1.2, 0.8, 0.3),
        "Cos": nk.Cos,
        "Rbf": lambda: nk.Rbf(0.4),
        "Exp": lambda: nk.Exp(0.9, 0.5),
        "ExpNormalized": lambda: nk.ExpNormalized(0.4, -0.8),
        "Gaussian": lambda: nk.Gaussian(1.3, -0.6),
        "Gabor": nk.Gabor,
        "Polynomial": lambda: nk.Polynomial([0.2, 1, -0.3, 0.1]),
        "Monomial": lambda: nk.Monomial(2),
        "Hermite": lambda: nk.Hermite(3),
        "DualActivation": lambda: nk.DualActivation(lambda c, a, b: a * b + 2 * c**2, jnp.square),
        "Tanh": nk.Tanh,
        "Sigmoid": nk.Sigmoid,
        "Silu": nk.Silu,
        "Softplus": nk.Softplus,
        "Elu": nk.Elu,
        "Spline": lambda: nk.Activation(jax.nn.hard_swish),
        "Series": lambda: nk.Activation(jax.lax.sin),
    }


NUMERICAL = {"Tanh", "Sigmoid", "Silu", "Softplus", "Elu", "Gelu approximate", "Spline", "Series"}


def pooled(*layers):
    return S(CONV, *layers, CONV, nk.AvgPool((2, 2), strides=1), RELU, MEAN, DENSE)


def on_sequences(*layers):
    return S(CONV1, *layers, CONV1, RELU, MEAN, DENSE)


def attention(**options):
    return nk.Attention(qk_std=0.8, w_std=1.2, b_std=0.2, **options)


STANDARD = {"parameterisation": "standard", "b_std": 0.2}
POSITIONS = nk.PositionalEmbedding(w_std=0.7, decay=decay)
JOINED = nk.PositionalEmbedding(share=0.5)
TRANSPOSED = [
    nk.ConvTranspose(window, strides=strides, padding=padding, b_std=0.2)
    for window, strides, padding in [
        ((3, 2), (2, 1), "SAME"),
        ((2, 1), (1, 2), "VALID"),
        ((3, 2), (1, 2), "CIRCULAR"),
    ]
]

ACROSS = {
    "LayerNorm": nk.LayerNorm((1, -1)),
    "Concat": nk.Concat(nk.Identity(), DENSE, axis=1),
    "ImageResize": nk.ImageResize((2, -1, -1)),
    "Contract": nk.Contract("nhw,nm->mhw", 0.6 * normal(6, 3, 2)),
    "Slice": nk.Slice([2, 0]),
}

# Layers that take images, and the inputs for them alone.
ON_IMAGES = {
    "ConvLocal": (nk.ConvLocal((2, 3), b_std=0.4), True),
    **{f"ConvTranspose {layer.window.padding}": (layer, True) for layer in TRANSPOSED},
    "standard": (S(nk.Conv((2, 1), width_factor=2, **STANDARD), RELU, nk.Dense(**STANDARD)), True),
    "SumPool": (nk.SumPool((2, 1), strides=1, padding="SAME"), True),
    "AvgPool edges": (nk.AvgPool((2, 3), strides=1, padding="SAME", count_padding=False), True),
    "LayerNorm": (nk.LayerNorm(), True),
    "LayerNorm rows": (S(DENSE, nk.LayerNorm((1, -1))), True),
    "LayerNorm after Relu": (S(DENSE, RELU, nk.LayerNorm()), False),
    "Dropout": (S(DENSE, RELU, nk.Dropout(0.7)), True),
    "ImageResize": (nk.ImageResize((4, 3)), True),
    "Scale": (S(nk.Scale(-1.5), nk.Identity()), True),
    "Slice": (nk.Slice(np.s_[::-1, [0, 3]]), False),
    "Contract": (nk.Contract("hw,wk->kh", normal(5, 4, 2)), False),
    "Product": (nk.Product(S(CONV, nk.Erf()), DENSE), True),
    "Concat": (nk.Concat(CONV, nk.Dense(width_factor=2)), True),
    "Concat columns": (nk.Concat(CONV, DENSE, axis=2), True),
    "Repeat": (nk.Repeat(2, CONV, nk.Erf()), True),
    "skip": (nk.Residual(CONV, RELU, CONV), False),
    "rates": (S(nk.Frozen(CONV), RELU, nk.LearningRate(3, DENSE)), False),
    "Attention": (attention(), True),
    "PositionalEmbedding": (POSITIONS, False),
    "MaxPool": (S(DENSE, RELU, nk.MaxPool((2, 2), strides=1, padding="SAME")), False),
    "BatchNorm": (S(DENSE, nk.BatchNorm(), RELU), False),
    **{
        f"across {name}": (S(DENSE, nk.AcrossExamples(layer)), False)
        for name, layer in ACROSS.items()
    },
}
ON_SEQUENCES = {
    "Aggregate": (nk.Aggregate(), GRAPHS, True),
    "Aggregate symmetric": (nk.Aggregate(self_loops=True, normalise="symmetric"), GRAPHS, False),
    "masks": (S(DENSE, nk.Sin(phase=1.0), CONV1, nk.LayerNorm((1, 2))), PADDED, True),
    "masked pool": (nk.AvgPool((3,), strides=1, padding="SAME"), PADDED, False),
    "Attention masked": (attention(positions=POSITIONS, embed_values=True), PADDED, True),
    "Attention relu": (attention(mechanism="relu", positions=JOINED), SEQUENCES, True),
    "Attention linear": (
        attention(scaling="1/sqrt(d)", mechanism="identity", positions=POSITIONS),
        0.5 * SEQUENCES,
        True,
    ),
    "Attention sampled": (attention(scaling="1/sqrt(d)", positions=POSITIONS), PADDED, False),
    "transformer block": (nk.architectures.transformer_block(), PADDED, False),
    "RNN": (nk.Bidirectional(nk.RNN(nk.Erf(), b_std=0.3, sequence=True)), PADDED, False),
    "GRU": (nk.GRU(recurrent_std=1.5, b_std=0.3, sequence=True), PADDED, False),
}


def cases():
    fixed = {
        "GlobalSumPool": (S(CONV, RELU, nk.GlobalSumPool(), DENSE), IMAGES, True),
        "RNN state": (S(nk.RNN(RELU, b_std=0.3, reverse=True), DENSE), PADDED, False),
        "Embed": (nk.architectures.transformer(2, vocabulary=4), TOKENS, False),
    }
    for name, (layer, peer) in ON_IMAGES.items():
        fixed[f"{name}, alone"] = S(layer, nk.Flatten(), DENSE), IMAGES, peer
        fixed[f"{name}, pooled"] = pooled(layer), IMAGES, peer
    for name, (layer, x, peer) in ON_SEQUENCES.items():
        fixed[f"{name}, alone"] = S(layer, nk.Flatten(), DENSE), x, peer
        fixed[f"{name}, pooled"] = on_sequences(layer), x, peer
    found = {name: Case(lambda net=net: net, x, peer) for name, (net, x, peer) in fixed.items()}
    for name, make in activations().items():
        exact = name not in NUMERICAL
        found[f"{name}, alone"] = Case(lambda make=make: S(DENSE, make(), DENSE), VECTORS, exact)
        found[f"{name}, pooled"] = Case(lambda make=make: pooled(make()), IMAGES, exact)
    return found
