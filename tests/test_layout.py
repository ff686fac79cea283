"""Imports run one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ORDER = "limit layers kernels storage scale gp finite dynamics baselines nt cli".split()  # noqa: SIM905
NETWORKS = {"limit", "layers", "finite"}


def imported(folder, lazily):
    """The package's parts that a folder's files import from."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            inside = isinstance(node, ast.ImportFrom) and (node.module or "").startswith(
                "nnkernels."
            )
            if inside and (lazily or not node.is_lazy):
                yield node.module.split(".")[1]


@pytest.mark.parametrize("part", ORDER)
def test_no_part_loads_a_later_one(part):
    later = ORDER[ORDER.index(part) + 1 :]
    assert not set(imported(ROOT / "nnkernels" / part, lazily=False)).intersection(later)


def test_gaussian_processes_know_nothing_of_networks():
    assert not set(imported(ROOT / "nnkernels" / "gp", lazily=True)) & NETWORKS


def test_experiments_use_public_names():
    assert not set(imported(ROOT / "experiments", lazily=True))
