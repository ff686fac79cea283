"""The experiments, run as users run them."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnkernels as nk
from experiments import gallery, scoring


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run an experiment with --quick, and check that its figure redraws from the summary alone."""

    def launch(name, *options):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path), *options])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_module(f"experiments.{name}", run_name="__main__")

    def run_and_redraw(name):
        launch(name, "--quick")
        (figure,) = tmp_path.glob("*.png")
        drawn = figure.read_bytes()
        figure.unlink()
        launch(name, "--redraw")
        assert figure.read_bytes() == drawn
        summary = nk.summaries.load(tmp_path)
        return summary["results"], summary["published"]

    return run_and_redraw


def test_gp_basics(run):
    ours, book = run("gp_basics")
    assert_allclose(ours["kernel"], book["kernel"], atol=5e-5)
    assert_allclose(ours["mean_at_x"], book["mean_at_x"], atol=1e-3)
    assert_allclose(ours["log_evidence"], book["log_evidence"], rtol=3e-3)
    assert ours["largest_gap_to_ridge"] < 1e-10


def test_infinite_ensemble(run):
    results, _ = run("infinite_ensemble")
    assert results["share_inside_band"] > 0.8
    assert 0.5 < results["variance_over_predicted"] < 2


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_lee2018(run):
    results, published = run("lee2018")
    paper = {(row["activation"], row["data"], row["n"]): row["accuracy"] for row in published}
    assert len(results) == 6
    for row in results:  # on a small part of the test set
        gap = row["accuracy"] - paper[row["activation"], row["data"], row["n"]]
        assert abs(gap) < 4 * row["stderr"]


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_cntk(run):
    results, _ = run("cntk")
    assert all(row["accuracy"] > 0.15 for row in results["flattened"])
    assert [row["draws"] for row in results["pooled"]] == [2, 1]


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_convnet_gp(run):
    assert run("convnet_gp")[0][-1]["accuracy"] > 0.7


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_myrtle(run):
    """Fifty test images cannot show that it beats chance, so it is set beside the plain GP."""
    cifar = scoring.standardised_channels(nk.data.cifar10(10_000))
    x, labels, x_test, test_labels = scoring.in_rounds(cifar, 10, 50)
    gp = nk.GP(nk.NNGP(nk.architectures.myrtle(5)), 0)
    outputs = gp.condition(x, nk.data.one_hot(labels)).mean(x_test)
    assert run("myrtle")[0][0]["accuracy"] == nk.data.accuracy(outputs, test_labels)


@pytest.mark.exhaustive
def test_edge_of_chaos(run):
    results, reference = run("edge_of_chaos")
    assert_allclose(results["critical_w_var"], reference["critical_w_var"], atol=2e-5)


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_graphs(run):
    results, published = run("graphs")
    assert_allclose(
        results["cora"]["first_variance"], published["cora"]["first_variance"], atol=1e-4
    )
    assert_allclose(results["cora"]["test"], published["cora"]["test"], atol=0.01)
    assert np.mean(results["mutag"]["nested"]) > 0.75


@pytest.mark.exhaustive
def test_neal_limit(run):
    results, published = run("neal_limit")
    assert results["limit"] == pytest.approx(published, abs=1e-6)
    for name, expected in [("covariance", 0.400963), ("kurtosis", results["predicted_kurtosis"])]:
        gaps = np.abs(np.subtract(results[name], expected))
        assert (gaps < 4 * np.array(results[f"{name}_stderr"])).all()


def test_width_sweep(run):
    results, published = run("width_sweep")
    for kernel in results["MLP"].values():
        _, low, high = kernel["rate"]
        assert low < published["slope"] < high


@pytest.mark.exhaustive
def test_lazy_training(run):
    results, published = run("lazy_training")
    for part, slope in published.items():
        assert results["Erf"][part]["rate"][0] == pytest.approx(slope, abs=0.3)


