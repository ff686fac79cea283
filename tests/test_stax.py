"""`nt.stax` against neural-tangents: parameters, outputs and kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import normal
from tests.comparisons import everyday
from tests.peer_pairs import (
    KEY,
    OURS,
    THEIRS,
    assert_same_kernels,
    assert_same_network,
    assert_same_trees,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLAT = jnp.array(normal(0, 3, 5)), jnp.array(normal(1, 2, 5))
IMAGES = jnp.array(normal(2, 3, 5, 4, 2)), jnp.array(normal(3, 2, 5, 4, 2))
ROWS = jnp.array(normal(4, 3, 6, 2)), jnp.array(normal(5, 2, 6, 2))
PADDED = ROWS[0].at[0, 4:].set(9.0).at[2].set(9.0).at[1, 0, 0].set(9.0), ROWS[1].at[1, 2:].set(9.0)


def conv(s, /, padding="SAME", **options):
    return s.Conv(3, (3, 2), padding=padding, W_std=1.2, b_std=0.3, **options)


def dense(s, units=4, **options):
    return s.Dense(units, 1.3, 0.2, **options)


def forked(s, merge, *branches):
    return s.serial(s.FanOut(len(branches)), s.parallel(*branches), merge)


def attention(s, **options):
    return s.GlobalSelfAttention(4, 3, 2, 2, W_key_std=0.7, W_value_std=1.2, b_std=0.1, **options)


def test_every_public_name_is_there():
    assert {name for name in vars(THEIRS) if name[0] != "_"} <= set(vars(OURS))


ACTIVATIONS = {
    "ABRelu": (0.3, -1.2), "Abs": (), "Cos": (1.1, 0.7, 0.3), "Erf": (1.1, 0.7, 0.3),
    "Exp": (1.1, 0.4), "Gabor": (), "Gaussian": (1.1, -0.6), "Gelu": (), "Hermite": (3,),
    "LeakyRelu": (0.2,), "Monomial": (3,), "Polynomial": ([0.3, 1, -0.5],), "Rbf": (0.6,),
    "Relu": (True,), "Sigmoid_like": (), "Sign": (),
    "Sin": (1.1, 0.7, 0.3),
    "Elementwise": (jnp.sin, lambda c, a, b: jnp.exp(-(a + b) / 2) * jnp.sinh(c)),
}  # fmt: skip


@pytest.mark.parametrize("name", everyday(ACTIVATIONS, ["Elementwise"]))
def test_activations(name):
    def build(s):
        unit = [s.LayerNorm()] if name == "Hermite" else []  # the peer assumes variance 1
        return s.serial(dense(s), *unit, getattr(s, name)(*ACTIVATIONS[name]), dense(s, 2))

    assert_same_network(build, *FLAT)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layer", [("RectifiedMonomial", 2), ("ExpNormalized", 0.7, -0.5)])
def test_activations_of_which_the_peer_gets_only_the_kernels_right(layer):
    """It has NaN in cov1 for the first, and no finite form for the second."""
    ours, theirs = (s.serial(dense(s), getattr(s, layer[0])(*layer[1:])) for s in (OURS, THEIRS))
    assert_same_trees(*(tuple(net[2](*FLAT, ("nngp", "ntk"))) for net in (ours, theirs)))
    assert_allclose(ours[2](*FLAT).cov1, ours[2](FLAT[0]).nngp.diagonal(), equal_nan=False)


@pytest.mark.exhaustive
def test_numerical_activations_and_given_slopes():
    def slope(cov, var1, var2):
        return jnp.exp(-(var1 + var2) / 2) * jnp.cosh(cov)

    given = *ACTIVATIONS["Elementwise"], slope
    assert_same_network(lambda s: s.serial(dense(s), s.Elementwise(*given)), *FLAT)
    assert_same_network(lambda s: s.serial(dense(s), s.ElementwiseNumerical(jnp.tanh, 200)), *FLAT)


NCHW, SWAPPED = ("NCHW", "OIHW", "NCHW"), ("CHNW", "WOHI", "WNCH")
STANDARD = {"parameterization": "standard"}
LAYERS = {
    "conv": lambda s: [conv(s, strides=(2, 1)), s.Erf(), conv(s, "VALID")],
    "circular": lambda s: [
        conv(s, "CIRCULAR", strides=(1, 2)), s.AvgPool((2, 2), None, "CIRCULAR"),
    ],
    "standard": lambda s: [
        conv(s, **STANDARD, s=(1, 2)), s.Erf(), conv(s, **STANDARD, s=(3, 1)), s.Flatten(),
        dense(s, **STANDARD),
    ],
    "transposed": lambda s: [s.ConvTranspose(2, (3, 2), (2, 1), "SAME", 1.1, 0.2), s.Erf()],
    "transposed valid": lambda s: [s.ConvTranspose(2, (3, 2), (2, 3), "VALID")],
    "transposed circular": lambda s: [s.ConvTranspose(2, (3, 2), (2, 1), "CIRCULAR")],
    "local": lambda s: [s.ConvLocal(3, (3, 2), (1, 2), "SAME", 1.1, 0.2), s.Erf()],
    "local pooled": lambda s: [s.ConvLocal(3, (2, 2), b_std=0.2), s.GlobalAvgPool()],
    "pools": lambda s: [
        conv(s), s.AvgPool((2, 3), (2, 1), "SAME", True), s.Erf(), s.SumPool((2, 2)),
        s.GlobalSumPool(),
    ],
    "edges": lambda s: [conv(s), s.AvgPool((3, 3), (2, 2), "SAME"), s.Flatten(0, 1)],
    "channels first": lambda s: [
        conv(s, dimension_numbers=NCHW), s.AvgPool((2, 1), channel_axis=1),
        s.LayerNorm((1, 2), channel_axis=1), dense(s, channel_axis=1),
    ],
    "layer norm": lambda s: [conv(s), s.LayerNorm(), s.Erf(), conv(s), s.LayerNorm((1, 3), 0.1)],
    "index": lambda s: [conv(s), s.Index(s.Slice[:, 1, ::2]), s.Erf()],
    "index rows": lambda s: [conv(s), s.Index(s.Slice[1:, ..., -1, :]), s.Erf(), dense(s)],
    "resize": lambda s: [conv(s), conv(s), s.ImageResize((-1, 3, 7, -1), "bilinear"), s.Erf()],
    "scale": lambda s: [conv(s), s.DotGeneral(rhs=-1.5), s.Erf()],
    "contract": lambda s: [
        conv(s), conv(s),
        s.DotGeneral(rhs=normal(6, 5, 2), dimension_numbers=(((1,), (0,)), ((), ()))),
    ],
    "contract left": lambda s: [
        dense(s), s.DotGeneral(lhs=normal(6, 4, 5), dimension_numbers=(((1,), (1,)), ((0,), (2,)))),
    ],
    "repeat": lambda s: [conv(s), s.repeat(s.serial(s.Erf(), conv(s), conv(s)), 3), s.Flatten()],
    "dropout": lambda s: [conv(s), s.Erf(), s.Dropout(0.7), conv(s), s.Erf(), s.GlobalAvgPool()],
    "no dropout": lambda s: [conv(s), s.Dropout(0.7, "test"), s.Identity(), s.Erf(), s.Flatten()],
    "sum": lambda s: [conv(s), forked(s, s.FanInSum(), s.Identity(), s.serial(s.Erf(), conv(s)))],
    "product": lambda s: [forked(s, s.FanInProd(), conv(s), s.serial(conv(s), s.Erf())), dense(s)],
    "concat": lambda s: [forked(s, s.FanInConcat(), conv(s), dense(s, 5)), dense(s, **STANDARD)],
    "side by side": lambda s: [forked(s, s.FanInConcat(1), dense(s), dense(s)), s.Erf()],
    "more examples": lambda s: [forked(s, s.FanInConcat(0), dense(s), dense(s)), s.Erf()],
    "attention": lambda s: [conv(s), attention(s), s.Erf()],
    "linear attention": lambda s: [
        dense(s), attention(s, linear_scaling=False, attention_mechanism="IDENTITY"),
    ],
    "positions": lambda s: [
        dense(s),
        attention(s, pos_emb_type="SUM", pos_emb_decay_fn=lambda d: jnp.exp(-d), val_pos_emb=True),
    ],
    "joined positions": lambda s: [
        dense(s), attention(s, pos_emb_type="CONCAT", n_chan_pos_emb=3, attention_mechanism="RELU"),
    ],
}  # fmt: skip


@pytest.mark.parametrize("name", everyday(LAYERS, ["standard", "channels first", "sum"]))
def test_layers(name):
    assert_same_network(lambda s: s.serial(*LAYERS[name](s)), *IMAGES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Conv", "ConvLocal", "ConvTranspose"])
def test_any_order_of_axes(kind):
    def build(s):
        layer = getattr(s, kind)(3, (3, 2), (1, 2), "SAME", 1.1, 0.2, SWAPPED)
        return s.serial(layer, s.Erf(), s.Flatten(1))

    assert_same_network(build, *(x.transpose(3, 1, 0, 2) for x in IMAGES))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_random_architectures(seed):
    def build(s):
        rng, layers = np.random.default_rng(seed), []

        def affine(strides=1):
            padding, scales = rng.choice(["SAME", "CIRCULAR"]), rng.uniform(0.5, 1.2, 2).tolist()
            return s.Conv(3, rng.integers(1, 4, 2).tolist(), (strides, 1), padding, *scales)

        for _ in range(rng.integers(1, 4)):
            name = rng.choice(["Relu", "Erf", "Gelu", "Cos", "LeakyRelu", "Abs"])
            branch = s.serial(getattr(s, name)(*ACTIVATIONS[name]), affine())
            extra = s.LayerNorm(), s.AvgPool((2, 2), None, "SAME"), s.Identity()
            skip = forked(s, s.FanInSum(), branch, s.Identity())
            layers += [affine(int(rng.integers(1, 3))), extra[rng.integers(3)], skip, s.Erf()]
        return s.serial(*layers, (s.Flatten, s.GlobalAvgPool)[seed % 2](), dense(s, 2))

    assert_same_network(build, *IMAGES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("constant", [9.0, np.nan])
def test_a_masked_text_model(constant):
    def build(s):
        text = s.Conv(4, (3,), padding="SAME", b_std=0.2), s.Erf(), attention(s, pos_emb_type="SUM")
        return s.serial(*text, s.LayerNorm(), s.Erf(), s.GlobalAvgPool(), dense(s, 1))

    x1, x2 = (jnp.where(x == 9, constant, x) for x in PADDED)
    assert_same_network(build, x1, x2, mask_constant=constant)
    ours, theirs = (build(s)[2](x1, x2, "ntk", mask_constant=constant) for s in (OURS, THEIRS))
    assert_same_trees(ours, theirs)


MOVING = {
    "valid": lambda s: s.Conv(3, (3,), b_std=0.2),
    "strided": lambda s: s.Conv(3, (4,), (2,), "SAME", b_std=0.2),
    "circular": lambda s: s.Conv(3, (3,), (2,), "CIRCULAR", b_std=0.2),
    "local": lambda s: s.ConvLocal(3, (2,), b_std=0.2),
    "transposed": lambda s: s.ConvTranspose(3, (3,), (2,), "SAME", b_std=0.2),
    "mean": lambda s: s.AvgPool((3,), (2,), "SAME"),
    "edges": lambda s: s.AvgPool((3,), None, "SAME", True),
    "sum": lambda s: s.SumPool((2,)),
    "norm": lambda s: s.LayerNorm((1, 2)),
    "resize": lambda s: s.ImageResize((-1, 9, -1), "linear"),
    "index": lambda s: s.Index(s.Slice[:, 1::2]),
    "contract": lambda s: s.DotGeneral(
        lhs=jnp.eye(6)[::2] * 2, dimension_numbers=(((1,), (1,)), ((), ()))
    ),
}


@pytest.mark.parametrize("name", everyday(MOVING, ["valid"]))
def test_masks_move_as_in_the_peer(name):
    def build(s):
        axes = {"batch_axis": 1} if name == "contract" else {}
        tail = dense(s, **axes), s.Erf(), s.GlobalAvgPool(**axes)
        return s.serial(dense(s), MOVING[name](s), *tail)

    # The peer's finite LayerNorm counts padding in its variance. The next test checks ours.
    assert_same_network(build, *PADDED, finite=name != "norm", mask_constant=9.0)


def test_a_padded_layer_norm_is_the_peers_without_the_padding():
    x = normal(0, 2, 4, 3)
    padded = np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=9.0)
    ours = OURS.LayerNorm((1, 2))[1]((), padded, mask_constant=9.0)
    assert_same_trees(ours.masked_value[:, :4], THEIRS.LayerNorm((1, 2))[1]((), x))


@pytest.mark.parametrize("kind", everyday(["dense", "sparse", "two axes", "to_dense"], ["sparse"]))
def test_a_graph_network(kind):
    rng, options, sets = np.random.default_rng(0), {}, IMAGES if kind == "two axes" else ROWS
    patterns = [rng.random((len(x), *2 * x.shape[1:-1])) for x in sets]
    if kind == "sparse":
        options = {"implementation": "SPARSE"}
        patterns = [rng.integers(0, 6, (len(x), 9, 2)) for x in sets]
        patterns[0][1, 5:] = patterns[1][0, 2:] = -1
    elif kind == "to_dense":
        options = {"to_dense": lambda p: p[:, :, None] * p[:, None], "aggregate_axis": 1}
        patterns = [rng.random((len(x), 6)) for x in sets]

    def build(s):
        return s.serial(dense(s), s.Aggregate(**options), s.Erf(), s.GlobalSumPool(), dense(s))

    assert_same_network(build, *sets, pattern=tuple(map(jnp.array, patterns)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("merge", ["FanInSum", "FanInProd", "FanInConcat"])
def test_several_inputs_and_outputs(merge):
    def build(s):
        return s.serial(
            s.parallel(dense(s), s.serial(dense(s), s.Erf(), dense(s))), getattr(s, merge)()
        )

    assert_same_network(build, [FLAT[0], 2 * FLAT[0] + 1], [FLAT[1], FLAT[1] ** 2])
    ours, theirs = (
        s.serial(s.FanOut(2), s.parallel(dense(s), s.Dense(1)))[2] for s in (OURS, THEIRS)
    )
    assert_same_trees(ours(*FLAT, "ntk"), theirs(*FLAT, "ntk"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layers",
    [
        lambda s: [s.LayerNorm((0, -1))],
        lambda s: [s.ImageResize((5, -1), "linear")],
        lambda s: [s.DotGeneral(rhs=normal(6, 3), dimension_numbers=(((), ()), ((0,), (0,))))],
    ],
)
def test_layers_across_the_examples(layers):
    assert_same_network(lambda s: s.serial(dense(s), *layers(s), s.Erf()), FLAT[0], None)


def own_layer(s):
    @s.layer
    @s.supports_masking(remask_kernel=True)
    def Shifted(shift):
        @s.requires(diagonal_spatial=s.Diagonal())
        def kernel_fn(k, **kwargs):
            assert k.diagonal_spatial
            return (k + shift).replace(is_gaussian=False)

        return lambda rng, shape: (shape, ()), lambda params, x, **kwargs: x + shift, kernel_fn

    return Shifted(0.5)


@pytest.mark.exhaustive
def test_a_layer_of_ones_own():
    def build(s):
        window = s.Conv(3, (3,), padding="SAME")
        return s.serial(window, own_layer(s), window, s.Erf(), s.Flatten(), dense(s))

    assert_same_network(build, *PADDED, mask_constant=9.0)
    with pytest.raises(nk.ArchitectureError, match="FunctionKernel"):
        OURS.to_native(build(OURS), ROWS[0].shape)


@pytest.mark.parametrize(
    "layout", everyday([{}, {"diagonal_spatial": True}, {"diagonal_batch": False}], [{}])
)
def test_a_kernel_goes_in_and_comes_out(layout):
    def run(s):
        k = conv(s)[2](IMAGES[0], None, **layout)
        return s.serial(s.Erf(), s.Dropout(0.6), conv(s), s.Erf(), s.Flatten())[2](k)

    assert_same_kernels(run(OURS), run(THEIRS))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "change",
    [
        lambda k: 2 * (k - 0.5) / 3,
        lambda k: k[:, 1:, 0],
        lambda k: k.slice(slice(1, 3), slice(0, 1)),
        lambda k: k.transpose((1, 0)),
        lambda k: k.reverse(),
        lambda k: k.mask(*(x[..., :1] > 0 for x in IMAGES)),
        lambda k: k.dot_general(*[jnp.arange(5.0)] * 2, False, (((1,), (0,)), ((), ()))),
    ],
)
def test_a_kernels_own_methods(change):
    ours, theirs = (change(dense(s)[2](*IMAGES)) for s in (OURS, THEIRS))
    assert_same_trees(*([k.nngp, k.ntk, k.cov1, k.cov2] for k in (ours, theirs)))


def test_get_precision_and_jit():
    _, _, kernel_fn = OURS.serial(dense(OURS), OURS.Erf(), OURS.Dropout(0.5), dense(OURS))
    whole, x = kernel_fn(FLAT[0]), FLAT[0].astype("float32")
    assert kernel_fn(x, x, ("NTK", "cov1"))._fields == ("ntk", "cov1")
    assert kernel_fn(x, None, "nngp").dtype == "float32" and whole.ntk.dtype == "float64"
    jitted = jax.jit(kernel_fn, static_argnames="get")
    assert_allclose(jitted(x, x + 0, get="ntk"), whole.ntk, rtol=1e-5)
    with jax.enable_x64(False):
        assert_allclose(kernel_fn(np.array(FLAT[0]), None, "ntk"), whole.ntk, rtol=1e-5)
    with pytest.raises(ValueError, match="get must name"):
        kernel_fn(x, None, "gp")


def test_the_native_form():
    s = OURS
    network = s.serial(s.Conv(64, (3, 2)), s.Relu(), s.Flatten(), s.Dense(32), s.Relu(), s.Dense(1))
    net = s.to_native(network, IMAGES[0].shape)
    assert_allclose(nk.NTK(net)(*IMAGES), network[2](*IMAGES, "ntk"))
    params = jax.eval_shape(net.finite(8).init, KEY, IMAGES[0])["params"]
    assert [own["kernel"].shape[-1] for own in params.values()] == [8, 4, 1]


def test_branches_that_share_weights_are_refused():
    s = OURS
    twice = s.serial(dense(s), s.FanOut(2))
    for net in (
        s.serial(twice, s.FanInSum()),
        s.serial(twice, s.FanInConcat(0)),
    ):
        with pytest.raises(nk.ArchitectureError):
            net[2](*FLAT)
    same = dense(s)  # one description, but two sets of weights
    assert_allclose(forked(s, s.FanInSum(), same, same)[2](*FLAT).ntk, 2 * same[2](*FLAT).ntk)


def test_an_unknown_batch_size_and_single_examples():
    def run(s):
        init_fn, apply_fn, _ = s.serial(dense(s), s.Erf(), s.Dense(2))
        params, single = (init_fn(KEY, shape)[1] for shape in ((-1, 5), (5,)))
        outputs = [apply_fn(own, FLAT[0][0]) for own in (params, single)]
        images = s.serial(s.Index(s.Slice[:, 0]), s.Flatten(), s.Dense(1))
        return single, outputs, images[0](KEY, (-1, 4, 4, 2))

    assert_same_trees(run(OURS), run(THEIRS))
