"""Files that hold a network, a kernel, a GP or its posterior, and no code."""

from nnkernels.storage.files import load, save

__all__ = ["load", "save"]
