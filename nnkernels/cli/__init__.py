"""The `nnkernels` command."""
