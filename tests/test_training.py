"""Training finite networks, against hand-written loops and against the infinite-width dynamics."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from tests.architectures import mlp, normal

KEY = jax.random.key(0)
NET, X, X_TEST, Y = mlp(2, nk.Erf), normal(0, 6, 4), normal(1, 3, 4), normal(2, 6, 2)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def train(model, y, optimizer, steps, **options):
    options = {"members": 1, "key": KEY} | options
    return nk.train_ensemble(model, X, y, optimizer=optimizer, steps=steps, **options)


def member(tree):
    return jax.tree.map(lambda leaf: leaf[0], tree)


def test_the_history_is_that_of_a_plain_loop():
    model, optimizer = NET.finite(8, 3), optax.adam(0.05)
    found = train(model, LABELS, optimizer, 5, loss="cross_entropy", record=[5, 2], x_test=X_TEST)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, X), LABELS
        ).mean()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    start = params = member(found.initial_params)
    state = optimizer.init(params)
    for _ in range(5):
        params, state = step(params, state)
    before, after = (nk.EmpiricalNTK(model.apply, p)(X) for p in (start, params))
    first, last = (p["params"]["Dense_1"]["kernel"] for p in (start, params))
    history, norm = found.history, np.linalg.norm
    assert history.steps.tolist() == [0, 2, 5]
    assert_allclose(found.losses[0, -1], loss(params))
    assert_allclose(history.predictions[0, 2], model.apply(params, X_TEST))
    assert_allclose(history.kernel_drift[0, ::2], [0, norm(after - before) / norm(before)])
    assert_allclose(
        history.weight_movement["Dense_1"]["kernel"][0, 2], norm(last - first) / norm(first)
    )


def test_an_epoch_of_batches_visits_each_row_once():
    found = train(NET.finite(8, 2), Y, optax.sgd(0.0), 5, batch_size=2)
    epochs = found.losses.reshape(2, 3)
    assert_allclose(epochs.mean(1), ((found.predict(X) - Y) ** 2).mean() / 2)
    assert not np.allclose(*epochs)


def test_divergence_gives_the_rate_at_which_a_linear_model_turns_unstable():
    model = NET.finite(16, 2)
    with pytest.raises(nk.DivergenceError, match="up to a rate of") as caught:
        train(model, Y, optax.sgd(100.0), 50)
    rate = caught.value.max_learning_rate
    stable = train(model, Y, optax.sgd(0.99 * rate), 600, taylor_degree=1)
    assert stable.losses[0, -1] < 0.1 * stable.losses[0, 0]
    with pytest.raises(FloatingPointError):
        train(model, Y, optax.sgd(1.01 * rate), 600, taylor_degree=1)


def test_targets_that_are_no_probabilities_are_refused():
    for y, outputs in [(nk.data.one_hot(LABELS, 3), 3), (LABELS, 2), (LABELS, 1)]:
        with pytest.raises(ValueError, match="labels"):
            train(NET.finite(4, outputs), y, optax.sgd(1), 1, loss="cross_entropy")


def test_a_batch_norm_network_predicts_on_one_batch():
    model, x_test = (
        nk.Sequential(nk.Dense(), nk.BatchNorm(), nk.Dense()).finite(4, 2),
        normal(5, 33, 4),
    )
    found = train(model, Y, optax.sgd(0.1), 2, record=[2.0], x_test=x_test)
    assert_allclose(found.predict(x_test)[0], model.apply(member(found.params), x_test))
    assert found.history.kernel_drift is None


def test_flax_modules_with_lists_train_and_those_with_state_are_refused():
    found = train(nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)]), Y, optax.sgd(0.3), 30)
    assert found.losses[0, -1] < found.losses[0, 0] / 2
    with pytest.raises(ValueError, match="use_running_average"):
        train(nn.Sequential([nn.Dense(2), nn.BatchNorm(False)]), Y, optax.sgd(0.1), 1)


def in_function_space(ntk, cross, start, start_test, slope, optimizer, steps):
    """Optax on the outputs themselves, which move along Θ times the loss's slope."""
    outputs = start, start_test
    state = optimizer.init(outputs)
    for _ in range(steps):
        updates, state = optimizer.update(
            (ntk @ slope(outputs[0]), cross @ slope(outputs[0])), state
        )
        outputs = optax.apply_updates(outputs, updates)
    return outputs[1]


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.9, False), (0.7, True)])
def test_discrete_steps_are_those_of_optax(momentum, nesterov):
    options = {"momentum": momentum, "nesterov": nesterov}
    largest = nk.GradientDescent(NET, X, Y, learning_rate=1e-3, **options).max_learning_rate
    descent = nk.GradientDescent(NET, X, Y, learning_rate=0.9 * largest, **options)
    given = nk.NTK(NET)(X), nk.NTK(NET)(X_TEST, X), normal(3, 6, 2), normal(4, 3, 2)

    def by_optax(share, steps):
        optimizer = optax.sgd(share * largest, **options)
        return in_function_space(*given, lambda f: (f - Y) / Y.size, optimizer, steps)

    assert_allclose(descent.evolve(X_TEST, *given[2:], 37), by_optax(0.9, 37), rtol=1e-9)
    assert np.abs(by_optax(0.99, 200)).max() < 100 < np.abs(by_optax(1.02, 200)).max()
    converged = list(nk.GradientFlow(NET, X, Y).predict(X_TEST))
    for t in (10**9, np.inf):
        assert_allclose(list(descent.predict(X_TEST, t)), converged, rtol=1e-8)
    with pytest.raises(ValueError, match=f"below {largest:.4g}"):
        nk.GradientDescent(NET, X, Y, learning_rate=1.01 * largest, **options)


