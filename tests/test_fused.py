"""The fused back end against the JAX one. `pytest --fused` also puts it through all other tests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from nnkernels.limit import tiles
from nnkernels.limit.fused import compiler
from tests import catalogue
from tests.architectures import OPENING, RandomNetwork, mlp, normal
from tests.comparisons import assert_close, everyday, expected

pytestmark = pytest.mark.fused
IMAGES, VECTORS = normal(0, 11, 6, 5, 2), normal(1, 11, 3)
FUSED_ACTIVATIONS = [name for name in catalogue.activations() if name != "Spline"]


@pytest.fixture
def calls(monkeypatch):
    """The programs that have run. A test without any would compare JAX with itself."""
    seen, call = [], compiler.Routine.__call__
    monkeypatch.setattr(compiler.Routine, "__call__", lambda *a: (seen.append(a[0]), call(*a)))
    yield seen
    assert seen


def in_jax(compute):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_repays_fusing", lambda *_: False)
        return compute()


class FusableNetwork(RandomNetwork):
    """Without pools inside branches, and with one kind of padding."""

    def pick(self, *options):
        return super().pick(*(option for option in options if option != "CIRCULAR"))

    def pool(self, keep_shape=False):
        return [] if keep_shape else super().pool()


@pytest.mark.parametrize("seed", everyday(range(40), [1, 2]))
def test_random_architectures_match_neural_tangents(seed, calls):
    random = FusableNetwork(seed)
    x1, x2 = normal(0, 5, *random.example), normal(1, 3, *random.example)
    assert_close(random.net.kernels(x1, x2), expected(random.net, x1, x2))


@pytest.mark.parametrize("dtype", everyday(["float64", "float32"], ["float32"]))
@pytest.mark.parametrize("name", everyday(FUSED_ACTIVATIONS, ["Sin", "Tanh"]))
def test_activations(name, dtype, calls):
    net = mlp(2, catalogue.activations()[name], w_std=0.7)
    x = np.r_[VECTORS, -VECTORS[:1], VECTORS[:1], np.zeros((1, 3))]

    def compute():
        return net.kernels(x, dtype=dtype)

    assert_close(compute(), in_jax(compute), 1e-10 if dtype == "float64" else 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exponential_over_its_whole_range(dtype, calls):
    net = nk.Sequential(nk.Dense(), nk.DualActivation(lambda c, a, b: jnp.exp(c)))
    info = np.finfo(dtype)
    x = np.r_[np.linspace(np.log(info.tiny), np.log(info.max) - 10, 201), -1e4].astype(dtype)
    nngp = nk.NNGP(net, dtype=dtype)(x[:, None], np.ones((1, 1)))
    assert_allclose(nngp[:, 0], np.exp(x.astype(float)), rtol=4 * info.eps, atol=info.tiny)


def test_masks_norms_products_and_nested_loops(calls):
    block = nk.Sequential(nk.Conv((3,), b_std=0.2), nk.LayerNorm(), nk.Gelu(), nk.Dropout(0.8))
    gate = nk.Product(nk.Sequential(nk.Dense(), nk.Erf()), nk.Conv((2,)))
    skip = nk.Residual(block, block, block, gate, nk.Dense())
    net = nk.Sequential(nk.Dense(), skip, skip, nk.GlobalAvgPool(), nk.Dense())
    assert_close(net.kernels(catalogue.PADDED), in_jax(lambda: net.kernels(catalogue.PADDED)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_tiles_and_triangles_change_nothing(transform, tile_side, calls):
    whole = np.array(OPENING.kernels(IMAGES, IMAGES[::-1]))[..., ::-1]
    tile_side(6)
    tiled = transform(OPENING.kernels)(IMAGES)
    assert_close(tiled, whole, 1e-13)
    assert_array_equal(tiled.ntk, tiled.ntk.T)


def test_derivatives_and_vmap(calls):
    def total(w_std, x):
        return mlp(2, w_std=w_std).kernels(x, VECTORS[:5]).ntk.sum()

    def compute():
        mapped = jax.vmap(total, (0, None))(jnp.array([0.9, 1.2]), VECTORS)
        return mapped, *jax.grad(total, (0, 1))(1.2, VECTORS), jax.hessian(total)(1.2, VECTORS)

    assert_close(compute(), in_jax(compute))


def test_new_sizes_and_hyperparameters_compile_nothing(calls):
    for n, w_std in ((3, 1.1), (11, 1.3)):
        mlp(2, w_std=w_std).kernels(VECTORS[:n])
    assert len(set(calls)) == 1


def test_overflow_is_an_error(calls):
    with pytest.raises(OverflowError, match="float64"):
        mlp(40, w_std=10.0).kernels(VECTORS, VECTORS[:2], dtype="float32")


def test_a_rule_that_looks_at_positions_stays_in_jax():
    net = nk.Sequential(nk.Dense(), nk.PositionalEmbedding(), nk.Relu(), nk.GlobalAvgPool())
    assert_array_equal(net.kernels(IMAGES), in_jax(lambda: net.kernels(IMAGES)))


def around(*window, strides=1):
    return nk.Sequential(nk.Conv(window, strides=strides, padding="CIRCULAR", b_std=0.1), nk.Relu())


RINGS = {
    "mean": [around(3, 2), around(2, 3, strides=(2, 1)), nk.GlobalAvgPool()],
    "pools": [around(3, 3), nk.AvgPool((2, 2), strides=1), around(2, 2), nk.GlobalAvgPool()],
    "short reach": [around(3, 3), nk.AvgPool((2, 2)), nk.Conv((2, 2)), nk.Relu(), nk.Flatten()],
    "mixed": [around(4, 5, strides=2), nk.Conv((3, 3)), nk.Relu(), nk.Flatten()],
}


@pytest.mark.parametrize("name", everyday(RINGS, ["pools"]))
def test_circular_padding_matches_neural_tangents(name, calls):
    net, x1, x2 = nk.Sequential(*RINGS[name], nk.Dense()), IMAGES[:3], IMAGES[3:8]
    assert_close(net.kernels(x1, x2), expected(net, x1, x2))


def test_token_ids(calls):
    tokens = np.random.default_rng(0).integers(4, size=(6, 9))
    net = nk.Sequential(nk.Embed(4), nk.Conv((3,)), nk.Relu(), nk.GlobalAvgPool())
    assert_close(net.kernels(tokens), in_jax(lambda: net.kernels(tokens)))


@pytest.mark.parametrize("jit", everyday([False, True], [False]))
def test_every_depth_from_one_pass(jit, calls):
    block = nk.Conv((3, 3), b_std=0.1), nk.Relu()
    net = nk.Sequential(*block * 2, nk.AvgPool((2, 2)), *block, nk.GlobalAvgPool(), nk.Dense())
    fused = (jax.jit(net.layer_kernels) if jit else net.layer_kernels)(IMAGES)
    plain = in_jax(lambda: net.layer_kernels(IMAGES))
    assert_close((fused.nngp, fused.ntk), (plain.nngp, plain.ntk))


def test_a_formula_with_functions_from_the_c_library(calls):
    def erf(cov, var1, var2):
        return jnp.arcsin(2 * cov / jnp.sqrt((1 + 2 * var1) * (1 + 2 * var2))) * (2 / jnp.pi)

    ours = mlp(2, lambda: nk.DualActivation(erf)).kernels(VECTORS, VECTORS[:3])
    assert_close(ours, in_jax(lambda: mlp(2, nk.Erf).kernels(VECTORS, VECTORS[:3])))


def test_machine_code_is_kept_and_checked(tmp_path, monkeypatch, calls):
    before = nk.Dense().kernels(VECTORS, VECTORS[:2])
    monkeypatch.setattr(compiler.platformdirs, "user_cache_path", lambda _: tmp_path)
    compiled, run_llvm = [], compiler._compiled
    monkeypatch.setattr(compiler, "_compiled", lambda *a: compiled.append(a) or run_llvm(*a))

    def compilations():
        calls[0]._engine = None  # as in a new process
        assert_array_equal(nk.Dense().kernels(VECTORS, VECTORS[:2]), before)
        return len(compiled)

    assert (compilations(), compilations()) == (1, 1)
    (kept,) = tmp_path.glob("programs/*")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert (compilations(), compilations()) == (2, 2)
