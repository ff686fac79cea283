"""Nearest neighbours, and the weights of a GP's training rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import nnkernels as nk
from tests.architectures import normal
from tests.comparisons import everyday

X, Y, QUERIES = normal(0, 60, 2), normal(1, 60, 2), normal(2, 7, 2)
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])
SOLVERS = {
    "Cholesky": nk.Cholesky(),
    "CG": nk.ConjugateGradients(rank=8),
    "VFE": nk.VFE(X[:12]),
    "FITC": nk.FITC(X[:12]),
    "small KISS": nk.KISS(10),
    "large KISS": nk.KISS(70),
}


def test_a_grown_store_matches_scikit_learn_far_from_the_origin(tmp_path):
    options = {"n_neighbors": 5, "weights": lambda distances: np.exp(-(distances**2) / 0.7)}
    means = KNeighborsRegressor(**options).fit(X, Y).predict(QUERIES)
    votes = KNeighborsClassifier(**options).fit(X, LABELS).predict_proba(QUERIES)
    for targets, classes, expected in ((Y, None, means), (LABELS, 3, votes)):
        store = nk.Datastore(
            X[:2] + 1e7, targets[:2], classes=classes, neighbours=5, temperature=0.7
        )
        assert store.top_rows(QUERIES).rows.shape == (7, 2)
        nk.save(store.add(X[2:30] + 1e7, targets[2:30]), tmp_path / "store")
        store = nk.load(tmp_path / "store").add(X[30:] + 1e7, targets[30:])
        assert_allclose(store.predict(QUERIES + 1e7), expected, atol=1e-7)
    assert_allclose(store.blend(QUERIES + 1e7, np.full((7, 3), 1 / 3)), votes / 4 + 0.25, atol=1e-7)


def test_default_weights_have_no_units_and_survive_copies():
    first, second = (nk.Datastore(s * X, Y).predict(s * QUERIES) for s in (1, 1e-5))
    assert_allclose(first, second)
    assert_allclose(nk.Datastore(np.ones(4), np.arange(4.0)).predict([1, 9]), 1.5)


def test_tuning_trusts_whichever_is_better():
    held = normal(3, 200, 2)
    labels = np.digitize(held[:, 0], [-0.5, 0.5])
    store = nk.Datastore(X, LABELS, classes=3)
    assert store.tune(held, labels, np.eye(3)[labels]).share < 0.01
    assert store.tune(held, labels, np.full((200, 3), 1 / 3)).share > 0.9
    noise = nk.Datastore(X, Y[:, 0]).tune(held, normal(4, 200))
    assert noise.temperature > 20 * nk.Datastore(X, X[:, 0]).tune(held, held[:, 0]).temperature


def test_bad_rows_leave_the_store_as_it_was():
    store = nk.Datastore(X, LABELS, classes=3)
    for embeddings, targets, message in (
        (X[:, :1], LABELS, "has 2 features"),
        (X, LABELS[1:], r"shape \(60,\)"),
        (X, LABELS + 1, "below 3"),
        (np.nan * X, LABELS, "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            store.add(embeddings, targets)
    assert len(store) == 60
    with pytest.raises(ValueError, match="sum to 1"):
        store.blend(QUERIES, np.ones((7, 3)))
    with pytest.raises(ValueError, match="give classes="):
        nk.Datastore(X, LABELS)


def test_a_gps_weights_are_those_of_kernel_ridge():
    expected = KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(X, np.eye(60)).predict(QUERIES)
    rows, weights = nk.GP(nk.RBF(), 0.1).condition(X, Y).top_rows(QUERIES, 4)
    assert_array_equal(rows, np.argsort(-abs(expected))[:, :4])
    assert_allclose(weights, np.take_along_axis(expected, np.asarray(rows), 1))


@pytest.mark.parametrize("solver", everyday(SOLVERS, ["Cholesky", "FITC"]))
def test_the_weights_give_the_mean(solver):
    gp = nk.GP(nk.RBF(), np.linspace(0.05, 0.3, 60), mean=2, solver=SOLVERS[solver])
    posterior, queries = gp.condition(X, Y), np.vstack([QUERIES, [[4.5, 0]]])
    assert_allclose(2 + posterior.weights(queries) @ (Y - 2), posterior.mean(queries), atol=1e-5)


@pytest.mark.exhaustive
def test_a_classifiers_weights_are_how_its_logit_follows_a_rows_pull():
    """At the optimum, logit = Σ weight x (a row's own logit + its slope / its curvature)."""
    labels = (X[:, 0] > 0).astype(int)
    posterior = nk.Classifier(nk.RBF(1, 4.0)).condition(X, labels)
    mean, var = map(np.asarray, posterior.predict(X))
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)
    p = 1 / (1 + np.exp(-(mean[:, None] + np.sqrt(var)[:, None] * nodes)))
    pulls = mean + ((labels[:, None] - p) @ masses) / ((p * (1 - p)) @ masses)
    assert_allclose(posterior.weights(QUERIES) @ pulls, posterior.mean(QUERIES), atol=0.01)
