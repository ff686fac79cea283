"""The file that an interrupted training resumes from."""

import hashlib
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nnkernels.storage import load, save

SECONDS_BETWEEN = 10.0


class Checkpoint:
    """It holds arrays alone, and marks of the run that wrote it.

    An optimiser or a source of tasks is code, which has no digest. So a run is known by the digest
    of what is `given`, and by how it `behaves`: a few numbers from its first steps.
    """

    def __init__(self, path: str | Path, given: Any, behaves: np.ndarray):
        digest = hashlib.sha256()
        for leaf in map(np.asarray, jax.tree.leaves(given)):
            digest.update(f"{leaf.shape}{leaf.dtype}".encode() + leaf.tobytes())
        self.path = Path(path)
        self.marks: dict[str, Any] = {"digest": digest.hexdigest(), "behaves": behaves}
        self.written = time.monotonic()

    def resumed[T](self, start: T) -> T:
        """What the file holds, in the structure of `start`. With no file, `start` is written."""
        if not self.path.exists():
            self.write(start)
            return start
        stored = load(self.path)
        if not isinstance(stored, dict) or set(stored) != {*self.marks, "leaves"}:
            raise ValueError(f"{self.path} is not a checkpoint. Choose another path.")
        leaves, structure = jax.tree.flatten(start)
        if not (
            stored["digest"] == self.marks["digest"]
            and list(map(np.shape, stored["leaves"])) == list(map(np.shape, leaves))
            and np.allclose(stored["behaves"], self.marks["behaves"], rtol=1e-3, atol=1e-6)
        ):
            raise ValueError(
                f"{self.path} is from a training with another model, data, optimiser, score, key "
                "or number of steps. Repeat that call to resume it, or choose another path."
            )
        return jax.tree.unflatten(structure, stored["leaves"])

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.written > SECONDS_BETWEEN

    def write(self, state: Any) -> None:
        save({**self.marks, "leaves": jax.tree.leaves(state)}, self.path)
        self.written = time.monotonic()
