"""Properties that the engine's results have, however the work is cut up."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from nnkernels.layers.activations.arcsine import arcsine
from nnkernels.limit import jobs, tiles
from tests.architectures import OPENING, RELU1, RandomNetwork, mlp, normal
from tests.comparisons import everyday


@pytest.mark.parametrize("seed", everyday(range(30, 34), [30, 31]))
def test_symmetric_and_positive_semidefinite(seed):
    sample = RandomNetwork(seed)
    for kernel in sample.net.kernels(normal(seed, 7, *sample.example)):
        assert_array_equal(kernel, kernel.T)
        assert np.linalg.eigvalsh(kernel)[0] > -1e-12 * kernel.max()


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["threads", "jit"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_tiles_and_panels_change_nothing(transform, symmetric, tile_side, monkeypatch):
    x1, x2 = normal(0, 11, 3), None if symmetric else normal(1, 13, 3)
    whole = mlp(2).kernels(x1, x2)
    tile_side(3)
    monkeypatch.setattr(jobs.Job, "panel_bytes", 400)
    assert_allclose(transform(mlp(2).kernels)(x1, x2), whole, rtol=1e-13)


@pytest.mark.parametrize("symmetric", [False, True])
def test_tiles_that_stay_on_the_device_give_the_same(symmetric, tile_side, monkeypatch):
    net = nk.Sequential(nk.Conv((2,)), nk.Relu(), nk.Dense())
    x1, x2 = normal(0, 5, 3, 2), None if symmetric else normal(1, 7, 3, 2)
    tile_side(2)
    by_way_of_the_host = net.kernels(x1, x2)
    monkeypatch.setattr(tiles, "_repays_staying_on_device", lambda _: True)
    assert_allclose(net.kernels(x1, x2), by_way_of_the_host, rtol=1e-13)
    with pytest.raises(OverflowError, match="overflows"):
        net.kernels(1e200 * x1, x2)


def test_spatial_outputs_mirror_their_positions_too(tile_side):
    tile_side(2)
    net, x = nk.Sequential(nk.Conv((2, 2)), nk.Erf()), normal(0, 5, 3, 4, 2)
    assert_allclose(net.kernels(x), net.kernels(x, x), atol=1e-14)


def test_one_kernel_and_one_diagonal():
    x = normal(0, 4, 6, 6, 2)
    both = OPENING.kernels(x)
    for kernel, matrix in zip((nk.NNGP(OPENING), nk.NTK(OPENING)), both, strict=True):
        assert_allclose(kernel(x), matrix, rtol=1e-12)
        assert_allclose(kernel.diag(x), matrix.diagonal(), rtol=1e-12)


def test_layer_kernels_are_those_of_each_prefix(banded):
    x1, x2 = normal(0, 2, 4, 4, 2), normal(1, 3, 4, 4, 2)
    history = OPENING.layer_kernels(x1, x2)
    assert history.names == ("Conv", "Relu", "Residual", "AvgPool", "GlobalAvgPool", "Dense")
    for depth, kernels in enumerate(history, start=1):
        prefix = nk.Sequential(*OPENING.layers[:depth], nk.Flatten())
        assert_allclose(kernels, prefix.kernels(x1, x2), rtol=1e-12)


def test_layer_kernels_inside_a_loop():
    net, x = nk.Sequential(nk.Flatten(), mlp(4)), normal(0, 3, 2, 2, 1)
    history = net.layer_kernels(x)
    assert_allclose(history[5], mlp(2).kernels(x.reshape(3, 4)), rtol=1e-12)
    assert_allclose(history[-1], net.kernels(x), rtol=1e-12)


@pytest.mark.parametrize("cut", [1, 3, 5])
def test_a_network_can_start_from_covariances(cut):
    x1, x2 = normal(0, 2, 4, 4, 2), normal(1, 3, 4, 4, 2)
    start = nk.Sequential(*OPENING.layers[:cut]).covariances(x1, x2)
    end = nk.Sequential(*OPENING.layers[cut:]).propagate(start)
    assert_allclose((end.nngp, end.ntk), OPENING.kernels(x1, x2), rtol=1e-12)


def test_flatten_can_start_from_covariances():
    conv, rest, x = nk.Conv((2,)), nk.Sequential(nk.Flatten(), mlp(1)), normal(0, 3, 5, 2)
    end = rest.propagate(conv.covariances(x))
    assert_allclose((end.nngp, end.ntk), nk.Sequential(conv, rest).kernels(x), rtol=1e-12)


def test_explicit_padding_is_zeros_around_the_image():
    x = normal(0, 2, 4, 5, 2)
    padded = np.pad(x, [(0, 0), (2, 2), (0, 3), (0, 0)])
    nets = [
        nk.Sequential(nk.Conv((3, 2), padding=padding), nk.Relu(), nk.GlobalAvgPool())
        for padding in ((2, (0, 3)), "VALID")
    ]
    assert_allclose(nets[0].kernels(x), nets[1].kernels(padded), rtol=1e-12)


def test_vmap_over_a_hyperparameter():
    x, scales = normal(0, 3, 2), [0.5, 2.0]
    batched = jax.vmap(lambda w_std: mlp(3, w_std=w_std).kernels(x).ntk)(jnp.array(scales))
    assert_allclose(batched, [mlp(3, w_std=scale).kernels(x).ntk for scale in scales], rtol=1e-12)


@pytest.mark.parametrize("activation", everyday([nk.Relu, nk.Erf], [nk.Relu]))
def test_tiled_gradients_match_finite_differences(activation, tile_side):
    tile_side(2)
    x, direction, weights = normal(0, 5, 3), normal(1, 5, 3), normal(2, 5, 5)

    def objective(step):
        net = mlp(2, activation, 1.3 + step, 0.2 + step)
        return (weights * net.kernels(x + step * direction).ntk).sum()

    difference = (objective(1e-6) - objective(-1e-6)) / 2e-6
    assert_allclose(jax.grad(objective)(0.0), difference, rtol=1e-6)


@pytest.mark.parametrize("sizes", [(300, 423), (600, 723)], ids=["in JAX", "fused on a CPU"])
def test_new_hyperparameters_and_sizes_compile_nothing(caplog, sizes):
    def compilations(w_std, n):
        x = normal(0, n, sizes[0] // 40)  # with --fused, both cases would share one program
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            mlp(3, w_std=w_std).kernels(x)
        return sum("Compiling" in message for message in caplog.messages)

    assert compilations(1.0, sizes[0]) > 0
    assert compilations(1.7, sizes[1]) == 0


def test_float32_inputs_get_float64_arithmetic():
    assert RELU1.kernels(np.ones((1, 2), np.float32)).ntk.dtype == np.float64


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arcsine_is_right_to_rounding(dtype):
    x = np.linspace(-1, 1, 20_001).astype(dtype)
    assert_allclose(
        arcsine(x, 1 - np.abs(x)), np.arcsin(x.astype(np.float64)), rtol=4 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("rows", everyday([6, 7], [6]))
def test_the_diagonal_needs_only_half_of_the_offsets(rows, banded):
    block = nk.Conv((3, 2), b_std=0.1), nk.Erf()
    kernel = nk.NTK(nk.Sequential(*block, nk.AvgPool((2, 2)), *block, nk.GlobalAvgPool()))
    x = normal(0, 2, rows, 4, 2)
    assert_allclose(kernel.diag(x), kernel(x, x).diagonal(), rtol=1e-12)
