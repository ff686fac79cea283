"""The code in the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.scale import local_cluster
from tests.architectures import normal

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, in_empty_folder):
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": __name__})
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()


def command_lines():
    blocks = (*re.findall(r"```sh\n(.*?)```", p.read_text("utf-8"), re.DOTALL) for p in PAGES)
    return re.findall(r"^nnkernels ([^#\n]+)", "".join(blocks), re.MULTILINE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("line", command_lines())
def test_command_line(line, command, in_empty_folder):
    for name, rows in {"train.csv": normal(0, 60, 2), "test.csv": normal(1, 5, 2)}.items():
        np.savetxt(name, rows.cumsum(1), delimiter=",", header="cement,strength")
    for name in ("X.npy", "TEST.npy"):
        np.save(name, normal(2, 3, 8, 8, 1))
    Path("nets.py").write_text("import nnkernels as nk\nMY_NET = nk.architectures.cnn(1)")
    with local_cluster(1) as cluster:
        assert command(line.replace("tcp://HOST:8786", cluster.scheduler_address)) == 0
    assert len([*Path().iterdir()]) > 5