@pytest.mark.exhaustive
def test_feature_learning(run):
    results, _ = run("feature_learning")
    lazy, rich = ([row["drift"] for row in results[kind]] for kind in ("ntk", "mup"))
    assert lazy[1] < lazy[0] / 3 and rich[1] > rich[0] / 2


@pytest.mark.exhaustive
def test_depth_over_width(run):
    results, _ = run("depth_over_width")
    for part in results["Relu"][0].values():
        assert abs(part["measured"][0] - part["predicted"][0]) < 4 * part["stderr"][0]


@pytest.mark.exhaustive
def test_double_descent(run):
    results, _ = run("double_descent")
    bare, ridged = results["widths"]
    assert bare["error"][0] > 5 * ridged["error"][0]
    for row in (bare, ridged):
        assert row["error"][-1] == pytest.approx(row["limit"], rel=0.1)
    assert_allclose(results["sizes"]["error"], results["sizes"]["predicted"], rtol=0.15)


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_uci(run):
    results, published = run("uci")
    assert results["energy"]["RBF"]["rmse"][0] < published["energy"]["RBF"][0]
    assert all(own["rmse"][0] < 4 for own in results["energy"].values())  # y's deviation is 10


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_time_series(run):
    forecasts = run("time_series")[0]["airline"]["forecasts"]
    assert forecasts["Spectral mixture"]["rmse"] < forecasts["RBF"]["rmse"]


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_sparse(run):
    assert all(own[0]["rmse"] < 5.8 for own in run("sparse")[0]["runs"].values())  # y's is 6.1


@pytest.mark.exhaustive
def test_bayes_opt(run):
    results, least = run("bayes_opt")
    assert 0 < results["Branin"][0]["expected improvement"][-1] - least["Branin"] < 0.3


@pytest.mark.exhaustive
def test_three_roads(run):
    for road in run("three_roads")[0]["roads"].values():
        (few, many), errors = road["complexity"][1], road["error"][1]
        assert many >= few and errors[1] < errors[0]


@pytest.mark.usefixtures("real_data")
@pytest.mark.exhaustive
def test_deep_kernel(run):
    boston = run("deep_kernel")[0]["boston"]
    (default, _, _), (overfitted, test_error, training_error) = (
        boston[name][0] for name in ("default", "full batch")
    )
    assert training_error < test_error / 2 and overfitted < default - 1


@pytest.mark.exhaustive
def test_neural_processes(run):
    models = run("neural_processes")[0]["models"]
    (ours, _), (ceiling, stderr) = (
        models[name]["log_density"] for name in ("conditional", "exact GP")
    )
    assert abs(ceiling - 1.53) < 4 * stderr
    assert -0.75 < ours < ceiling  # the best single Gaussian for all targets gets -0.92


def test_retrieval(run):
    line, grown = run("retrieval")[0].values()
    assert min(line["GP mean"]) < 0 == min(line["nearest neighbours"])
    assert grown["stores"][-1]["blend"]["error"][0] < grown["network"]["error"][0] / 2


@pytest.mark.exhaustive
def test_leaderboard(run):
    digits = nk.Comparison(**run("leaderboard")[0]["digits"])
    assert digits["GP"]["error"].mean < digits["retrieval"]["error"].mean < 0.15


@pytest.mark.exhaustive
def test_distillation(run):
    (results,), _ = run("distillation")
    assert results["learned"] > results["random"][0] + 0.1


def test_a_figure_as_a_pdf(tmp_path):
    shutil.copy(gallery.RESULTS / "gp_basics" / "summary.json", tmp_path)
    command = "-m", "experiments.gp_basics", "--redraw", "--pdf", "--out", tmp_path
    subprocess.run([sys.executable, *command], check=True)
    assert (tmp_path / "gp-basics.pdf").read_bytes().startswith(b"%PDF")


def test_the_gallery_shows_the_committed_results():
    assert all(map(gallery.is_finished, gallery.NAMES))
    committed = (gallery.RESULTS / "README.md").read_text(encoding="utf-8")
    assert committed == gallery.page(gallery.NAMES)
