"""Files that are written whole or not at all."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place of `path` unless the block raises."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    draft.touch()  # a folder that cannot be written fails now, not after the work
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
