"""The one Gaussian process posterior. It knows the kernel protocol, and nothing of networks."""
