"""The command line that every experiment has."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cyclopts
import platformdirs

import nnkernels as nk

RESULTS = Path(__file__).parent.parent / "results"


@contextlib.contextmanager
def resumable(name: str) -> Iterator[Path]:
    """A folder for stored matrices, which outlasts an interrupted run but not a finished one."""
    folder = platformdirs.user_cache_path("nnkernels") / "matrices" / name
    yield folder
    shutil.rmtree(folder)


def main(
    name: str,
    compute: Callable[..., Any],
    draw: Callable[[nk.summaries.Summary, Path], None],
    settings: Mapping[str, Any],
    quick_settings: Mapping[str, Any],
    published: Any = None,
) -> None:
    def run(
        *, quick: bool = False, out: Path = RESULTS / name, redraw: bool = False, pdf: bool = False
    ) -> None:
        """Run the experiment, and write summary.json and its figures.

        Parameters
        ----------
        quick
            Run a small version, in seconds.
        out
            The folder to write to.
        redraw
            Compute nothing: draw the figures from the summary.json in that folder.
        pdf
            Write each figure as a PDF too.
        """
        if not redraw:
            chosen = {**settings, **quick_settings} if quick else settings
            nk.summaries.record(compute, chosen, out, published)
        with nk.plots.also_as(*[".pdf"] * pdf):
            draw(nk.summaries.load(out), out)
        print(f"The results are in {out}")

    try:
        cyclopts.run(run)
    except (OSError, MemoryError) as error:
        sys.exit(f"{name}: {error}")
