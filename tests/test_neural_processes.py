"""Neural processes and their tasks."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnkernels as nk
from nnkernels.baselines.processes import process as predicting
from tests.architectures import RELU1, normal
from tests.comparisons import everyday

KEY = jax.random.key(0)
TASKS = nk.PriorTasks(nk.RBF(1.0), 0.05**2, points=16)
MODULES = {
    "conditional": nk.ConditionalProcess(32),
    "latent": nk.LatentProcess(32),
    "attentive": nk.AttentiveProcess(32, 2),
    "transformer": nk.TransformerProcess(16, 2, 1),
}
X, Y, X_TEST = normal(0, 11), normal(1, 11), normal(2, 300)


@pytest.fixture(scope="module", params=everyday(MODULES, ["conditional"]))
def process(request):
    return nk.train_neural_process(MODULES[request.param], TASKS, key=KEY, steps=2000)


def test_it_learns_from_its_context_but_stays_under_the_gp(process):
    key, prior = jax.random.key(1), -np.log(2 * np.pi * np.e) / 2
    ours = process.log_density(TASKS, key, 320).mean()
    assert prior + 0.7 < ours < TASKS.exact_log_density(key, 320).mean()


def test_order_padding_and_other_targets_change_nothing(process):
    whole, order = process.predict(X, Y, X_TEST), np.random.default_rng(0).permutation(len(X))
    assert_allclose([*process.predict(X[order], Y[order], X_TEST)], [*whole], atol=1e-12)
    wider = nk.NeuralProcess(**vars(process) | {"capacity": 40})
    assert_allclose([*wider.predict(X, Y, X_TEST[-2:])], np.array([*whole])[:, -2:], atol=1e-12)


def test_context_sizes_share_one_compilation(process):
    process.predict(X, Y, X_TEST)
    before = predicting._predict._cache_size()
    for size in (1, 4, 10):
        process.predict(X[:size], Y[:size], X_TEST[:size])
    assert predicting._predict._cache_size() == before


def test_the_density_integrates_to_the_moments(process):
    grid = np.linspace(-12, 12, 4001)
    prediction = process.predict(X, Y, np.full(len(grid), 0.3))
    weights = np.exp(prediction.log_density(grid)) * (grid[1] - grid[0])
    mean, var = np.array([*prediction])[:, 0]
    assert_allclose([weights @ grid**p for p in (0, 1, 2)], [1, mean, var + mean**2], atol=1e-6)


def test_it_is_saved_and_checks_its_input(process, tmp_path):
    nk.save(process, tmp_path / "process")
    loaded = nk.load(tmp_path / "process")
    assert_array_equal([*loaded.predict(X, Y, X)], [*process.predict(X, Y, X)])
    with pytest.raises(ValueError, match="trained on 1 features"):
        process.predict(np.c_[X, X], Y, np.c_[X, X])


def test_the_ceiling_is_the_gps_own_score():
    gp, batch = (
        nk.GP(TASKS.kernel, TASKS.noise_var),
        jax.device_get(jax.jit(lambda: TASKS(KEY, 3))()),
    )
    expected = [
        nk.metrics.log_density(y[t], *gp.condition(x[c], y[c]).predict(x[t], noise=True))
        for x, y, c, t in zip(*batch, strict=True)
    ]
    assert_allclose(TASKS.exact_log_density(KEY, 3), expected, rtol=1e-8)


def test_tasks_from_an_nngp_have_its_covariance():
    kernel = nk.NNGP(RELU1)
    tasks = nk.PriorTasks(kernel, 0.01, low=[-1, 0], high=1, points=8)
    x, y, context, target = jax.device_get(jax.jit(lambda: tasks(KEY, 2000))())
    roots = np.linalg.cholesky(jax.vmap(kernel)(x) + 0.01 * np.eye(8))
    assert_allclose(np.cov(np.linalg.solve(roots, y)[..., 0].T), np.eye(8), atol=0.12)
    assert set(context.sum(1)) == {3, 4, 5} == set(target.sum(1)) and not (context & target).any()


def test_a_task_of_rows_has_none_twice():
    rows = np.arange(30.0)
    batch = jax.device_get(jax.jit(lambda: nk.DataTasks(rows, -rows, points=20)(KEY, 600))())
    assert_array_equal(batch.x, -batch.y)
    assert (np.diff(np.sort(batch.x, 1), axis=1) > 0).all()
    assert_allclose(np.bincount(batch.x.astype(int).ravel()) / 600, 2 / 3, atol=0.08)


class Lines(nk.Tasks):
    kind: str = "line"
    features: int = 1

    def function(self, key):
        slope = jax.random.uniform(jax.random.split(key)[1], (self.features,))
        x = jax.numpy.linspace(1, 2, self.points)
        return x, slope * x


def test_ones_own_tasks_are_shuffled_and_independent_of_their_masks():
    x, y, context, _ = jax.device_get(Lines(12, 2)(KEY, 1000))
    assert abs(np.corrcoef((y / x)[:, 0, 0], context.sum(1))[0, 1]) < 0.1
    assert_allclose(x[context].mean(), 1.5, atol=0.02)


@pytest.mark.exhaustive
def test_scores_are_checked_and_belong_to_a_checkpoint(tmp_path):
    def train(score):
        options = {"key": KEY, "steps": 50, "score": score, "checkpoint": tmp_path / "run"}
        return nk.train_neural_process(MODULES["conditional"], Lines(12, 2), **options)

    for bad in (None, np.nan, np.ones(3)):
        with pytest.raises(ValueError, match="The score must be a finite number"):
            train(lambda _, bad=bad: bad)
    train(lambda _: 1.0)
    with pytest.raises(ValueError, match="another model"):
        train(lambda _: -1.0)
