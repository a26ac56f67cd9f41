"""The inputs of a manifold, and the `Discretisation` that owns everything built from them."""
