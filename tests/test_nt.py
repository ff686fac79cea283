"""The rest of the drop-in against neural-tangents, and whole programs of its users' kinds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from benchmarks import peer
from nnkernels import nt
from tests import recorded_programs
from tests.comparisons import everyday
from tests.peer_pairs import KEY, OURS, THEIRS, assert_same_trees
from tests.recorded_programs import normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = (OURS, nt.predict), (THEIRS, peer.load("predict"))
X, X_TEST, Y = normal(0, 6, 2, 3), normal(1, 4, 2, 3), normal(2, 6, 2, 3)
TIMES = jnp.array([[0.0, 3.0, 40.0]])
TRACED = {"flat": (-1,), "positions": (2,), "first": (0,), "none": ()}


def assert_same_results(program, tolerance=1e-8):
    ours, theirs = (jax.tree.leaves(program(*modules)) for modules in BOTH)
    assert_same_trees(ours, theirs, tolerance)


def problem(s, kind):
    """A kernel_fn, and targets that suit it and TRACED[kind]."""
    head = () if kind == "positions" else (s.Flatten(),)
    kernel_fn = s.serial(s.Dense(1, 1.2, 0.3), s.Erf(), *head, s.Dense(1))[2]
    return kernel_fn, {"positions": Y, "flat": Y[:, 0], "first": Y[:, 0].T, "none": Y[:, 0, 0]}[
        kind
    ]


@pytest.mark.parametrize("name", everyday(recorded_programs.PROGRAMS, ["axes 0", "interacting"]))
def test_recorded_programs(name):
    with np.load(recorded_programs.FILE) as file:
        theirs = {key: file[key] for key in file if key.startswith(name)}
    assert_same_trees(recorded_programs.results(name, nt), theirs)


@pytest.mark.parametrize("kind", everyday(TRACED, ["positions"]))
def test_an_ensemble_over_time(kind):
    def program(s, predict):
        kernel_fn, y = problem(s, kind)
        predict_fn = predict.gradient_descent_mse_ensemble(
            kernel_fn, X, y, 0.7, 1e-2, False, TRACED[kind]
        )
        found = [predict_fn(t, x, None, True) for t in (None, TIMES) for x in (X_TEST, None)]
        return found, jax.jit(lambda t: predict_fn(t, X_TEST, "ntk"))(2.0)

    assert_same_results(program)


@pytest.mark.parametrize("kind", everyday(TRACED, ["flat"]))
def test_inference_and_one_network(kind):
    def program(s, predict):
        kernel_fn, y = problem(s, kind)
        train, cross, test = (kernel_fn(*sets) for sets in ((X,), (X_TEST, X), (X_TEST,)))
        infer = predict.gp_inference(train, y, 0.1, True, TRACED[kind])
        train_fn = predict.gradient_descent_mse(train.ntk, y, 0.7, 1e-2, trace_axes=TRACED[kind])
        start_test = jnp.sin(infer("nngp", cross))
        return (
            infer(("nngp", "ntk", "ntkgp"), cross, test),
            [train_fn(t, jnp.cos(y), start_test, cross.ntk) for t in (None, TIMES)],
            [train_fn(2.0, jnp.cos(y)), train_fn(2.0, None, start_test, cross.ntk)],
        )

    assert_same_results(program)


@pytest.mark.parametrize("momentum", everyday([None, 0.9], [0.9]))
def test_any_loss(momentum):
    """Both integrate to about 1e-8 a step, but not along the same steps."""

    def program(s, predict):
        kernel_fn, y = problem(s, "flat")
        train, cross = (kernel_fn(x, X, "ntk") for x in (X, X_TEST))
        loss = lambda f, y: optax.softmax_cross_entropy(f, jax.nn.softmax(y)).mean()  # noqa: E731
        predict_fn = predict.gradient_descent(loss, train, y, 0.5, momentum)
        state = predict_fn(1.0, predict.ODEState(0.1, 0.2), k_test_train=cross)
        return predict_fn(TIMES, y**2, 0.0, cross), predict_fn(2.0, state, k_test_train=cross)

    assert_same_results(program, 1e-6)


@pytest.mark.exhaustive
def test_any_loss_settles_where_the_closed_form_ends():
    kernel_fn, y = problem(OURS, "flat")
    train, cross = (kernel_fn(x, X, "ntk") for x in (X, X_TEST))
    ode = nt.predict.gradient_descent(lambda f, y: ((f - y) ** 2).mean() / 2, train, y)
    closed = nt.predict.gradient_descent_mse(train, y)
    assert_same_trees(ode(None, 0.0, 0.0, cross), closed(None, 0.0, 0.0, cross), 1e-5)


def test_a_singular_kernel_gives_the_limit_of_no_noise():
    x, y = np.array([[1.0], [2.0]]), np.array([[1.0], [2.0]])
    predict_fn = nt.predict.gradient_descent_mse_ensemble(OURS.Dense(1)[2], x, y)
    for t in (None, np.inf):
        assert_allclose(predict_fn(t, np.array([[3.0]]), "nngp", True), [[[3]], [[0]]], atol=1e-9)


def test_the_native_covariance_over_time():
    def program(s, predict):
        kernel_fn, y = problem(s, "flat")
        if s is OURS:
            return nk.GradientFlow(s.to_native(kernel_fn, X.shape), X, y).cov(X_TEST, TIMES)
        return predict.gradient_descent_mse_ensemble(kernel_fn, X, y)(TIMES, X_TEST, "ntk", True)[1]

    assert_same_results(program)


@pytest.mark.exhaustive
def test_a_wide_resnet_through_batch():
    def block(s, channels, strides=(1, 1), project=False):
        main = (
            s.Relu(),
            s.Conv(channels, (3, 3), strides, "SAME"),
            s.Relu(),
            s.Conv(channels, (3, 3), padding="SAME"),
        )
        skip = s.Conv(channels, (3, 3), strides, "SAME") if project else s.Identity()
        return s.serial(s.FanOut(2), s.parallel(s.serial(*main), skip), s.FanInSum())

    def program(s, predict):
        groups = (s.serial(block(s, 16 * n, (n, n), True), block(s, 16 * n)) for n in (1, 2))
        net = s.serial(
            s.Conv(16, (3, 3), padding="SAME"), *groups, s.AvgPool((4, 4)), s.Flatten(), s.Dense(10)
        )
        kernel_fn = (
            nt.batch(net[2], batch_size=2) if s is OURS else jax.jit(net[2], static_argnums=2)
        )
        return kernel_fn(normal(0, 4, 8, 8, 3), normal(1, 2, 8, 8, 3), ("nngp", "ntk"))

    assert_same_results(program)


@pytest.mark.exhaustive
def test_a_linearised_network_trains_as_predicted():
    init_fn, f, _ = OURS.serial(
        OURS.Flatten(), OURS.Dense(64, b_std=0.1), OURS.Erf(), OURS.Dense(3)
    )
    y, start = Y[:, 0], init_fn(KEY, X.shape)[1]
    f_lin, ntk_fn = nt.linearize(f, start), nt.empirical_ntk_fn(f, trace_axes=(), vmap_axes=0)

    def step(_, params):
        slopes = jax.grad(lambda p: ((f_lin(p, X) - y) ** 2).mean() / 2)(params)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, slopes)

    trained = jax.lax.fori_loop(0, 2000, step, start)
    predict_fn = nt.predict.gradient_descent_mse(ntk_fn(X, None, start), y, 0.01, trace_axes=())
    _, expected = predict_fn(2000, f(start, X), f(start, X_TEST), ntk_fn(X_TEST, X, start))
    assert_allclose(f_lin(trained, X_TEST), expected, atol=1e-3)


@pytest.mark.exhaustive
def test_the_gradient_of_kernel_ridge_in_the_training_images():
    def program(s, predict):
        layers = [s.Conv(1, (3, 3), padding="SAME", b_std=0.1), s.Erf()] * 2
        kernel_fn = s.serial(*layers, s.GlobalAvgPool(), s.Dense(1))[2]

        def loss(x):
            predict_fn = predict.gradient_descent_mse_ensemble(kernel_fn, x, Y[:, 0], diag_reg=1e-3)
            return (predict_fn(x_test=normal(1, 4, 5, 5, 1), get="ntk") ** 2).mean()

        return jax.jit(jax.grad(loss))(normal(0, 6, 5, 5, 1))

    assert_same_results(program)


@pytest.mark.exhaustive
@pytest.mark.parametrize("x64", [True, False])
def test_a_solve_that_float32_cannot_carry(x64):
    x = np.linspace(-3, 3, 40, dtype="float32")[:, None]
    kernel_fn = OURS.serial(*[OURS.Dense(1, 1.5, 0.05), OURS.Erf()] * 2, OURS.Dense(1))[2]

    def mean(x):
        predict_fn = nt.predict.gradient_descent_mse_ensemble(kernel_fn, x, np.sin(x), 1, 1e-7)
        return predict_fn(x_test=x / 2, get="nngp")

    with jax.enable_x64(x64):
        found = mean(x)
    assert found.dtype == "float32"
    assert_allclose(found, mean(x.astype(float)), atol=1e-3)
