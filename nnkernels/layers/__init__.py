"""What a network is: each layer's finite form beside its infinite-width rule."""
