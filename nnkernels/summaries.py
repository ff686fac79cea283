"""The record of an experiment: all that is needed to judge it, repeat it and redraw it."""

import json
import platform
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from nnkernels.atomic import replacing
from nnkernels.progress import CORES

type Summary = dict[str, Any]

FILE = "summary.json"
PACKAGES = ("nnkernels", "jax", "flax", "optax", "numpy", "scipy", "scikit-learn")
DIGITS = 7  # significant; keeps summaries small


def record(
    compute: Callable[..., Any],
    settings: Mapping[str, Any],
    folder: str | Path,
    published: Any = None,
) -> Summary:
    """Run `compute(**settings)`, write `summary.json` to `folder`, and return it as it reads back.

    Seeds belong in `settings`. `published` holds the values that the results are compared with.
    """
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"The results need a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / FILE) as draft:
        started = time.perf_counter()
        results = json.loads(_to_json(compute(**settings)), parse_float=_rounded)
        summary = {
            "settings": dict(settings),
            "versions": {"python": platform.python_version(), **{p: version(p) for p in PACKAGES}},
            "machine": {"device": jax.devices()[0].device_kind, "cores": CORES},
            "seconds": round(time.perf_counter() - started, 1),
            "published": published,
            "results": results,
        }
        draft.write_text(_to_json(summary) + "\n", encoding="utf-8")
    return load(folder)


def load(folder: str | Path) -> Summary:
    return json.loads((Path(folder) / FILE).read_bytes())


def _to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False, default=lambda array: array.tolist())


def _rounded(number: str) -> float:
    return float(f"{float(number):.{DIGITS}g}")
