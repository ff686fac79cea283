"""Stored matrices, and exact inference from tiles."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import nnkernels as nk
from nnkernels.gp import cholesky
from nnkernels.scale import computed
from tests.architectures import mlp, normal

X, X_TEST, Y = normal(0, 45, 3), normal(1, 7, 3), normal(2, 45, 2)
KERNEL = nk.NTK(mlp(2))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "K.zarr"


@pytest.fixture
def computed_tiles(monkeypatch):
    seen, compute = [], computed._on_tile
    monkeypatch.setattr(computed, "_on_tile", lambda *a: seen.append(a) or compute(*a))
    return seen


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("x2", [None, X_TEST], ids=["symmetric", "two sets"])
def test_it_reads_back_as_the_kernel(x2, out):
    stored, whole = nk.gram(KERNEL, X, x2, out=out, tile=16), np.asarray(KERNEL(X, x2))
    assert_allclose(stored, whole, rtol=1e-13)
    for key in (np.s_[3], np.s_[-1, 2], np.s_[14:35, 5:], np.s_[33:, :6], np.s_[9:2]):
        assert_allclose(nk.StoredMatrix(out)[key], whole[key], rtol=1e-13, strict=True)
    v = Y[: whole.shape[1]]
    assert_allclose(stored @ v, whole @ v, rtol=1e-11)
    assert_allclose(stored @ v[:, 0], whole @ v[:, 0], rtol=1e-11)


def test_plain_zarr_reads_one_triangle(out):
    stored, plain = nk.gram(KERNEL, X, out=out, tile=16), zarr.open_array(out, mode="r")[:]
    assert_array_equal(np.triu(plain), np.triu(stored))
    assert np.isnan(plain[16:, :16]).all()
    assert len([*out.glob("c/*/*")]) == 6


@pytest.mark.parametrize("damage", ["missing", "flipped", "cut", "empty"])
def test_only_a_bad_tile_is_computed_again(damage, out, computed_tiles):
    before = nk.gram(KERNEL, X, out=out, tile=16)[:]
    file = out / "c" / "1" / "2"
    data = file.read_bytes()
    file.write_bytes(
        {"flipped": bytes([data[0] ^ 1]) + data[1:], "cut": data[:99]}.get(damage, b"")
    )
    if damage == "missing":
        file.unlink()
    with pytest.raises(nk.IncompleteMatrix, match="again"):
        nk.StoredMatrix(out)[:]
    computed_tiles.clear()
    assert_array_equal(nk.gram(KERNEL, X, out=out), before)
    assert len(computed_tiles) == 1


def test_added_rows_reuse_the_whole_tiles(out, computed_tiles):
    nk.gram(KERNEL, X[:35], out=out, tile=16)
    computed_tiles.clear()
    assert_allclose(nk.gram(KERNEL, X, out=out), KERNEL(X), rtol=1e-13)
    assert len(computed_tiles) == 3


def test_a_growth_that_fails_loses_nothing(out, monkeypatch):
    before = nk.gram(KERNEL, X[:35], out=out, tile=16)[:]
    files = contents(out)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        with pytest.raises(OSError, match="GB free"):
            nk.gram(KERNEL, np.r_[X, X], out=out)
    assert contents(out) == files
    monkeypatch.setattr(computed, "_on_tile", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nk.gram(KERNEL, np.r_[X, X], out=out)
    assert_array_equal(nk.gram(KERNEL, X[:35], out=out), before)


def test_an_open_matrix_notices_its_replacement(out):
    old = nk.gram(KERNEL, X, out=out)
    shutil.rmtree(out)
    nk.gram(3 * KERNEL, X, out=out)
    with pytest.raises(ValueError, match="replaced"):
        old[:]


def test_a_network_behind_a_deep_kernel(out):
    module, images = nk.MLP([2]), normal(0, 9, 2, 2, 1)
    base = nk.NNGP(nk.Sequential(nk.Dense(), nk.Relu()))
    kernel = nk.DeepKernel(module, module.init(jax.random.key(0), images), base)
    assert_allclose(nk.gram(kernel, images, out=out), kernel(images))


def test_the_same_inputs_and_precision_in_other_words(out, computed_tiles):
    x = X.astype(np.float32)
    nk.gram(KERNEL, x, out=out)
    nk.gram(nk.NTK(mlp(2), dtype="float64"), np.asfortranarray(x, float), out=out)
    assert len(computed_tiles) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((nk.NNGP(mlp(2)), X), "another kernel"),
        ((nk.NTK(mlp(2, w_std=1.41)), X), "another kernel"),
        ((nk.NTK(mlp(2), dtype="float32"), X), "float64 and not float32"),
        ((KERNEL, np.r_[X[:-1], X[:1]]), "other inputs"),
        ((KERNEL, X[:20]), "45 rows"),
        ((KERNEL, X, X), "with itself"),
    ],
)
def test_another_matrix_is_refused_and_nothing_changes(arguments, cause, out):
    nk.gram(KERNEL, X, out=out, tile=16)
    before = contents(out)
    with pytest.raises(FileExistsError, match=cause):
        nk.gram(*arguments, out=out)
    assert contents(out) == before


def test_a_change_in_own_code_is_noticed(out):
    def kernel(power):
        return nk.FunctionKernel(lambda a, b: (a @ b.T) ** power)

    assert_array_equal(nk.gram(kernel(2), X, out=out), nk.gram(kernel(2), X, out=out))
    with pytest.raises(FileExistsError, match="code has changed"):
        nk.gram(kernel(3), X, out=out)


def test_what_is_not_ours_is_left_alone(out, tmp_path):
    zarr.create_array(out, data=np.eye(2))
    before = contents(tmp_path)
    for path in (out, tmp_path, out / "zarr.json"):
        with pytest.raises(ValueError, match="not a matrix that nnkernels"):
            nk.gram(KERNEL, X, out=path)
    assert contents(tmp_path) == before


def test_a_matrix_of_format_version_1_opens_and_grows(out):
    shutil.copytree(Path(__file__).parent / "stored" / "matrix-version1.zarr", out)
    assert_allclose(nk.StoredMatrix(out), KERNEL(X[:10]), rtol=1e-12)
    assert_allclose(nk.gram(KERNEL, X[:20], out=out), KERNEL(X[:20]), rtol=1e-12)


def test_a_later_format_is_refused(out):
    nk.gram(KERNEL, X, out=out)
    metadata = json.loads((out / "zarr.json").read_bytes())
    metadata["attributes"]["version"] = 2
    (out / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="Upgrade"):
        nk.StoredMatrix(out)


@pytest.mark.parametrize(
    ("stored", "memory", "method"),
    [
        (False, 30_000, "Cholesky on one triangle"),
        (True, None, "Cholesky on one triangle"),
        (False, 1000, "conjugate gradients over recomputed tiles"),
        (True, 1000, "conjugate gradients over stored tiles"),
    ],
)
def test_every_method_matches_scikit_learn(stored, memory, method, out, monkeypatch):
    monkeypatch.setattr(cholesky, "BLOCK", 16)
    monkeypatch.setattr(computed, "SHORTEST_SIDE", 8)
    solver = nk.Exact(store=out / "train" if stored else None, memory=memory)
    noise = np.linspace(0.01, 0.1, len(X))
    posterior = nk.GP(nk.RBF(), noise, solver=solver).condition(X, Y)
    theirs = GaussianProcessRegressor(RBF(), alpha=noise, optimizer=None).fit(X, Y)
    mean, std = theirs.predict(X_TEST, return_std=True)
    assert_allclose([*posterior.predict(X_TEST)], [mean, std**2], atol=1e-7)
    assert_allclose(posterior.mean(X_TEST, store=out / "test"), mean, atol=1e-7)
    assert_allclose(posterior.log_marginal_likelihood(), theirs.log_marginal_likelihood(), 1e-6)
    assert posterior.report().method == method
    assert posterior.report().residual < 1e-8


def test_one_triangle_serves_all_of_the_posterior(out, monkeypatch):
    monkeypatch.setattr(cholesky, "BLOCK", 16)
    monkeypatch.setattr(computed, "SHORTEST_SIDE", 8)

    def results(solver):
        posterior = nk.GP(nk.RBF(), 0.1, mean=1.0, solver=solver).condition(X, Y)
        slopes = jax.jit(jax.grad(lambda x: posterior.predict(x).var.sum()))(X_TEST)
        return *posterior.leave_one_out(), posterior.weights(X_TEST), slopes

    for ours, theirs in zip(results(nk.Exact(store=out)), results(nk.Cholesky()), strict=True):
        assert_allclose(ours, theirs, atol=1e-10)


def test_repeated_rows_without_noise(out, computed_tiles):
    x, y = np.r_[X, X[:2]], np.r_[Y, Y[:2]]
    posterior = nk.GP(KERNEL, 0, solver=nk.Exact(store=out)).condition(x, y)
    assert_allclose(posterior.mean(X), Y, atol=1e-5)
    assert len(computed_tiles) == 1


def test_the_residual_shows_a_loose_solve():
    gp = nk.GP(nk.RBF(), 0.01, solver=nk.ConjugateGradients(0.1, rank=2))
    posterior = gp.condition(X, Y)
    miss = (nk.RBF()(X) + 0.01 * np.eye(len(X))) @ posterior.solution.weights - Y
    assert_allclose(posterior.report().residual, np.linalg.norm(miss) / np.linalg.norm(Y))


def test_a_saved_model_names_no_folder_and_no_cluster(out, tmp_path):
    gp = nk.GP(KERNEL, 0.1, solver=nk.Exact(store=out, client="tcp://127.0.0.1:1"))
    nk.save(gp, tmp_path / "gp.npz")
    assert nk.load(tmp_path / "gp.npz").solver == nk.Exact()
