"""One short script for each result. Run one as `python -m experiments.NAME`."""
