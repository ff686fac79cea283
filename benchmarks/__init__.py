"""Timings of nnkernels beside neural-tangents."""
