"""`make results`: runs each unfinished experiment, and writes results/README.md."""

import importlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cyclopts

import nnkernels as nk
from experiments.published import BESIDE
from experiments.runner import RESULTS

HELPERS = {"__init__", "gallery", "published", "runner", "scoring"}
NAMES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - HELPERS)
HEAD = """# Results

`make results` writes this page from each experiment's `summary.json`. The manual
[discusses them](../docs/experiments.md). Add `--redraw --pdf` to a command for its figure as a PDF.

## The demo

Finite networks approach their limit, and infinite ones stand beside other methods, on digits.

![width limit](compare/width-limit.png)

![methods](compare/methods.png)

`nnkernels compare` draws both.
"""


def module(name: str) -> ModuleType:
    return importlib.import_module(f"experiments.{name}")


def is_finished(name: str) -> bool:
    """With today's settings, so a quick run does not count."""
    if not (RESULTS / name / nk.summaries.FILE).exists() or not [*(RESULTS / name).glob("*.png")]:
        return False
    return nk.summaries.load(RESULTS / name)["settings"] == json.loads(
        json.dumps(module(name).SETTINGS)
    )


def section(name: str) -> Iterator[str]:
    summary, question = nk.summaries.load(RESULTS / name), str(module(name).__doc__).splitlines()[0]
    yield f"## {name}\n\n{question}\n"
    yield from (f"![{name}]({name}/{f.name})\n" for f in sorted((RESULTS / name).glob("*.png")))
    if name in BESIDE:
        yield "| | ours | published, or from theory |\n|---|---|---|"
        rows = BESIDE[name](summary["results"], summary["published"])
        yield from (f"| {what} | {ours:.4g} | {theirs:.4g} |" for what, ours, theirs in rows)
        yield ""
    seconds = summary["seconds"]
    taken = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
    yield f"`python -m experiments.{name}` took {taken}.\n"


def page(names: list[str]) -> str:
    return "\n".join([HEAD, *(*section(name) for name in names)])


def main(*, again: bool = False, run: bool = True) -> None:
    """Run the experiments, and write the page.

    Parameters
    ----------
    again
        Run the finished ones too, which takes many hours.
    run
        With --no-run, only write the page.
    """
    wanted = [name for name in NAMES if run and (again or not is_finished(name))]
    failed = []
    for number, name in enumerate(wanted, start=1):
        print(f"Running {name}, {number} of {len(wanted)}", flush=True)
        if subprocess.run([sys.executable, "-m", f"experiments.{name}"], check=False).returncode:
            failed.append(name)
    finished = [*filter(is_finished, NAMES)]
    (RESULTS / "README.md").write_text(page(finished), encoding="utf-8")
    if absent := [name for name in NAMES if name not in finished]:
        print(f"The page leaves out what has no full run: {', '.join(absent)}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    cyclopts.run(main)
