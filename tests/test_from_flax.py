"""`nk.from_flax`, against wide instances of the modules that it reads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import normal
from tests.comparisons import everyday

FLAT, IMAGES = normal(0, 3, 5), normal(1, 3, 4, 4, 2)
TOKENS = np.array([[0, 1, 2, 1], [3, 1, 2, 2], [0, 4, 4, 1]])


class Module(nn.Module):
    body: object
    width: int = 16

    @nn.compact
    def __call__(self, x):
        return self.body(self, x, self.width)


def mlp(_, x, width):
    x = nn.Dense(
        width, kernel_init=nn.initializers.he_uniform(), bias_init=nn.initializers.normal(0.3)
    )(x)
    x = nn.Dense(2 * width, kernel_init=nn.initializers.xavier_normal())(
        x * jnp.tanh(nn.softplus(x))
    )
    return nn.Dense(1, use_bias=False)(nn.leaky_relu(x, 0.2))


def cnn(_, x, width):
    x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
    x = jnp.concatenate([nn.gelu(nn.Conv(width, (2, 1), padding="SAME")(x)), x], -1)
    return nn.Dense(1)(x.reshape(len(x), -1))[:, 0]


def resnet(_, x, width):
    x = nn.Conv(width, (3, 3))(x)
    for strides in (1, 2):
        h = nn.relu(nn.LayerNorm()(x))
        skip = x if strides == 1 else nn.Conv(width, (1, 1), strides)(h)
        x = skip + 0.8 * nn.Conv(width, (2, 2), strides)(h)
    return nn.Dense(1)(nn.relu(x).mean((1, 2)))


def transformer(module, tokens, width):
    x = nn.Embed(5, width, embedding_init=nn.initializers.normal(1.0))(tokens)
    x += module.param("positions", nn.initializers.normal(0.5), (1, *x.shape[1:]))
    x += nn.MultiHeadDotProductAttention(round(width**0.5))(nn.LayerNorm()(x))
    x += nn.Dense(width)(nn.gelu(nn.Dense(width)(nn.LayerNorm()(x))))
    return nn.Dense(1)(nn.Dropout(0.1, deterministic=True)(nn.LayerNorm()(x)).mean(1))


def small_embeddings(module, tokens, width):
    """Behind the default nn.Embed, biases and positions that start at zero count in the NTK."""
    x = nn.Embed(5, width)(tokens) + module.param("p", nn.initializers.zeros, (9, width))[:4]
    return nn.Dense(1)(nn.MultiHeadDotProductAttention(round(width**0.5))(x).mean(1))


CASES = {small_embeddings: TOKENS, mlp: FLAT, cnn: IMAGES, resnet: IMAGES, transformer: TOKENS}


def ratios(body, width, draws):
    """Each draw's kernels over the limit's mean diagonal, less the limit in the same units."""
    module, x = Module(body, width), CASES[body]
    limit = np.array(nk.from_flax(module, x).kernels(x)[:2])

    @jax.jit
    def draw(key):
        params = module.init(key, x)
        slopes = jax.jacrev(lambda p: module.apply(p, x.astype(x.dtype.kind + "4")).ravel())(params)
        rows = jnp.hstack([leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(slopes)])
        # The last layer's gradients are its inputs, which give the NNGP with far less noise.
        last = slopes["params"][max(name for name in slopes["params"] if "Dense" in name)]["kernel"]
        return last[..., 0] @ last[..., 0].T / last.shape[1], rows @ rows.T

    samples = np.array([draw(key) for key in jax.random.split(jax.random.key(width), draws)])
    size = limit.diagonal(0, 1, 2).mean(1)[:, None, None]
    return samples / size, limit / size


@pytest.mark.parametrize("body", everyday(CASES, [mlp]), ids=lambda body: body.__name__)
def test_wide_instances_have_its_kernels(body):
    """Within four standard errors and a bias that falls with width, which 6% would exceed."""
    gaps, wide = [], 576 if CASES[body] is TOKENS else 256  # a head has only √width channels
    for width, draws in ((16, 300), (wide, 150)):
        samples, limit = ratios(body, width, draws)
        mean, stderr = nk.mean_and_stderr(samples)
        gaps.append(np.abs(mean - limit).max())
    allowed = 4 * stderr + 2 * gaps[0] * 16 / wide
    assert (np.abs(mean - limit) < allowed).all()
    assert all((np.abs(mean - f * limit) > allowed).any((1, 2)).all() for f in (0.94, 1.06))


def test_variances_and_widths_are_exact():
    first = nk.Dense(w_std=2**0.5, b_std=0.3, width_factor=16, parameterisation="standard")
    second = nk.Dense(w_std=(32 / 48) ** 0.5, b_std=0, width_factor=32, parameterisation="standard")
    last = nk.Dense(parameterisation="standard")
    net = nk.Sequential(first, nk.Activation(jax.nn.mish), second, nk.LeakyRelu(0.2), last)
    assert_allclose(nk.from_flax(Module(mlp), FLAT).kernels(FLAT), net.kernels(FLAT), rtol=1e-6)


@pytest.mark.exhaustive
def test_reshapes_slices_and_dropout():
    def body(_, x, width):
        x = (
            nn.Conv(width, (1, 1), use_bias=False)(x)
            .sum(1, keepdims=True)
            .reshape(len(x), 4, width)
        )
        return nn.Dense(1, use_bias=False)(nn.Dropout(0.5, deterministic=False)(-x[:, 1]))

    rows = IMAGES.sum(1)[:, 1]
    expected = rows @ rows.T / 2 * (1 + np.eye(3))
    assert_allclose(nk.from_flax(Module(body), IMAGES).kernels(IMAGES).nngp, expected, rtol=1e-6)


def twice(_, x, width):
    shared = nn.Dense(5)
    return shared(nn.relu(shared(x)))


def crossed(_, x, width):
    h = nn.Dense(5)(x := nn.Dense(5)(x))
    return (x + h) + h


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda x, t: (straight_through(*x), *t))
REFUSED = {
    "softmax": lambda _, x, w: nn.softmax(nn.Dense(w)(x)),
    "BatchNorm": lambda _, x, w: nn.BatchNorm(use_running_average=True)(nn.Dense(w)(x)),
    "dot_general": lambda m, x, w: x @ m.param("w", nn.initializers.normal(), (5, w)),
    "mul.*parameter": lambda m, x, w: nn.Dense(w)(x) * m.param("s", nn.initializers.ones, ()),
    "Dense.*kernel_init": lambda _, x, w: nn.Dense(w, kernel_init=nn.initializers.uniform())(x),
    "Dense.*not its own": lambda _, x, w: nn.WeightNorm(nn.Dense(w))(x),
    "add.*few channels": lambda m, x, w: x + m.param("b", nn.initializers.zeros, (5,)),
    "the activation.*not Gaussian": lambda _, x, w: jnp.tanh(x),
    "reduce_sum.*examples": lambda _, x, w: x - x.mean(0),
    "Dense.*second time": twice,
    "add.*share weights": crossed,
    "straight_through": lambda _, x, w: straight_through(nn.Dense(w)(x)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_operation_and_its_place(cause):
    with pytest.raises(nk.ArchitectureError, match=f"cannot read {cause}.*EmpiricalNTK") as caught:
        nk.from_flax(Module(REFUSED[cause]), FLAT)
    assert "in Module" in str(caught.value) and "test_from_flax.py" in str(caught.value)


def test_mapped_layers_are_refused():
    mapped = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
    with pytest.raises(nk.ArchitectureError, match=r"maps.*EmpiricalNTK"):
        nk.from_flax(Module(lambda _, x, w: mapped(w)(x)), FLAT)


def test_casts_remat_and_a_bias_by_hand():
    def plain(_, x, width):
        return nn.Dense(1)(nn.relu(nn.Dense(width)(x / 255)))

    def dressed(module, x, width):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        h = nn.remat(nn.Dense)(width, kernel_init=init)(x.astype(jnp.float32) / 255.0)
        out = nn.Dense(1, use_bias=False)(nn.relu(h).astype(jnp.float32))
        return out + module.param("bias", nn.initializers.zeros, (1,))

    kernels = (nk.from_flax(Module(body), FLAT).kernels(FLAT) for body in (plain, dressed))
    assert_allclose(*kernels, rtol=1e-9)


@pytest.mark.exhaustive
def test_a_sweeps_axis_counts_the_modules_units():
    net = nk.from_flax(nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)]), FLAT)
    sweep = nk.width_sweep(net, FLAT, widths=[1, 4], draws=2, key=jax.random.key(0))
    assert sweep.plot().axes[0].get_xticks().tolist() == [8, 32]
