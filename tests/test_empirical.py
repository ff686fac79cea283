"""Empirical kernels of Flax modules and plain functions, against explicit Jacobians."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from nnkernels.finite import tangents
from tests.architectures import OPENING, normal
from tests.comparisons import assert_close, everyday

KEY = jax.random.key(0)


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(3, (2, 3), strides=(2, 1), kernel_dilation=(1, 2))(x))
        x = nn.BatchNorm(use_running_average=True)(nn.ConvTranspose(4, (2, 2), strides=(2, 1))(x))
        x = x + nn.Conv(4, (3, 3), feature_group_count=2, padding="CIRCULAR")(jnp.tanh(x))
        return nn.Dense(3)(nn.Conv(40, (4, 3), padding="VALID")(x).mean((1, 2)))


class Shared(nn.Module):
    """One layer used twice, one tied to its transpose, and one whose weights are read directly."""

    @nn.compact
    def __call__(self, x):
        twice, tied, read = nn.Dense(12), nn.Dense(12), nn.Dense(3)
        x = twice(jnp.tanh(twice(jnp.tanh(tied(x)))))
        x = read(jnp.tanh(x @ tied.variables["params"]["kernel"].T))
        return x * (read.variables["params"]["kernel"] ** 2).sum(0)


class Tokens(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed = nn.Embed(5, 4)
        x = nn.LayerNorm()(nn.MultiHeadAttention(2)(embed(x)))
        return embed.attend(nn.RNN(nn.SimpleCell(4, param_dtype=float))(x)[:, -1])


def awkward(p, x):
    """Weights on the left, scaled by other weights, frozen, unused, and a product read twice."""
    hidden = (p["left"] / p["scale"]) @ x.T
    hidden = jnp.tanh(hidden + p["bias"][:, None]) * jnp.sin(hidden)
    hidden += jnp.abs(jnp.fft.fft(x) @ p["fourier"]).T
    hidden = jax.jit(lambda w, h: jnp.einsum("sij,jn->nsi", 2 * w, h))(p["stack"], hidden)
    hidden = jnp.einsum("sij,nsj->nsi", p["sets"], jnp.tanh(hidden)) + p["bias"][:2]
    return {"a": hidden[:, 0] @ jax.lax.stop_gradient(p["frozen"]), "b": hidden[:, 1] @ p["row"]}


def flax_case(model, x):
    variables = jax.tree.map(lambda a: np.asarray(a, float), jax.jit(model.init)(KEY, x))
    leaves, structure = jax.tree.flatten(variables["params"])
    moved = [a + 0.3 * normal(i, *a.shape) for i, a in enumerate(leaves)]
    return model.apply, {**variables, "params": structure.unflatten(moved)}, x


def awkward_case():
    shapes = {"left": (5, 4), "bias": (5,), "stack": (3, 2, 5), "sets": (3, 2, 2), "frozen": (2, 2)}
    params = {name: normal(i, *s) for i, (name, s) in enumerate(shapes.items())}
    more = {
        "scale": 1.5,
        "fourier": normal(6, 4, 5),
        "row": normal(8, 2),
        "unused": normal(9, 2, 2),
    }
    return awkward, params | more, normal(7, 5, 4)


CASES = {
    "convolutions": lambda: flax_case(Convolutions(), normal(0, 5, 4, 4, 2)),
    "shared": lambda: flax_case(Shared(), normal(0, 5, 4)),
    "tokens": lambda: flax_case(Tokens(), np.random.default_rng(0).integers(0, 5, (5, 3))),
    "twin": lambda: flax_case(OPENING.finite(3, 2), normal(0, 5, 4, 4, 2)),
    "awkward": awkward_case,
}


def from_jacobians(apply, params, x, keep=lambda path: "batch_stats" not in path):
    def rows(params):
        return jnp.hstack([a.reshape(len(x), -1) for a in jax.tree.leaves(apply(params, x))])

    jacobians = jax.tree.leaves_with_path(jax.jit(jax.jacrev(rows))(params))
    kept = [j.reshape(*j.shape[:2], -1) for path, j in jacobians if keep(str(path))]
    flat = np.concatenate(kept, -1)
    return np.einsum("aip,bjp->abij", flat, flat)


def averaged(full):
    return np.einsum("abii->ab", full) / full.shape[-1]


@pytest.mark.parametrize("name", everyday(CASES, ["convolutions", "shared", "awkward"]))
def test_the_ntk_is_the_product_of_jacobians(name):
    apply, params, x = CASES[name]()
    full, ntk = from_jacobians(apply, params, x), nk.EmpiricalNTK(apply, params)
    assert_close([ntk.full(x), ntk(x[:2], x)], [full, averaged(full)[:2]])


@pytest.fixture(scope="module")
def shared():
    apply, params, x = CASES["shared"]()
    return nk.EmpiricalNTK(apply, params), x, from_jacobians(apply, params, x)


def test_structure_is_found_where_it_holds(shared):
    """Leaves come as each layer's bias, then its kernel: twice, tied, read."""
    ntk, x, _ = shared
    assert tangents.survey(ntk.model, x[:1]).tapped == {1}


