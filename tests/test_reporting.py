"""Summaries and plots."""

import numpy as np
import pytest

import nnkernels as nk
from nnkernels.plots.style import drawable


def test_a_failed_run_keeps_the_old_summary(tmp_path):
    nk.summaries.record(lambda seed: np.arange(2.0) + seed, {"seed": 1}, tmp_path)
    with pytest.raises(ValueError, match="Out of range float"):
        nk.summaries.record(lambda: np.nan, {}, tmp_path)
    assert nk.summaries.load(tmp_path)["results"] == [1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]


def test_labels_stay_text(tmp_path):
    fig, (ax,) = nk.plots.figure()
    nk.plots.theory(ax, [0, 1], [0, 1], name=r"_cost in $\nonsense$")
    nk.plots.label(ax, r"$\nonsense$", "y")
    nk.plots.save(fig, tmp_path / "figure.png")
    assert len(ax.get_legend().get_texts()) == 1


def test_letters_that_the_font_lacks_get_a_stand_in():
    assert drawable("größe 表.csv") == "größe \N{REPLACEMENT CHARACTER}.csv"


def test_an_infinite_value_is_not_drawn_as_the_centre():
    _, (ax,) = nk.plots.figure()
    nk.plots.heat(ax, [0, 1], [0, 1], [[0.2, 0.5], [1, np.inf]], name="χ", centre=1)
    mesh = ax.collections[0]
    assert mesh.norm(mesh.get_array())[1].tolist() == [0.5, np.inf]
