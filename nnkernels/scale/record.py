"""What a stored matrix says of where it came from, and whether a new run may add to it."""

import dataclasses
import hashlib
import json
import uuid
from typing import Any

import jax
import numpy as np

from nnkernels.checks import Inputs, row_blocks, take_rows
from nnkernels.kernels.network import NetworkKernel
from nnkernels.scale.computed import ComputedMatrix
from nnkernels.storage.description import Writer

FORMAT, VERSION = "nnkernels kernel matrix", 1
HASHED_ROWS = 1024
AGREEMENT = {"float32": 1e-4, "float64": 1e-8}  # leaves room for another processor's rounding

type Record = dict[str, Any]


def record_of(matrix: ComputedMatrix) -> Record:
    return {
        "format": FORMAT,
        "version": VERSION,
        "kernel": describe(matrix.kernel),
        "precision": matrix.dtype.name,
        "symmetric": matrix.symmetric,
        "inputs": [{"rows": n, "sha256": digest(x)} for n, x in _sets(matrix)],
        "earlier_inputs": [],
        "id": uuid.uuid4().hex,
        "corner": matrix.corner.tolist(),
    }


def has_held(stored: Record, record: Record) -> bool:
    """Whether the matrix has these inputs, or had them before rows were added."""
    return record["inputs"] in (stored["inputs"], *stored["earlier_inputs"])


def grown(stored: Record, record: Record) -> Record:
    earlier = [*stored["earlier_inputs"], stored["inputs"]]
    return record | {"id": stored["id"], "earlier_inputs": earlier}


def conflict(stored: Record, record: Record, matrix: ComputedMatrix) -> str | None:
    """Why the stored tiles are not part of this matrix, if they are not."""
    if stored["symmetric"] != matrix.symmetric:
        return "one set with itself" if stored["symmetric"] else "two sets of inputs"
    if stored["precision"] != matrix.dtype.name:
        return f"{stored['precision']} and not {matrix.dtype.name}"
    if stored["kernel"] != record["kernel"]:
        return "another kernel, or other hyperparameters"
    sets = zip(stored["inputs"], _sets(matrix), strict=True)
    for old, (n, x) in () if has_held(stored, record) else sets:
        if old["rows"] > n:
            return f"{old['rows']:,} rows, where this run has only {n:,}"
        if old["sha256"] != digest(take_rows(x, slice(old["rows"]))):
            return f"other inputs, or the same in another order, in the first {old['rows']:,} rows"
    rows, columns = np.minimum(np.shape(stored["corner"]), np.shape(record["corner"]))
    corner, new = (np.array(own["corner"])[:rows, :columns] for own in (stored, record))
    gap = np.abs(new - corner).max()
    if gap > AGREEMENT[stored["precision"]] * np.abs(corner).max():
        return "a kernel with the same description but other values, so its code has changed"
    return None


def _sets(matrix: ComputedMatrix) -> list[tuple[int, Inputs]]:
    both = [(matrix.shape[0], matrix.x1), (matrix.shape[1], matrix.x2)]
    return both[:1] if matrix.symmetric else both


def digest(x: Inputs) -> str:
    """Of the values, whatever their type's width and their order in memory."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(x):
        total.update(json.dumps(leaf.shape).encode())
        for block in row_blocks(leaf, HASHED_ROWS):
            total.update(np.ascontiguousarray(block, "<i8" if block.dtype.kind in "biu" else "<f8"))
    return total.hexdigest()


def describe(kernel: Any) -> Any:
    return json.loads(json.dumps(_Describer({}).describe(kernel)))


class _Describer(Writer):
    """As in a saved model, but with hashes for arrays and with names for the user's own code."""

    def describe(self, value: Any) -> Any:
        if isinstance(value, NetworkKernel):  # the record has the precision, however it was spelled
            value = dataclasses.replace(value, dtype=None)
        described = super().describe(value)
        if isinstance(described, dict) and "array" in described:
            array = self.arrays.pop(described["array"])
            return {"sha256": digest(array)} if array.ndim else array.item()
        return described

    def unknown(self, value: Any) -> Any:
        name = getattr(value, "__qualname__", type(value).__qualname__)
        leaves = [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
        return {"own": self.describe((name, leaves))}
