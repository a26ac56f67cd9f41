"""Sparse symmetric matrices: products, factorisations, eigenpairs, exponentials and their adjoints."""
