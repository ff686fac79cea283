"""`nk.compare` and its built-in methods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import nnkernels as nk
from tests.architectures import normal
from tests.comparisons import everyday

X = normal(0, 240, 3) * [1, 100, 0.01] + 5
Y = 1000 + 50 * (np.sin(X[:, 0]) + 0.1 * normal(1, 240))
NAMES = np.array(["low", "middle", "high"])[np.digitize(X[:, 0] + 0.2 * normal(2, 240), [4.5, 5.5])]
HALVES = [(range(160), range(160, 240))]


def test_scores_are_those_of_scikit_learn():
    folds = KFold(4)
    for y, model, scorings in (
        (Y, Ridge(30), {"error": "neg_root_mean_squared_error"}),
        (NAMES, LogisticRegression(), {"log_density": "neg_log_loss"}),
    ):
        found = nk.compare(pd.DataFrame(X), pd.Series(y), {"linear": model}, splits=folds)["linear"]
        for score, scoring in scorings.items():
            pipeline = make_pipeline(StandardScaler(), model)
            theirs = -cross_val_score(pipeline, X, y, cv=folds, scoring=scoring)
            assert_allclose(np.abs(found[score]), [theirs.mean(), theirs.std(ddof=1) / 2])


def test_a_method_of_ones_own_is_scored_in_the_targets_units():
    def guess(x, y, x_test, seed):
        assert_allclose([*x.mean(0), y.mean(), *x.std(0) - 1], 0, atol=1e-9)
        return np.zeros(len(x_test)), 1.0

    found = nk.compare(X, Y, {"guess": guess, "Bayes": BayesianRidge()}, splits=HALVES)
    expected = nk.metrics.log_density(Y[160:], np.full(80, Y[:160].mean()), Y[:160].var())
    assert_allclose(found["guess"]["log_density"].mean, expected)
    assert found["Bayes"]["log_density"].mean > expected and "One split" in str(found)


def test_odd_names_and_infinite_scores_are_shown(tmp_path):
    found = nk.compare(X, NAMES, {r"[red]$\tree$": DecisionTreeClassifier()})
    assert r"[red]$\tree$" in str(found) and "-inf" in str(found) and "nan" not in str(found)
    nk.plots.save(found.plot(), tmp_path / "plot.png")


@pytest.mark.parametrize("name", everyday(nk.methods.BY_NAME, ["retrieval"]))
@pytest.mark.parametrize("y", [Y, NAMES], ids=["regression", "classification"])
def test_a_method_learns_is_calibrated_and_ignores_other_test_rows(name, y):
    def checked(x, y, x_test, seed):
        others = np.vstack([x_test[:1], 3 * x_test[1:]])
        found, again = (nk.methods.BY_NAME[name](x, y, rows, seed) for rows in (x_test, others))
        first = np.s_[:, 0] if isinstance(found, tuple) else 0
        assert_allclose(np.array(found)[first], np.array(again)[first], atol=1e-5)
        return found

    found = nk.compare(X, y, {name: checked}, splits=HALVES)[name]
    error, density = (Y.std() / 2, -np.log(2 * Y.std())) if y is Y else (0.3, -0.7)
    assert found["error"].mean < error and found["log_density"].mean > density
    assert found["calibration_error"].mean < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": [(range(100), range(99, 120))]}, "row 99 for both"),
        ({"y": Y.astype(int)}, "set the task to regression"),
        ({"y": [None, *NAMES[1:]]}, "no label in row 0"),
        ({"x": pd.DataFrame(X).assign(town="Leeds")}, "town"),
        ({"y": X, "methods": {"mine": lambda x, y, z, seed: z[:, :1]}}, r"shape \(48, 3\)"),
        ({"y": Y[1:]}, "x has 240 rows"),
        ({"methods": ["forest"]}, "must be one of"),
        ({"methods": {"mine": nk.RBF()}}, "functools.partial"),
        ({"methods": {"mine": LogisticRegression()}}, "not for this task"),
        ({"methods": {"mine": lambda x, y, x_test, seed: np.nan * x_test[:, 0]}}, "'mine'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nk.compare(**{"x": X, "y": Y, "methods": ["retrieval"]} | options)


def test_a_failure_keeps_what_was_finished():
    with pytest.raises(ZeroDivisionError) as caught:
        nk.compare(X, Y, {"ridge": Ridge(), "broken": lambda *_: 1 / 0})
    assert caught.value.comparison.scores.keys() == {"ridge"}


def test_an_overconfident_ensemble_still_beats_chance():
    """With noisy labels, a few held-out rows can prefer the untrained start."""
    x = normal(0, 400, 8)
    y = (x[:, 0] + 0.8 * normal(1, 400) > 0).astype(int)
    chances = nk.methods.ensemble(x[:100], y[:100], x[100:], 3, members=1, width=128)
    assert np.mean(chances.argmax(1) == y[100:]) > 0.65
