"""Finite networks: Flax twins, their kernels and their training."""
