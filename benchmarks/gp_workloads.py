"""The settings and data of the GP benchmarks. The peers import this too, so it has no nnkernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.stopwatch import Run, repeated

FIT_START = {"lengthscale": 1.0, "variance": 1.0, "noise_var": 0.1}
FIXED = {"lengthscale": 1.5, "variance": 1.0, "noise_var": 0.1}  # for conditioning and for CG
ROWS = {"condition": 8000, "cg": 8000, "svi": 41_000}
TEST_ROWS = {"svi": 4000}
CG_TOLERANCE, CG_RANK = 1e-4, 500
SVI = {"inducing": 256, "batch_size": 1024, "steps": 200}


def split(table: np.ndarray, task: str) -> list[np.ndarray]:
    """x, y, x_test and y_test, standardised. A fit takes all rows."""
    table = (table - table.mean(0)) / table.std(0)
    table = table[np.random.default_rng(0).permutation(len(table))]
    train, test = table[: ROWS.get(task)], table[-TEST_ROWS.get(task, 100) :]
    return [part.copy() for rows in (train, test) for part in (rows[:, :-1], rows[:, -1])]


def timed(call: Callable[[], Any], again: bool = False) -> Run:
    """The first call, compilation included, and perhaps a later one."""
    return repeated(lambda: np.asarray(call()).tolist(), int(again))
