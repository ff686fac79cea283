"""Masks, graphs, tokens, dropout and the layers that are sampled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from nnkernels.finite.draws import DrawJob
from tests.architectures import normal
from tests.catalogue import (
    CONV,
    CONV1,
    DENSE,
    GRAPHS,
    IMAGES,
    MASK,
    MEAN,
    PADDED,
    RELU,
    SEQUENCES,
    TOKENS,
    S,
)

KEY = jax.random.key(0)
SEQUENCE_NET = S(
    CONV1,
    nk.Cos(),
    nk.Conv((2,), padding="VALID", b_std=0.5),
    nk.architectures.transformer_block(),
    nk.Bidirectional(nk.RNN(RELU, b_std=0.2, sequence=True)),
    nk.AvgPool((2,)),
    MEAN,
    DENSE,
)


@pytest.mark.exhaustive
def test_a_padded_sequence_gives_what_it_gives_alone():
    short = normal(0, 2, 4, 3)
    right, left = (
        np.pad(short, [(0, 0), edge, (0, 0)], constant_values=np.nan) for edge in [(0, 4), (2, 2)]
    )
    model = SEQUENCE_NET.finite(4)
    params = jax.jit(model.init)(KEY, short)
    padded = nk.Masked(np.r_[right[:1], left[1:]], ~np.isnan(np.r_[right[:1], left[1:]][..., 0]))
    assert_allclose(SEQUENCE_NET.kernels(padded), SEQUENCE_NET.kernels(short), rtol=1e-9)
    assert_allclose(*(jax.jit(model.apply)(params, x) for x in (padded, short)), rtol=1e-9)


def test_pooling_averages_over_real_positions():
    x = nk.Masked([[[1.0], [9.0], [3.0]]], [[True, False, True]])
    for pool in (nk.AvgPool((3,)), MEAN):
        assert_allclose(S(pool, nk.Flatten()).kernels(x).nngp, 4)


def test_sequences_of_different_lengths_reach_a_gp(tile_side):
    tile_side(2)
    x, y = nk.Masked.pad([[1, 2, 3], [3], [0, 1], [2, 2, 1, 0], [1, 0]]), np.arange(5.0)
    posterior = nk.GP(nk.NTK(nk.architectures.transformer(1, vocabulary=4)), 0).condition(x, y)
    assert_allclose(posterior.mean(x[1:]), y[1:], atol=1e-6)


@pytest.mark.parametrize("side", [1, 5])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["threads", "jit"])
def test_dropout_acts_on_the_diagonal(side, transform, tile_side):
    tile_side(side)
    net, x = S(nk.Dense(), nk.Dropout(0.5), nk.Dense()), np.array([[1, 0], [1, 1]])
    assert_allclose(transform(net.kernels)(x).nngp, [[1, 0.5], [0.5, 2]])
    assert_allclose(net.batch_kernels(x).nngp, [[1, 0.5], [0.5, 2]])


@pytest.mark.parametrize("normalise", [None, "mean", "symmetric"])
def test_sparse_and_dense_graphs_match_the_formula(normalise):
    adjacency = GRAPHS.extras.adjacency
    edges = nk.Masked.pad([np.argwhere(a) for a in adjacency])
    sparse = nk.Graphs(
        SEQUENCES, edges=np.where(edges.mask[..., None], edges.values, -1), weights=0.7 * edges.mask
    )
    matrix = adjacency.mT + np.eye(5)
    degrees = matrix.sum(2, keepdims=True)
    matrix /= {None: 1, "mean": degrees, "symmetric": np.sqrt(degrees * degrees.mT)}[normalise]
    top = S(DENSE, RELU, MEAN)
    for graphs in (GRAPHS, sparse):
        net = S(nk.Aggregate(self_loops=True, normalise=normalise), top)
        assert_allclose(net.kernels(graphs), top.kernels(matrix @ SEQUENCES), rtol=1e-10)


@pytest.mark.parametrize(
    ("layer", "fn"),
    [
        (nk.Slice(1, [3, 0]), lambda x: x[:, 1, [3, 0]]),
        (
            nk.Contract("hw,h->w", [1.0, -2.0, 0.5]),
            lambda x: np.einsum("nhwc,h->nwc", x, [1, -2, 0.5]),
        ),
        (nk.ImageResize((5, -1), "cubic"), lambda x: jax.image.resize(x, (4, 5, 4, 2), "cubic")),
        (nk.LayerNorm(), lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)),
    ],
)
def test_a_first_layer_without_weights_just_changes_the_inputs(layer, fn):
    top = S(DENSE, nk.Erf(), MEAN)
    assert_allclose(S(layer, top).kernels(IMAGES), top.kernels(fn(IMAGES)), rtol=1e-7)


def test_max_pool_of_independent_positions_has_a_closed_form():
    """max(u, v) of two standard normals has mean 1 / sqrt(π), and a mean square of 1."""
    x = 2 * np.eye(4).reshape(2, 2, 4)
    k = S(nk.Dense(), nk.MaxPool((2,)), nk.Flatten()).kernels(x)
    assert (np.abs(k.nngp - np.array([[1, 1 / np.pi], [1 / np.pi, 1]])) < 4 * k.nngp_stderr).all()
    assert (np.abs(k.ntk - np.eye(2)) < 4 * k.ntk_stderr).all()
    assert k.nngp_stderr.max() < 0.02


def test_batch_norm_cannot_reach_a_gp():
    net = S(DENSE, nk.BatchNorm(), RELU, DENSE)
    for misuse in (net.kernels, nk.NNGP(net), lambda x: nk.GradientFlow(net, x, x[:, 0])):
        with pytest.raises(nk.ArchitectureError, match="batch_kernels"):
            misuse(normal(0, 3, 2))


@pytest.mark.exhaustive
def test_a_draws_ntk_is_the_product_of_jacobians():
    standard = nk.Dense(b_std=0.2, parameterisation="standard")
    net = S(
        nk.Embed(4),
        nk.Frozen(CONV1),
        nk.ConvLocal((2,), b_std=0.1),
        nk.LearningRate(0.3, nk.Attention(scaling="1/sqrt(d)", positions=nk.PositionalEmbedding())),
        nk.BatchNorm(),
        nk.GRU(b_std=0.2),
        standard,
    )
    numbered = TOKENS, np.arange(4)
    job = jax.jit(lambda: DrawJob.draw(net, 3, KEY, numbered, np.float64, nk.Kernels._fields))()
    jacobians = jax.jit(jax.jacrev(net.finite(3).apply))(job.params, TOKENS)
    flat = jnp.hstack([leaf.reshape(4, -1) for leaf in jax.tree.leaves(jacobians)])
    ours = jax.jit(lambda job: job.pair(*[job.prepare(numbered)] * 2))(job)[1]
    assert_allclose(ours, flat @ flat.T, rtol=1e-9)


def test_frozen_layers_stay_put_in_training():
    net = S(nk.Frozen(CONV1), RELU, nk.Dropout(0.9), MEAN, DENSE)
    ensemble = nk.train_ensemble(
        net.finite(8),
        PADDED,
        np.arange(4.0),
        optimizer=optax.adam(0.1),
        steps=5,
        members=1,
        key=KEY,
    )
    before, after = ensemble.initial_params["params"], ensemble.params["params"]
    assert_array_equal(before["Conv_0"]["kernel"], after["Conv_0"]["kernel"])
    assert (before["Dense_0"]["kernel"] != after["Dense_0"]["kernel"]).any()


@pytest.mark.parametrize(
    "layer",
    [
        nk.architectures.transformer_block(),
        pytest.param(nk.RNN(nk.Gelu()), marks=pytest.mark.exhaustive),
        pytest.param(S(DENSE, nk.MaxPool((2,), samples=64)), marks=pytest.mark.exhaustive),
    ],
    ids=["transformer", "RNN", "MaxPool"],
)
def test_gradients_match_finite_differences(layer):
    def objective(step):
        net = jax.tree.map(lambda scale: scale + step, S(layer, MEAN))
        kernels = net.kernels(nk.Masked(SEQUENCES[:2] + step * SEQUENCES[2:], MASK[:2]))
        return kernels.nngp.sum() + kernels.ntk.sum()

    value_and_slope = jax.jit(jax.value_and_grad(objective))
    difference = (value_and_slope(1e-7)[0] - value_and_slope(-1e-7)[0]) / 2e-7
    assert_allclose(value_and_slope(0.0)[1], difference, rtol=1e-4)


def test_the_program_does_not_grow_with_a_transformers_depth():
    sizes = [
        len(
            jax.jit(nk.architectures.transformer(depth).kernels)
            .lower(SEQUENCES)
            .as_text()
            .splitlines()
        )
        for depth in (3, 30)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.exhaustive
def test_ready_architectures():
    x, ready = normal(0, 2, 8, 8, 1), nk.architectures
    conv = nk.Conv((3, 3), w_std=2**0.5)
    block, pool = S(conv, RELU), nk.AvgPool((2, 2))
    myrtle = S(block, block, pool, block, pool, block, pool, nk.Flatten(), nk.Dense(w_std=2**0.5))
    assert_allclose(ready.myrtle(5).kernels(x), myrtle.kernels(x), rtol=1e-9)
    for net in (ready.cnn(2), ready.wide_resnet(2, pooled=False)):
        assert np.linalg.eigvalsh(net.kernels(x).ntk)[0] > 0
        assert jax.eval_shape(net.finite(2, 3).init_with_output, KEY, x)[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("net", "x", "message"),
    [
        (nk.Aggregate(), SEQUENCES, "needs edges"),
        (nk.Embed(3), TOKENS, "must lie from 0 to 2"),
        (nk.Embed(4), SEQUENCES, "integer token ids"),
        (S(DENSE, nk.Embed(4)), TOKENS, "Put Embed before it"),
        (DENSE, TOKENS, "mask has shape"),
        (nk.Dropout(0.5), IMAGES, "Put a Dense or Conv first"),
        (nk.MaxPool((2, 2)), IMAGES, "not Gaussian"),
        (S(CONV, RELU, MEAN, nk.LayerNorm()), IMAGES, "mean is not known"),
        (S(CONV, nk.LayerNorm(1)), IMAGES, "must name the channels"),
        (S(CONV, nk.Product(RELU, RELU)), IMAGES, "not independent"),
        (S(CONV, nk.Residual(nk.Dense(width_factor=2))), IMAGES, "width factors"),
        (nk.Product(nk.Flatten(), S(DENSE, nk.Flatten())), IMAGES, "unequal variance"),
        (nk.Slice(7), IMAGES, "does not fit"),
        (nk.Contract("hw,w->h", [1.0, 2.0]), IMAGES, "does not fit"),
        (nk.RNN(RELU), IMAGES, "examples, steps, channels"),
    ],
)
def test_misuse(net, x, message):
    with pytest.raises(ValueError, match=message):
        net.kernels(x)


@pytest.mark.exhaustive
def test_stacked_sampled_layers_are_symmetric_and_near_wide_networks():
    block = S(nk.Conv((2,), b_std=1.0), RELU, nk.MaxPool((2,), samples=4096))
    net, x = S(block, block, nk.Flatten(), DENSE), 0.3 * normal(0, 3, 8, 2)
    k = net.kernels(x, x.copy())
    finite = nk.monte_carlo(net, x, width=128, draws=200, key=KEY, dtype="f4")
    assert_allclose(k.ntk, k.ntk.T, rtol=1e-6)
    assert (np.abs(k.ntk - finite.ntk) < 4 * np.hypot(k.ntk_stderr, finite.ntk_stderr)).all()


def test_batch_norm_in_float32_keeps_small_differences():
    net, x = (
        S(nk.Dense(b_std=1.0), nk.Residual(DENSE, nk.BatchNorm(samples=64))),
        0.05 * normal(0, 128, 2),
    )
    single, double = (net.batch_kernels(x, dtype=dtype) for dtype in ("f4", "f8"))
    errors = np.hypot(single.nngp_stderr, double.nngp_stderr)
    assert np.abs(single.nngp - double.nngp).mean() < 2 * errors.mean()


def test_branches_are_real_wherever_one_is():
    unmasked = S(nk.Contract("t,tk->k", np.ones((5, 5))), DENSE)
    one, other = (
        S(nk.Sum(*pair), MEAN).kernels(PADDED) for pair in [(DENSE, unmasked), (unmasked, DENSE)]
    )
    assert_allclose(one, other)


def test_monte_carlo_in_the_standard_parameterisation():
    readout = nk.Dense(w_std=2.0, b_std=0.1, parameterisation="standard")
    assert_allclose(
        nk.monte_carlo(readout, [[1.0, 0.0]], width=1, draws=1, key=KEY)[:2], [[[2.01]], [[2]]]
    )


def test_a_learning_rate_cannot_be_traced():
    with pytest.raises(TypeError, match="plain number"):
        jax.grad(lambda rate: nk.LearningRate(rate, DENSE).kernels([1.0]).ntk.sum())(1.0)


def test_a_bad_token_id_is_an_error_under_jit():
    kernel = nk.NTK(nk.Sequential(nk.Embed(4), nk.GlobalAvgPool(), nk.Dense()))
    with pytest.raises(Exception, match="from 0 to 3"):
        jax.block_until_ready(jax.jit(kernel.diag)(np.array([[1, 7]])))