def test_small_steps_approach_the_flow():
    descent = nk.GradientDescent(NET, X, Y, learning_rate=1e-6, momentum=0.5)
    assert_allclose(descent.loss([0, 10**6]), nk.GradientFlow(NET, X, Y).loss([0, 2]), rtol=1e-4)


@pytest.mark.parametrize(("y", "outputs"), [(LABELS, 3), (LABELS % 2, 1)])
def test_wide_classifiers_follow_the_limit(y, outputs):
    net = mlp(1, nk.Erf)
    found = train(net.finite(50_000, outputs), y, optax.sgd(0.5, 0.8), 30, loss="cross_entropy")
    limit = nk.CrossEntropyDescent(net, X, y, outputs=outputs, learning_rate=0.5, momentum=0.8)
    starts = found.predict_initial(X)[0], found.predict_initial(X_TEST)[0]
    before, after = limit.evolve(X_TEST, *starts, [0, 30])
    assert_allclose(before, starts[1])
    assert_allclose(found.predict(X_TEST)[0], after, atol=0.02 * np.abs(after - before).max())
    samples = limit.sample(KEY, X_TEST, 2000, 0).reshape(2000, 3, -1)
    assert_allclose(samples.var((0, 2)), nk.NNGP(net).diag(X_TEST), rtol=0.15)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_mup_moves_every_layer_as_far_at_any_width(name):
    """The coordinate check of Yang et al. 2022, on each layer's pre-activations."""

    def movements(width):
        model = NET.finite(width, 2, parameterisation="mup", base_width=4)
        optimizer = optax.sgd(0.2) if name == "sgd" else model.adaptive(optax.adam(0.02), X)
        found = train(model, Y, optimizer, 3, members=4)
        start, end = (p["params"] for p in (found.initial_params, found.params))
        probe = nk.Sequential(*NET.flattened()[:3]).finite(
            width, None, parameterisation="mup", base_width=4
        )
        features = jax.vmap(lambda params: probe.apply({"params": params}, X))
        changes = [
            features(start | {layer: end[layer]}) - features(start)
            for layer in ("Dense_0", "Dense_1")
        ]
        return [jnp.std(c) for c in (*changes, found.predict(X) - found.predict_initial(X))]

    assert_allclose(movements(1024), movements(128), rtol=0.3)


def test_mup_at_its_base_width_is_the_usual_network():
    usual, maximal = NET.finite(8), NET.finite(8, parameterisation="mup", base_width=8)
    assert_allclose(*(model.init_with_output(KEY, X)[0] for model in (usual, maximal)))