def test_groups_of_outputs_and_tiles_change_nothing(monkeypatch, tile_side):
    apply, params, x = CASES["shared"]()
    full, ntk = from_jacobians(apply, params, x), nk.EmpiricalNTK(apply, params)
    monkeypatch.setattr(tangents, "GRADIENT_ENTRIES", 500)
    tile_side(3)
    assert tangents.survey(ntk.model, x[:1]).group == 2
    assert_close([ntk.full(x), ntk.diag(x)], [full, averaged(full).diagonal()])


def test_a_subset_of_the_parameters():
    apply, params, x = CASES["shared"]()
    expected = averaged(from_jacobians(apply, params, x, lambda path: "Dense_0" in path))
    assert_close([nk.EmpiricalNTK(apply, params, trainable="Dense_0")(x)], [expected])
    with pytest.raises(ValueError, match="Dense_9"):
        nk.EmpiricalNTK(apply, params, trainable=["Dense_9"])


def test_products_and_eigenvalues_without_the_matrix():
    apply, params, _ = CASES["shared"]()
    x, v = normal(1, 131, 4), normal(2, 131, 3)
    full, ntk = from_jacobians(apply, params, x), nk.EmpiricalNTK(apply, params)
    products = ntk.matvec(v, x, full=True), ntk.matvec(v[:, 0], x[:3], x)
    assert_close(products, [np.einsum("abij,bj->ai", full, v), averaged(full)[:3] @ v[:, 0]])
    values = np.linalg.eigvalsh(full.swapaxes(1, 2).reshape(393, -1))[::-1]
    assert_allclose(ntk.top_eigenvalues(x, 3, full=True), values[:3], rtol=1e-9)


def test_the_nngp_of_an_equinox_module():
    model, x = eqx.nn.MLP(4, 3, 8, 1, key=KEY), normal(0, 5, 4)
    outputs = np.asarray(jax.vmap(model)(x))
    nngp = nk.EmpiricalNNGP(lambda model, x: jax.vmap(model)(x), model)
    full = np.einsum("ai,bj->abij", outputs, outputs)
    assert_close([nngp(x), nngp.full(x)], [averaged(full), full])


def test_derivatives_pass_through(shared):
    ntk, x, _ = shared
    total, direction = jax.jit(lambda x: ntk(x).sum()), normal(3, *x.shape)
    expected = (total(x + 1e-6 * direction) - total(x - 1e-6 * direction)) / 2e-6
    assert_allclose((jax.grad(total)(x) * direction).sum(), expected, rtol=1e-6)


@pytest.mark.parametrize("kernel", [nk.EmpiricalNTK, nk.EmpiricalNNGP])
def test_examples_that_interact_are_refused(kernel):
    with pytest.raises(ValueError, match="in a batch than alone"):
        kernel(lambda w, x: (x - x.mean(0)) @ w, np.ones((2, 1)))(normal(1, 1, 2), normal(0, 6, 2))


def test_expansions_have_errors_of_the_next_order():
    apply, params, x = CASES["shared"]()

    def error(degree, step):
        moved = jax.tree.map(lambda a: a + step * normal(5, *a.shape), params)
        expansion = nk.taylor_expand(apply, params, degree)
        return np.abs(jax.jit(expansion)(moved, x) - apply(moved, x)).max()

    for degree in (1, 3):
        assert_allclose(error(degree, 2e-3) / error(degree, 1e-3), 2 ** (degree + 1), rtol=0.1)
