"""The command line."""

import csv
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor

import nnkernels as nk
from nnkernels.cli.main import Method
from tests.architectures import normal

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def save(name, header, *columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *zip(*columns, strict=True)])


def test_predicting_a_quantity(command, capsys):
    x = np.linspace(0, 3, 40)
    save("train.csv", "x constant y", x, 0 * x + 7, 1000 + 50 * np.sin(x) + normal(0, 40))
    save("test.csv", "constant x", [7, 2027], [2.0, 1.0])
    assert command("predict train.csv test.csv --target y --out out.csv --kernel rbf") == 0
    assert "40 rows to train on and 2 to predict; features: 2 numeric" in capsys.readouterr().out
    found = np.genfromtxt("out.csv", delimiter=",", names=True)
    assert_allclose(found["mean"], 1000 + 50 * np.sin([2, 1]), atol=1.5)
    assert_allclose(found["std"], 1, atol=0.4)


@pytest.mark.exhaustive
def test_a_column_that_is_constant_in_the_tuned_rows(monkeypatch):
    monkeypatch.setattr(nk.methods, "FITTED_ROWS", 30)
    x = np.c_[normal(0, 40), np.zeros(40)]
    x[np.random.default_rng(0).permutation(40)[-1], 1] = 1
    mean, var = nk.methods.nngp(x, 2 * x[:, 0] + 0.1 * normal(1, 40), np.array([[0.5, -1]]), 0)
    assert abs(mean[0] - 1) < 0.2 and var[0] < 0.1


def test_a_large_table_gets_inducing_points(command, capsys, monkeypatch):
    monkeypatch.setattr(nk.methods, "EXACT_ROWS", 30)
    monkeypatch.setattr(nk.methods, "INDUCING", 20)
    x = np.linspace(0, 3, 40)
    save("train.csv", "x y", x, np.sin(x) + 0.01 * normal(0, 40))
    assert command("predict train.csv train.csv --target y --out out.csv --kernel rbf") == 0
    assert "Solver: VFE with 20 inducing" in capsys.readouterr().out
    assert_allclose(
        np.genfromtxt("out.csv", delimiter=",", names=True)["mean"], np.sin(x), atol=0.03
    )


def test_predicting_labels_that_stay_text(command):
    x = np.linspace(-1, 1, 40)
    save("train.csv", "x y", x, np.where(x > 0, "=SUM(A:A)", "low, or so"))
    save("test.csv", "x Name", [0.7, -0.7], ["007", "=A1"])
    assert (
        command("predict train.csv test.csv --target y --out out.csv --kernel rbf --id name") == 0
    )
    header, (first, *high), (second, *low) = csv.reader(Path("out.csv").read_text().splitlines())
    assert (first, second) == ("007", "'=A1")
    assert header == ["Name", "label", "p(=SUM(A:A))", "p(low, or so)"]
    assert (high[0], low[0]) == ("'=SUM(A:A)", "low, or so")
    assert min(float(high[1]), float(low[2])) > 0.8


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--target price --out ./test.csv", "is the input"), ("--target no --out old.csv", "'no'")],
)
def test_a_failure_changes_no_file(options, cause, command):
    files = dict.fromkeys(["train.csv", "test.csv", "old.csv"], "mass,price\n1,2\n3,4\n")
    for name, text in files.items():
        Path(name).write_text(text)
    assert cause in command(f"predict train.csv test.csv {options}")
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_comparing_on_a_file(command):
    x = normal(0, 60)
    save("data.csv", "x y", x, 100 * x)
    assert command("compare data.csv --target y --methods retrieval --quick --out found") == 0
    scores = nk.summaries.load("found")["results"]["comparison"]["scores"]
    assert 0 < np.mean(scores["retrieval"]["error"]) < 50


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_concrete_beats_a_random_forest(command):
    """On the first five of the field's standard splits. On a single one, either can win."""
    (x, y), rng, scores = nk.data.uci("concrete"), np.random.RandomState(1), []
    for _ in range(5):
        train, test = np.split(rng.choice(len(y), len(y), replace=False), [round(0.9 * len(y))])
        np.save("train.npy", np.c_[x, y][train])
        np.save("test.npy", x[test])
        assert command("predict train.npy test.npy --target -1 --out out.csv") == 0
        mean, std = np.loadtxt("out.csv", delimiter=",", skiprows=1).T
        forest = RandomForestRegressor(random_state=0).fit(x[train], y[train]).predict(x[test])
        errors = (nk.metrics.rmse(y[test], own) for own in (mean, forest))
        scores.append([*errors, np.mean(abs(y[test] - mean) < 1.96 * std)])
    print(scores := np.mean(scores, axis=0))
    assert scores[0] < scores[1]
    assert 0.9 <= scores[2] <= 0.98


def test_the_demo(tmp_path):
    command = [sys.executable, "-c", "from nnkernels.cli.main import main; main()"]
    arguments = "compare", "--quick", "--methods", "GP", "retrieval"
    done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"NNGP posterior" in done.stdout
    assert (tmp_path / "nnkernels-compare" / "width-limit.png").exists()
    summary = nk.summaries.load(tmp_path / "nnkernels-compare")
    assert_allclose(list(summary["results"]["slopes"].values()), -0.5, atol=0.2)
    comparison = nk.Comparison(**summary["results"]["comparison"])
    assert comparison["GP"]["error"].mean < comparison["retrieval"]["error"].mean < 0.25
    assert (tmp_path / "nnkernels-compare" / "methods.png").exists()
    assert summary["versions"]["numpy"] == np.__version__


def test_a_folder_that_cannot_be_made_fails_at_once(command):
    Path("taken").write_text("mine")
    assert "taken" in command("compare --out taken")


def test_storing_a_matrix(command):
    np.save("x.npy", x := normal(0, 45, 3))
    Path("net.py").write_text("import nnkernels as nk\nNET = nk.Dense(w_std=2.0)")
    assert command("gram x.npy --depth=2 --kernel=ntk --out=K/a") == 0
    assert_allclose(nk.StoredMatrix("K/a"), nk.NTK(nk.architectures.mlp(2))(x))
    assert command("gram x.npy --net=net.py:NET --against=x.npy --out=K/b") == 0
    assert_allclose(nk.StoredMatrix("K/b"), 4 / 3 * x @ x.T)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("objects.npy", "not one whole array"),
        ("absent.npy", "No such file"),
        ("x.npy --net vgg", "myrtle5"),
        ("x.npy --net myrtle5 --depth 4", "depth of its own"),
        ("x.npy --net cnn", "spatial"),
    ],
)
def test_a_matrix_that_is_refused_leaves_no_folder(arguments, cause, command):
    np.save("x.npy", normal(0, 45, 3))
    np.save("objects.npy", np.array([{}]))
    assert cause in command(f"gram --out=K {arguments}")
    assert not Path("K").exists()


def test_the_command_offers_every_method():
    """Its list is spelled out, so that --help need not load them."""
    assert [name.replace("-", " ") for name in get_args(Method.__value__)] == [*nk.methods.BY_NAME]
