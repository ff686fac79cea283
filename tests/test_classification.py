"""The variational classifier, the estimators and the metrics."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import nnkernels as nk
from nnkernels.gp import classification
from tests.architectures import normal
from tests.comparisons import everyday


@pytest.mark.parametrize("kept_bytes", everyday([2**31, 0], [0]))
def test_the_posterior_maximises_the_bound(kept_bytes, monkeypatch):
    """Against a direct search over all means and covariances, with Gauss-Hermite quadrature."""
    monkeypatch.setattr(classification, "KEPT_BYTES", kept_bytes)
    x, labels, kernel = normal(0, 4, 1), np.array([0, 1, 1, 0]), nk.RBF(0.3, 4.0)
    prior, (nodes, weights) = np.asarray(kernel(x)), special.roots_hermitenorm(60)

    def moments(flat):
        return flat[:4], flat[4:].reshape(4, 4) @ flat[4:].reshape(4, 4).T

    def loss(flat):
        mean, cov = moments(flat)
        logits = (2 * labels - 1) * (mean + np.outer(nodes, cov.diagonal() ** 0.5))
        ratio = np.linalg.solve(prior, cov)
        divergence = (
            ratio.trace() + mean @ np.linalg.solve(prior, mean) - 4 - np.linalg.slogdet(ratio)[1]
        )
        return divergence / 2 - (weights @ special.log_expit(logits)).sum() / weights.sum()

    best = optimize.minimize(loss, np.append(np.zeros(4), np.linalg.cholesky(prior)))
    posterior = nk.Classifier(kernel).condition(x, labels)
    assert_allclose(posterior.log_marginal_likelihood(), -best.fun, atol=1e-5)
    for ours, theirs in zip((posterior.mean(x), posterior.cov(x)), moments(best.x), strict=True):
        assert_allclose(ours, theirs, atol=5e-3)


@pytest.mark.parametrize("classes", everyday([2, 3], [3]))
def test_probabilities_are_near_the_true_ones(classes):
    x = normal(0, 3400, 2)
    truth = special.softmax(2 * np.c_[np.sin(2 * x[:, 0]), x[:, 1], -x[:, 1]][:, :classes], 1)
    labels = np.random.default_rng(100).multinomial(1, truth).argmax(1)
    model = nk.Classifier(nk.RBF(), solver=nk.SVI(32)).fit(x[:400], labels[:400])
    posterior = model.condition(x[:400], labels[:400])
    found, labels, truth = posterior.probabilities(x[400:]), labels[400:], truth[400:]
    assert (
        model.fit_result.converged and (posterior.labels(x[400:]) == found.argmax(1)).mean() > 0.99
    )
    assert nk.metrics.log_density(labels, found) > nk.metrics.log_density(labels, truth) - 0.06
    assert nk.metrics.calibration_error(labels, found) < 0.04


@pytest.mark.exhaustive
def test_ten_classes_are_calibrated():
    x, labels = load_digits(return_X_y=True)
    x, labels = (a[np.random.default_rng(0).permutation(len(x))] for a in (x / 16, labels))
    ours, theirs = (
        model.fit(x[:400], labels[:400]).predict_proba(x[400:])
        for model in (nk.GPClassifier(standardise=False), LogisticRegression(max_iter=999))
    )
    assert log_loss(labels[400:], ours) < log_loss(labels[400:], theirs)
    assert nk.metrics.calibration_error(labels[400:], ours) < 0.02


@pytest.mark.parametrize("labels", [[0, 1.5], [-1, 1], ["a", "b"]])
def test_bad_labels(labels):
    with pytest.raises(ValueError, match="must be whole numbers from 0"):
        nk.Classifier(nk.RBF()).condition([0.0, 1.0], labels)


ESTIMATORS = {
    "untuned": nk.GPRegressor(tune=False),
    "regressor": nk.GPRegressor(),
    "classifier": nk.GPClassifier(),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", everyday(ESTIMATORS, ["untuned"]))
def test_scikit_learns_checks(name):
    check_estimator(ESTIMATORS[name])


def test_frames_pipelines_and_grid_searches():
    x = pd.DataFrame(normal(0, 60, 3) * [1e-4, 1e5, 0] + [0, 1e9, 7], columns=list("abc"))
    y = 500 + 100 * np.sin(2e4 * x["a"]) + 5 * normal(1, 60)
    pipeline = make_pipeline(nk.GPRegressor(per_feature=True, restarts=0))
    kernels = {"gpregressor__kernel": [nk.Constant(), nk.Matern(2.5)]}
    search = GridSearchCV(pipeline, kernels, cv=3).fit(x[:48], y[:48])
    mean, std = search.best_estimator_.predict(x[48:], return_std=True)
    assert search.best_index_ == 1 and nk.metrics.rmse(y[48:], mean) < 10
    assert 3 < np.median(std) < 9
    with pytest.raises(ValueError, match="same order"):
        search.predict(x[["b", "a", "c"]])


def test_metrics():
    y, labels = normal(0, 20_000), np.array([0, 1, 1, 0])
    mean, p = 0 * y, np.array([[0.95, 0.05], [0.95, 0.05], [0.25, 0.75], [0.75, 0.25]])
    assert nk.metrics.rmse([3, 4], [0, 0]) == pytest.approx(12.5**0.5)
    assert nk.metrics.log_density(y, mean, 4.0) == pytest.approx(stats.norm(0, 2).logpdf(y).mean())
    assert nk.metrics.coverage(y, mean, 0.25) == pytest.approx(
        2 * stats.norm.cdf(0.98) - 1, abs=0.01
    )
    assert (
        nk.metrics.calibration_error(y, mean, 1.0)
        < 0.01
        < nk.metrics.calibration_error(y, mean, 1.2)
    )
    assert nk.metrics.log_density(labels, p) == pytest.approx(-log_loss(labels, p))
    assert nk.metrics.calibration_error(labels, p) == pytest.approx((0.45 + 0.25) / 2)
    with pytest.raises(ValueError, match=r"shape \(20000,\), but the mean has shape \(20000, 1\)"):
        nk.metrics.rmse(y, mean[:, None])
    with pytest.raises(ValueError, match="pass the variance too"):
        nk.metrics.log_density(y, mean)
