"""Many methods on the same splits."""
