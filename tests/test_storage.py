"""Saving and loading. `python -m tests.test_storage` adds a file for new classes or versions."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nnkernels as nk
from nnkernels.storage import files
from tests.architectures import RELU1, normal

STORED = Path(__file__).parent / "stored"
X, Y = normal(0, 12, 2), normal(1, 12)


class Bump(nk.Kernel):
    variance: float

    def __call__(self, x1, x2=None):
        return self.variance * nk.RBF()(x1, x2)

    def diag(self, x):
        return self.variance * nk.RBF().diag(x)


class Double(nn.Module):
    times: int = 2

    def __call__(self, x):
        return self.times * x


def line(params, x):
    return x @ params["w"]


def decay(distance):
    return np.exp(-distance)


CUSTOM = {"bump": Bump, "line": line, "decay": decay, "double": Double}


def everything():
    """One of each class that a file can hold. Released files must go on equalling this."""
    dense, window = nk.Dense(w_std=1.3, b_std=0.2), (3, 3)
    plain = """Abs Aggregate Attention BatchNorm Cos Elu Erf Exp ExpNormalized Flatten GRU Gabor
        Gaussian Gelu GlobalAvgPool GlobalSumPool Identity LayerNorm Rbf Relu Sigmoid SigmoidLike
        Sign Silu Sin Softplus Tanh Cholesky ConjugateGradients FITC KISS SVI VFE ConstantMean
        LinearMean Constant Linear Periodic RBF RationalQuadratic"""
    windowed = "AvgPool Conv ConvLocal ConvTranspose MaxPool SumPool ImageResize"
    nested = "AcrossExamples Concat Frozen Product Residual Sequential Sum NNGP NTK"
    numbered = "Embed Hermite LeakyRelu Monomial RectifiedMonomial Scale Matern"
    options = {"width": 4, "draws": 2, "key": jax.random.key(3)}
    modules = nk.MLP([3, 2]), RELU1.finite(4), nn.Sequential([nn.Dense(2), nn.relu, Double(3)])
    processes = nk.ConditionalProcess, nk.LatentProcess, nk.AttentiveProcess, nk.TransformerProcess
    return [
        *(getattr(nk, name)() for name in plain.split()),
        *(getattr(nk, name)(window) for name in windowed.split()),
        *(getattr(nk, name)(dense) for name in nested.split()),
        *(getattr(nk, name)(2) for name in numbered.split()),
        *(dense, nk.RNN(nk.Erf()), nk.FunctionKernel(line)),
        *(nk.ABRelu(0.1, 2), nk.Activation(jnp.tanh), nk.Dropout(0.5), nk.DualActivation(line)),
        *(nk.Bidirectional(nk.RNN(nk.Erf())), nk.Contract("i,ij->j", np.eye(2))),
        *(nk.LearningRate(2, dense), nk.Repeat(2, dense), nk.Polynomial([1, 2])),
        *(nk.PositionalEmbedding(decay=decay), nk.Slice(np.s_[1::2, [0, 1]])),
        *(nk.EmpiricalNTK(line, {"w": np.ones(2)}), nk.EmpiricalNNGP(line, {"w": np.ones(2)})),
        *(nk.MonteCarloNNGP(RELU1, **options), nk.MonteCarloNTK(RELU1, **options)),
        nk.FunctionKernel(line) * nk.NTK(RELU1, dtype=jnp.float32) + 2 * Bump(3.0).on(1),
        *(nk.InputScaled(nk.RBF(), [1, 2]), nk.SpectralMixture([1], [2], [3])),
        nk.Paciorek.from_data(nk.RBF(), [0.0, 2.0], 1),
        nk.GP(nk.RBF(), [1, 2], mean=decay, solver=nk.VFE(X), fit_result=nk.FitResult.of(1, 0, 2)),
        *(
            nk.Classifier(nk.RBF(), 3),
            nk.Masked(X[..., None], X > 0),
            nk.Graphs(X[None], np.eye(12)[None]),
        ),
        *(nk.DeepKernel(module, {"params": {"w": X}}, nk.RBF()) for module in modules),
        *(nk.NeuralProcess(kind(width=8), {"w": X}, (0, 1), (2, 3), 0.1, 49) for kind in processes),
    ]


def assert_same(loaded, original):
    for new, old in zip(loaded, original, strict=True):
        assert jax.tree.structure(new) == jax.tree.structure(old)
        for pair in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
            assert np.equal(*map(_numbers, pair)).all()


def _numbers(leaf):
    return jax.random.key_data(leaf) if "key" in str(getattr(leaf, "dtype", "")) else leaf


def test_every_class_comes_back(tmp_path):
    nk.save(models := everything(), tmp_path / "all", custom=CUSTOM)
    assert_same(nk.load(tmp_path / "all", custom=CUSTOM), models)
    public = (getattr(nk, name) for name in nk.__all__)
    kinds = (nk.Layer, nk.Kernel, nk.Mean, nk.Solver)
    wanted = {kind for kind in public if isinstance(kind, type) and issubclass(kind, kinds)}
    assert wanted - set(map(type, models)) == {*kinds, nk.ActivationLayer, nk.Exact}
    # Exact is newer than the released files, and test_scale.py saves it.


@pytest.mark.parametrize("path", sorted(STORED.glob("*.npz")), ids=lambda path: path.stem)
def test_files_of_every_release_open(path):
    stored = nk.load(path, custom=CUSTOM)
    if "store" in stored:
        assert_array_equal(stored["store"].predict(X), Y)
    assert_same(stored["models"], everything()[: len(stored["models"])])
    np.testing.assert_allclose(
        stored["estimator"].predict(pd.DataFrame(X, columns=["a", "b"])), stored["predictions"]
    )


def test_a_posterior_predicts_the_same(tmp_path):
    nk.save(posterior := nk.GP(nk.NTK(RELU1), 0.1, mean=1).condition(X, Y), tmp_path / "gp")
    assert_array_equal([*nk.load(tmp_path / "gp").predict(X + 1)], [*posterior.predict(X + 1)])


def test_code_is_refused_and_the_old_file_stays(tmp_path):
    nk.save(nk.RBF(2.0), path := tmp_path / "kernel")
    with pytest.raises(TypeError, match=r"cannot hold line.*custom="):
        nk.save(nk.FunctionKernel(line), path)
    assert nk.load(path) == nk.RBF(2.0) and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match=r"custom=\{'decay'"):
        nk.load(STORED / "version1.npz", custom={"line": line})


def test_bad_files(tmp_path):
    def written(version, model):
        text = json.dumps({"format": "nnkernels", "version": version, "model": model})
        np.savez(tmp_path / "file.npz", description=np.frombuffer(text.encode(), np.uint8))
        return tmp_path / "file.npz"

    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        nk.load(written(99, None))
    with pytest.raises(ValueError, match="'save', which this nnkernels does not know"):
        nk.load(written(1, {"object": {"tuple": ["save", None]}}))
    (cut := tmp_path / "cut").write_bytes((STORED / "version1.npz").read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        nk.load(cut)


if __name__ == "__main__":
    frame = pd.DataFrame(X, columns=["a", "b"])
    estimator = nk.GPRegressor(tune=False).fit(frame, Y)
    stored = {
        "models": everything(),
        "estimator": estimator,
        "predictions": estimator.predict(frame),
        "store": nk.Datastore(X, Y, neighbours=1),
    }
    name = f"version{files.VERSION}-{len(stored['models'])}-models.npz"
    nk.save(stored, STORED / name, custom=CUSTOM)
