"""The kernel protocol, with network kernels and classical ones."""
