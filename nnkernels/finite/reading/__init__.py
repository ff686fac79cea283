"""Reads a network description out of an ordinary Flax module."""
