import os
from pathlib import Path

import jax
import pytest

from nnkernels.cli.main import main
from nnkernels.layers import evaluation
from nnkernels.limit import planner, tiles

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU


def pytest_addoption(parser):
    parser.addoption("--fused", action="store_true", help="fuse even the smallest kernels")


@pytest.fixture(autouse=True)
def _back_end(request, monkeypatch):
    """The tests' inputs are so small that they would otherwise all run in JAX."""
    if request.config.getoption("fused") or request.node.get_closest_marker("fused"):
        if jax.default_backend() != "cpu":
            pytest.skip("the fused back end is for CPUs")
        monkeypatch.setattr(tiles, "_repays_fusing", lambda *_: True)


@pytest.fixture
def banded(monkeypatch):
    """Make the planner cut even small images into bands, as it does large ones."""
    monkeypatch.setattr(planner, "LARGEST_WHOLE_GRID", 0)
    evaluation._build_job.cache_clear()
    yield
    evaluation._build_job.cache_clear()


@pytest.fixture
def tile_side(monkeypatch):
    """Set how many inputs lie along a tile's side."""

    def choose(side):
        for name in ("_tile_side", "_fused_side"):
            monkeypatch.setattr(tiles, name, lambda *_: side)

    return choose


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch):
    """Run a command line, and return its error message or 0."""

    def run(line):
        monkeypatch.setattr("sys.argv", ["nnkernels", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return run


@pytest.fixture
def real_data():
    """Tests never download: without the files in NNKERNELS_DATA they skip."""
    folder = Path(os.environ.get("NNKERNELS_DATA", "missing"))
    if not all(
        (folder / name).is_dir()
        for name in ("mnist", "cifar-10-batches-bin", "graphs", "uci", "series")
    ):
        pytest.skip("NNKERNELS_DATA names no folder with the real data sets")
