"""Nearest-neighbour search. `NeighbourSearch` is the entry point, and selects a backend."""
