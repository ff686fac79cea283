import os
from pathlib import Path

import pytest

from nnkernels.layers import evaluation
from nnkernels.limit import planner, tiles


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
    return lambda side: monkeypatch.setattr(tiles, "_tile_side", lambda *_: side)


@pytest.fixture
def real_data():
    """Tests never download: without the files in NNKERNELS_DATA they skip."""
    folder = Path(os.environ.get("NNKERNELS_DATA", "missing"))
    if not all(
        (folder / name).is_dir()
        for name in ("mnist", "cifar-10-batches-bin", "graphs", "uci", "series")
    ):
        pytest.skip("NNKERNELS_DATA names no folder with the real data sets")
