"""The container: a NumPy .npz archive of a JSON description and its arrays."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnkernels.atomic import replacing
from nnkernels.memory import require_memory
from nnkernels.storage.description import Reader, Writer

FORMAT, VERSION = "nnkernels", 1
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, json.JSONDecodeError, RecursionError)


def save(model: Any, path: str | Path, *, custom: Mapping[str, Any] | None = None) -> None:
    """Write a network, kernel, GP, posterior, estimator or baseline, or a list or dict of them.

    The file is written whole or not at all. It holds no code, so give each function or class of
    your own a name in `custom`, and give `load` the same.
    """
    writer, path = Writer(custom or {}), Path(path)
    description = {"format": FORMAT, "version": VERSION, "model": writer.describe(model)}
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, description=text, **writer.arrays)


def load(path: str | Path, *, custom: Mapping[str, Any] | None = None) -> Any:
    """What `save` wrote. A posterior is conditioned anew on the data that were saved with it."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_memory(size, f"Loading {path}", "Use a machine with more memory.")
        with np.load(path, allow_pickle=False) as arrays:
            description = json.loads(arrays["description"].tobytes())
            if not isinstance(description, dict) or description["format"] != FORMAT:
                raise KeyError("format")
            if description["version"] != VERSION:
                raise ValueError(
                    f"{path} has format version {description['version']}, but this nnkernels reads "
                    f"version {VERSION}. Upgrade nnkernels."
                )
            return Reader(arrays, custom or {}).build(description["model"])
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or was not written by nk.save.") from error
