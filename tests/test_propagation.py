"""Signal propagation, against deep networks and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import normal


def test_tanh_matches_a_deep_network():
    theory = nk.SignalPropagation(nk.Tanh(), 2.0, 0.3)
    history = nk.architectures.mlp(80, nk.Tanh(), w_std=2.0, b_std=0.3).layer_kernels(
        normal(0, 2, 5)
    )
    nngp = np.asarray(history.nngp[1::2])
    gaps = nngp[:, 0, 1] / nngp[:, 0, 0] - theory.fixed_correlation
    assert theory.chi > 1
    assert_allclose(nngp[-1, 0, 0], theory.fixed_variance)
    assert_allclose(-1 / np.log(gaps[-1] / gaps[-2]), theory.correlation_depth, rtol=1e-3)
    errors = nngp[:, 0, 0] - theory.fixed_variance
    assert_allclose(-1 / np.log(errors[11] / errors[10]), theory.variance_depth, rtol=1e-3)


def test_relu():
    ordered = nk.SignalPropagation(nk.Relu(), 1.0, 0.5)
    found = (
        ordered.fixed_variance,
        ordered.chi,
        ordered.fixed_correlation,
        ordered.correlation_depth,
    )
    assert_allclose(found, [0.5, 0.5, 1, 1 / np.log(2)])
    assert nk.SignalPropagation(nk.Relu(), 2.0).fixed_variance == np.inf
    assert nk.SignalPropagation(nk.Relu(), 1.0).fixed_variance == 0


def test_sign_is_chaotic():
    theory = nk.SignalPropagation(nk.Sign(), 1.0)
    assert theory.chi == np.inf
    assert_allclose(theory.correlation_depth, 1 / np.log(np.pi / 2))


@pytest.mark.exhaustive
def test_the_edge_of_chaos_is_found_below_unresolved_variances():
    """The value is that of the closed form in docs/extending.md."""
    wavy = nk.Activation(lambda x: x + 0.5 * jnp.sin(x))
    assert_allclose(nk.critical_w_std(wavy, 0.25), 0.8008, atol=1e-4)


def test_an_even_activation_has_a_finite_chi():
    for w_std in np.linspace(0.6, 1.3, 10):
        theory = nk.SignalPropagation(nk.Cos(), w_std, 0.1)
        assert_allclose(theory.chi, w_std**2 * -np.expm1(-2 * theory.fixed_variance) / 2)


class Bent(nk.ActivationLayer):
    """Its formula overflows above a variance of 710."""

    def __call__(self, x):
        return jnp.sin(x) + 0.1 * x**2

    def dual(self, cov, var1, var2):
        damping = jnp.exp(-(var1 + var2) / 2)
        product = damping * jnp.sinh(cov) + 0.01 * (var1 * var2 + 2 * cov**2)
        return product, damping * jnp.cosh(cov) + 0.04 * cov


def test_a_diverging_variance_does_not_hide_the_edge():
    assert nk.SignalPropagation(Bent(), 2.5, 0.2).chi == np.inf
    assert_allclose(nk.critical_w_std(Bent(), 0.5), 1.2847, atol=1e-4)  # by quadrature


@pytest.mark.exhaustive
def test_splines_whose_variance_diverges_or_dies():
    shifted = nk.SignalPropagation(nk.Activation(lambda x: jnp.maximum(x, -1)), 2, 0.5)
    assert_allclose([shifted.fixed_variance, shifted.chi], [np.inf, 2], rtol=1e-3)
    like_relu = nk.SignalPropagation(nk.Activation(jax.nn.hard_swish), 2, 0.3)
    assert (like_relu.fixed_correlation, like_relu.correlation_depth) == (1, np.inf)
    dead = nk.SignalPropagation(nk.Activation(lambda x: x - jnp.clip(x, -0.5, 0.5)), 0.8)
    assert dead.chi == 0
    with pytest.raises(ValueError, match="dies out"):
        _ = dead.correlation_depth


def test_with_64_bit_mode_off():
    with jax.enable_x64(False):
        theory = nk.SignalPropagation(nk.Relu(), 1.0)
        assert (theory.fixed_variance, theory.correlation_depth) == (0, np.inf)
