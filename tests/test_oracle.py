"""Both kernels against neural-tangents."""

import jax
import numpy as np
import pytest

import nnkernels as nk
from tests.architectures import RandomNetwork, mlp, normal
from tests.comparisons import assert_close, everyday, expected


def check_random_network(seed):
    sample = RandomNetwork(seed)
    x1, x2 = normal(1, 2, *sample.example), normal(2, 3, *sample.example)
    assert_close(sample.net.kernels(x1, x2), expected(sample.net, x1, x2))


@pytest.mark.parametrize("seed", everyday(range(12), range(4)))
def test_random_architectures(seed):
    check_random_network(seed)


@pytest.mark.parametrize("seed", everyday([seed for seed in range(12, 28) if seed % 4], range(16)))
def test_random_architectures_in_bands(seed, banded):
    check_random_network(seed)


def test_a_set_with_itself():
    x = normal(0, 5, 4)
    assert_close(mlp(5).kernels(x), expected(mlp(5), x, None), 1e-6)


def test_float32():
    net = nk.Sequential(
        *[nk.Conv((3, 3), w_std=1.4), nk.Relu()] * 3, nk.GlobalAvgPool(), mlp(1, nk.Erf)
    )
    x1, x2 = normal(1, 2, 10, 10, 3), normal(2, 2, 10, 10, 3)
    kernels = net.kernels(x1, x2, dtype=np.float32)
    assert kernels.ntk.dtype == np.float32
    assert_close(kernels, expected(net, x1, x2), 1e-5)


def test_an_output_with_spatial_axes(banded):
    net = nk.Sequential(nk.Conv((3, 2)), nk.Erf(), nk.Conv((2, 3), strides=(2, 1), b_std=0.3))
    x1, x2 = normal(1, 2, 6, 5, 3), normal(2, 3, 6, 5, 3)
    assert_close(net.kernels(x1, x2), expected(net, x1, x2))


def test_gradients_of_inputs_and_hyperparameters(banded):
    def network(w_std):
        conv = nk.Conv((3, 3), w_std=w_std, b_std=0.2)
        return nk.Sequential(conv, nk.Relu(), conv, nk.Erf(), nk.GlobalAvgPool(), nk.Dense())

    x1, x2 = normal(1, 2, 4, 4, 2), normal(2, 3, 4, 4, 2)
    ours = jax.grad(lambda w, x: sum(network(w).kernels(x, x2)).sum(), (0, 1))(1.3, x1)
    theirs = jax.grad(lambda w, x: sum(expected(network(w), x, x2)).sum(), (0, 1))(1.3, x1)
    assert_close(ours, theirs, 1e-9)
