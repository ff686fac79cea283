"""Activations. Their formulas write a and b for the variances of u and v, and c for Cov(u, v)."""
