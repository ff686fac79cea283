"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "nnkernels"
ORDER = [
    "limit", "layers", "architectures", "kernels", "storage", "scale", "gp", "data", "plots",
    "finite", "dynamics", "baselines", "nt", "cli",
]  # fmt: skip
NETWORKS = {"limit", "layers", "architectures", "finite"}
TOOLS = sorted({path.stem for path in PACKAGE.glob("[a-z]*")} - {*ORDER, "py"})


def imported(part, lazily):
    """The package's parts that a file, or a folder's files, import from."""
    found = set()
    for path in part.rglob("*.py") if part.is_dir() else [part.with_suffix(".py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and (lazily or not node.is_lazy):
                source = [node.module] if isinstance(node, ast.ImportFrom) else []
                found |= {".".join([*source, alias.name]) for alias in node.names}
    return {name.split(".")[1] for name in found if name.startswith("nnkernels.")}


@pytest.mark.parametrize("part", ORDER)
def test_no_part_loads_a_later_one(part):
    assert not imported(PACKAGE / part, lazily=False) & {*ORDER[ORDER.index(part) + 1 :]}


@pytest.mark.parametrize("tool", TOOLS)
def test_the_shared_tools_import_no_part(tool):
    assert not imported(PACKAGE / tool, lazily=True) & {*ORDER}


def test_gaussian_processes_know_nothing_of_networks():
    assert not imported(PACKAGE / "gp", lazily=True) & NETWORKS


def test_experiments_use_public_names():
    assert not imported(ROOT / "experiments", lazily=True)


def test_importing_loads_no_slow_package():
    code = "import sys, nnkernels as nk; nk.GP(nk.NTK(nk.Dense()), 1); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"flax", "optax", "matplotlib", "sklearn"} & set(loaded.stdout.split())
