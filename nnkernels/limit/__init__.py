"""How infinite-width kernels get computed: steps, plans, layouts and tiles."""
