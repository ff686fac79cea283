"""Ways to solve with K + noise, behind one interface."""
