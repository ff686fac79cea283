"""Neural processes."""
